"""What the fields of a chat, a labelled text or an image mean, in all the ways that people write them."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

from .chat import Messages, plain_turns
from .fields import BadRecord, excerpt, parse_json, string
from .manifest import PICTURED
from .pieces import Piece, Reading, documents, refuse

T = TypeVar("T")

_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")}
_ROLES |= {"human": "user", "gpt": "assistant", "model": "assistant"}  # ShareGPT's and Gemma's.
_FLOAT = re.compile(r"[-+]?(\d*\.\d+|\d+(\.\d+)?e[-+]\d+)|nan", re.IGNORECASE)
_LONGEST_LABEL = 200


class Record(NamedTuple):
    """Each kind has a few of these."""

    prompt: str | Messages = ""
    answers: tuple[str, ...] = ()
    words: tuple[str, ...] = ()  # The words that have tags, or else one whole text.
    labels: tuple[str, ...] = ()
    image: bytes = b""

    @property
    def messages(self) -> Messages:
        return _as_messages(self.prompt)

    @property
    def texts(self) -> list[str]:
        """All that is tokenized, if the tokenizer has no chat template."""
        turns = [[self.prompt]] if isinstance(self.prompt, str) else plain_turns(self.prompt)
        return [*(text for turn in turns for text in turn if text), *self.answers, " ".join(self.words)]


def records(chunk: Iterable[Piece], reading: Reading, use: Callable[[Record], T]) -> Iterator[tuple[Piece, T | None]]:
    """What `use` makes of each record. It too may find one bad; that then comes as a bad piece with None."""
    for piece in documents(chunk, reading):
        try:
            yield piece, None if piece.kind == "bad" else use(parse(piece, reading.kind))
        except BadRecord as cause:
            refuse(bad := piece.bad(str(cause)), reading)
            yield bad, None


def parse(piece: Piece, kind: str) -> Record:
    fields = parse_json(piece.data)
    (key, first), *others = fields.items()
    if kind in PICTURED:
        if piece.image is None:
            raise BadRecord(f"the field {key!r} must hold an image; give folders of images, webdatasets or Parquet")
        [(key, about)] = others
        record = Record(labels=(_label(about),)) if kind == "images" else Record(words=(string(about, key),))
        return record._replace(image=piece.image)
    if kind == "labels":
        if not string(first, key).strip():
            raise BadRecord(f"there is a label, but the field {key!r} is empty")
        return Record(words=(first,), labels=(_label(others[0][1]),))
    if kind == "tags":
        words, tags = (_items(value, key) for key, value in fields.items())
        if len(words) != len(tags) or not words:
            raise BadRecord(
                f"there are {len(words)} words and {len(tags)} tags; give at least one word, and a tag for each"
            )
        return Record(words=tuple(string(word, key) for word in words), labels=tuple(map(_label, tags)))
    return _conversation(fields, kind)


def _conversation(fields: dict[str, Any], kind: str) -> Record:
    key, value = next(iter(fields.items()))
    if key == "instruction":
        parts = string(value, key), string(fields.get("input") or "", "input")
        prompt: str | Messages = _as_messages("\n\n".join(part for part in parts if part.strip()))
    else:
        prompt = value if key == "prompt" and isinstance(value, str) else _messages(value, key)
    if (system := fields.get("system")) and _as_messages(prompt)[0]["role"] != "system":
        prompt = [{"role": "system", "content": string(system, "system")}, *_as_messages(prompt)]
    if kind == "prompts":
        if _as_messages(prompt)[-1]["role"] == "assistant":
            raise BadRecord("it ends with an answer, but the first records are prompts, which end with the user")
        return Record(prompt)
    if key in ("messages", "conversations"):
        prompt, answer = _last_answer(_as_messages(prompt), key)
        return Record(prompt, (answer,))
    names = [name for name in ("completion", "output", "chosen", "rejected") if name in fields]
    prompts, answers = zip(*(_answer(prompt, fields[name], name) for name in names), strict=True)
    if _as_messages(prompts[0]) != _as_messages(prompts[-1]):
        raise BadRecord("'chosen' and 'rejected' must differ only in their last answer")
    return Record(prompts[0], answers)


def _answer(prompt: str | Messages, value: Any, key: str) -> tuple[str | Messages, str]:
    """An answer may be a string, the messages after the prompt, or the whole conversation again."""
    if isinstance(value, str):
        return prompt, value
    if not isinstance(value, list | dict):
        raise BadRecord(f"the field {key!r} must be a string or a list of messages, not {excerpt(value)}")
    messages = _messages([value] if isinstance(value, dict) else value, key)
    before = _as_messages(prompt) if messages[0]["role"] == "assistant" else []
    return _last_answer(before + messages, key)


def _last_answer(messages: Messages, key: str) -> tuple[Messages, str]:
    """What follows it teaches nothing."""
    answers = [turn for turn, message in enumerate(messages) if message["role"] == "assistant"]
    if not answers:
        raise BadRecord(f"the field {key!r} has no message with the role 'assistant', so there is nothing to learn")
    return messages[: answers[-1]], messages[answers[-1]]["content"]


def _as_messages(prompt: str | Messages) -> Messages:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def _messages(value: Any, key: str) -> Messages:
    listed = _items(value, key)
    if not (listed and all(isinstance(message, dict) for message in listed)):
        example = '{"role": "user", "content": "Hello"}'
        raise BadRecord(f"the field {key!r} must be a list of messages such as {example}, in JSON")
    messages = []
    for message in listed:
        role = string(message.get("role", message.get("from")), "role").strip().lower()
        if role not in _ROLES:  # An answer under another name would not be learned.
            raise BadRecord(f"the role {role[:40]!r} is none of {', '.join(_ROLES)}")
        content = message.get("content", message.get("value"))
        if message.get("tool_calls") or message.get("function_call"):
            raise BadRecord("a message has a tool call, which must be written out in its 'content'")
        if isinstance(content, list) and all(isinstance(part, dict) and "text" in part for part in content):
            content = "".join(string(part["text"], "text") for part in content)
        messages.append({"role": _ROLES[role], "content": string(content, "content")})
    return messages


def _items(value: Any, key: str) -> list[Any]:
    """A table's cell holds a list as JSON."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        return parse_json(value.encode())
    if not isinstance(value, list):
        raise BadRecord(f"the field {key!r} must be a list, not {excerpt(value)}")
    return value


def _label(value: Any) -> str:
    """A class has one name in every format: 1, 1.0 and "1" are the same."""
    name = str(value).strip() if isinstance(value, str | int | float) else ""
    if _FLOAT.fullmatch(name):
        name = str(int(float(name))) if float(name).is_integer() else ""
    name = name.lower() if name.lower() in ("true", "false") else name
    if not 0 < len(name) <= _LONGEST_LABEL:
        raise BadRecord(f"a label must be a whole number or the name of a class, not {excerpt(value)}")
    return name
