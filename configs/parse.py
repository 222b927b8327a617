"""Turn YAML files and KEY=VALUE overrides into values by dotted key.

Scalars stay text until the schema gives them a type. YAML's own guesses would turn the time 12:00:00 into
43200, the folder 010 into 8, and leave the rate 1e-3 a string.
"""

import difflib
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, get_args, get_origin

import yaml
from yaml.constructor import SafeConstructor

from .errors import UserError
from .schema import KEYS, SECTIONS

MAX_BYTES = 1_000_000
MAX_DEPTH = 16
MAX_VALUES = 100_000

# (dotted key, the entry within a mapping-valued key or None for the whole key, value)
Setting = tuple[str, str | None, Any]

_NULL = "tag:yaml.org,2002:null"


class _Loader(yaml.SafeLoader):
    """Takes 1e-3 for a number, as YAML 1.2 does."""


class Dumper(yaml.SafeDumper):
    """Quotes the text 1e-3, so that it reads back as text."""


for _kind in _Loader, Dumper:
    _kind.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?[0-9]+\.?[0-9]*[eE][-+]?[0-9]+$"), None)


def read_file(path: Path) -> tuple[str | None, list[Setting]]:
    """What the file extends, and its settings."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UserError(f"{path} is larger than {MAX_BYTES:,} bytes, so it is not a config file")
        root = _compose(path.read_bytes(), str(path))
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    if root is None or root.tag == _NULL:
        return None, []
    if not isinstance(root, yaml.MappingNode):
        raise UserError(f"{path} should hold keys and values, such as `model: {{layers: 4}}`")

    extends, settings = None, {}
    for name, node, where in _entries(root, str(path)):
        if name.lower() == "extends":
            extends = _value(node, where, typed=False)
            if not isinstance(extends, str):
                raise UserError(f"{where}: extends should name one preset or file")
            continue
        for key, entry, value in _settings(name, node, where, str(path)):
            if (key, entry) in settings:
                raise UserError(f"{where}: {key} is set twice")
            settings[key, entry] = value
    return extends, [(key, entry, value) for (key, entry), value in settings.items()]


def read_override(text: str) -> Setting:
    name, equals, value = text.partition("=")
    if not equals:
        raise UserError(f"{text!r} is not KEY=VALUE; overrides look like model.layers=4")
    key, entry = _find_key(name, "")
    if _holds(key, list) and not value.lstrip().startswith("[") and value not in ("null", ""):
        return key, entry, [value]
    if _is_free_form(key) or _holds(key, list) or (_holds(key, dict) and entry is None):
        node = _compose(value, name)
        return key, entry, node and _value(node, name, typed=_is_free_form(key))
    return key, entry, None if value in ("null", "") else value


def read_mapping(values: Mapping[str, Any]) -> Iterator[Setting]:
    """Settings given from Python, by dotted key or by section."""
    for name, value in values.items():
        if name in SECTIONS and isinstance(value, Mapping):
            yield from read_mapping({f"{name}.{key}": item for key, item in value.items()})
        else:
            yield *_find_key(name, ""), str(value) if isinstance(value, Path) else value


def _compose(source: str | bytes, name: str) -> yaml.Node | None:
    try:
        return yaml.compose(source, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = "; indent with spaces, not tabs" if "'\\t'" in str(error.problem) else ""
        raise UserError(f"{name}{line} is not valid YAML: {error.problem}{hint}") from None
    except yaml.YAMLError as error:
        raise UserError(f"{name} is not UTF-8 text: {str(error).splitlines()[0]}") from None
    except RecursionError:
        raise UserError(f"{name} is nested more than {MAX_DEPTH} deep") from None


def _entries(node: yaml.MappingNode, source: str) -> Iterator[tuple[str, yaml.Node, str]]:
    for key, value in node.value:
        yield str(key.value), value, f"{source}, line {key.start_mark.line + 1}"


def _settings(name: str, node: yaml.Node, where: str, source: str) -> Iterator[Setting]:
    if name.lower() not in SECTIONS:
        key, entry = _find_key(name, f"{where}: ")
        yield key, entry, _value(node, where, typed=_is_free_form(key))
    elif isinstance(node, yaml.MappingNode):
        for key, value, line in _entries(node, source):
            yield from _settings(f"{name}.{key}", value, line, source)
    elif node.tag != _NULL:
        raise UserError(f"{where}: {name} is a section; write its keys under it, as `key: value`")


def _value(root: yaml.Node, where: str, typed: bool) -> Any:
    count = 0

    def build(node: yaml.Node, depth: int) -> Any:
        nonlocal count
        count += 1
        if depth > MAX_DEPTH or count > MAX_VALUES:
            raise UserError(f"{where}: a value may nest {MAX_DEPTH} deep and hold {MAX_VALUES:,} items")
        if isinstance(node, yaml.SequenceNode):
            return [build(item, depth + 1) for item in node.value]
        if isinstance(node, yaml.MappingNode):
            mapping = {str(key.value): build(value, depth + 1) for key, value in node.value}
            if len(mapping) < len(node.value):
                raise UserError(f"{where}: a name appears twice in this mapping")
            return mapping
        if node.tag == _NULL:
            return None
        if typed and node.tag.endswith((":int", ":float", ":bool")):
            return SafeConstructor().construct_object(node)
        return node.value

    return build(root, 0)


def _find_key(name: str, where: str) -> tuple[str, str | None]:
    parts = name.strip().split(".", 2)
    key = ".".join(parts[:2]).lower()
    if key in KEYS and (len(parts) == 2 or _holds(key, dict)):
        return key, parts[2] if len(parts) == 3 else None
    same_name = [known for known in KEYS if known.split(".")[1] == parts[-1].lower()]
    nearest = same_name or difflib.get_close_matches(key, [*KEYS, *SECTIONS, "extends"], n=1, cutoff=0)
    raise UserError(f"{where}unknown key {name}; did you mean {' or '.join(nearest)}?")


def _holds(key: str, container: type) -> bool:
    annotation = KEYS[key].annotation
    return any(get_origin(kind) is container for kind in (annotation, *get_args(annotation)))


def _is_free_form(key: str) -> bool:
    """A plug-in's options have no schema, so there YAML's types stand."""
    return key.endswith("_options")
