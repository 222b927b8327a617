"""The reference of config keys in docs/, written from the schema: `python -m manyheads.configs.reference`."""

import ast
import inspect
import json
from itertools import pairwise
from typing import Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from .fields import DERIVED
from .schema import SECTIONS

_HEADER = """# Config keys

How keys are set and combined is in [configuration.md](configuration.md). This page is written from the
schema by `make reference`.
"""


def reference() -> str:
    lines = [_HEADER]
    for name, section in SECTIONS.items():
        lines += [f"## {name}\n", "| key | default | meaning |", "| --- | --- | --- |"]
        meanings = _meanings(section)
        for key, field in section.model_fields.items():
            default = "" if field.default in (DERIVED, None, "", {}, []) else f"`{_show(field.default)}`"
            lines.append(f"| `{name}.{key}` | {default} | {meanings[key]}{_choices(field)} |")
        lines.append("")
    return "\n".join(lines)


def _meanings(section: type) -> dict[str, str]:
    definition = ast.parse(inspect.getsource(section)).body[0]
    assert isinstance(definition, ast.ClassDef)
    return {
        ast.unparse(key.target): " ".join(ast.literal_eval(text.value).split())
        for key, text in pairwise(definition.body)
        if isinstance(key, ast.AnnAssign) and isinstance(text, ast.Expr)
    }


def _choices(field: FieldInfo) -> str:
    if get_origin(field.annotation) is not Literal:
        return ""
    return f" One of {', '.join(f'`{_show(choice)}`' for choice in get_args(field.annotation))}."


def _show(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)


if __name__ == "__main__":
    print(reference(), end="")
