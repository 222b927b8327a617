"""The manifest: what a dataset holds, and in which shards. docs/dataset-format.md specifies it."""

import hashlib
import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from ..configs import UserError

MANIFEST = "manifest.json"
UNFINISHED = "unfinished.manyheads"  # Where `prepare` keeps its progress; no folder of a user's has this name.
FORMAT = "manyheads-dataset"
VERSION = 1
FIELDS = {  # Of each kind of record, as they are stored.
    "text": ("text",),
    "pairs": ("source", "target"),
    "chats": ("prompt", "completion"),
    "preferences": ("prompt", "chosen", "rejected"),
    "prompts": ("prompt",),
    "labels": ("text", "label"),
    "tags": ("text", "tags"),
    "images": ("image", "label"),
    "captions": ("image", "text"),
}
PLAIN = ("text", "pairs")  # Their fields are texts, each stored with eos after it. The others are stored in frames.
PROMPTED = ("chats", "preferences", "prompts")
LABELLED = ("labels", "tags", "images")
PICTURED = ("images", "captions")
FRAME_DTYPE = "<i4"

_PLAIN_NAME = re.compile(r"\w[\w.-]*", re.ASCII)


class Shard(NamedTuple):
    name: str
    tokens: int
    size: int
    index_at: int  # Where in the file the table of checksums starts.
    salt: int  # Mixed into that table, so that it vouches for this shard and no other.
    sha256: str


class Field(NamedTuple):
    """Both count the eos that ends the field, if one does."""

    tokens: int
    longest: int


class Split(NamedTuple):
    documents: int
    bytes: int | None  # Of the text, in UTF-8.
    shards: list[Shard]
    fields: Mapping[str, Field] = {}  # Running text has neither of these two.
    catalog: Sequence[Shard] = ()

    @property
    def tokens(self) -> int:
        """An image with a class counts as one."""
        if not self.fields:
            return sum(shard.tokens for shard in self.shards)
        return (
            sum(field.tokens for name, field in self.fields.items() if name not in ("label", "tags")) or self.documents
        )

    def as_json(self) -> dict[str, Any]:
        plain = {"documents": self.documents, "bytes": self.bytes, "shards": [s._asdict() for s in self.shards]}
        if not self.fields:
            return plain
        fields = {name: field._asdict() for name, field in self.fields.items()}
        return plain | {"fields": fields, "catalog": [shard._asdict() for shard in self.catalog]}


class Vocabulary(NamedTuple):
    """What training must know of the tokenizer without loading it."""

    kind: str
    size: int
    eos_id: int
    fingerprint: str
    files: list[str]

    @property
    def dtype(self) -> str:
        return token_dtype(self.size)


@dataclass(frozen=True)
class Manifest:
    vocabulary: Vocabulary
    splits: dict[str, Split]
    skipped: int
    kind: str = "text"
    labels: tuple[str, ...] = ()  # The names of the classes, by id.
    template: str | None = None  # The chat template that was applied: the "tokenizer"'s, or our "plain" one.

    @property
    def shards(self) -> list[Shard]:
        return [shard for split in self.splits.values() for shard in (*split.shards, *split.catalog)]

    @cached_property
    def fingerprint(self) -> str:
        """Names the content, wherever the dataset is kept."""
        shards = {name: [(shard.tokens, shard.sha256) for shard in split.shards] for name, split in self.splits.items()}
        catalogs = [[s.documents, s.fields, [c.sha256 for c in s.catalog]] for s in self.splits.values() if s.fields]
        meaning = [] if self.kind in PLAIN else [self.kind, self.labels, self.template]
        return digest([self.vocabulary, shards, *catalogs, *meaning])

    def serialize(self) -> bytes:
        fields = {
            "format": FORMAT,
            "version": VERSION,
            "records": self.kind,
            **({} if self.kind in PLAIN else {"labels": self.labels, "template": self.template}),
            "fingerprint": self.fingerprint,
            "vocabulary": self.vocabulary._asdict(),
            "skipped": self.skipped,
            "splits": {name: split.as_json() for name, split in self.splits.items()},
        }
        return json.dumps(fields, indent=1).encode() + b"\n"


def parse_manifest(data: bytes, where: str) -> Manifest:
    try:
        fields = json.loads(data)
        if not isinstance(fields, dict) or fields.get("format") != FORMAT:
            raise UserError(f"{where} is not the manifest of a dataset made by `manyheads prepare`")
        if fields["version"] > VERSION:
            raise UserError(f"{where} has format version {fields['version']}, above {VERSION}; upgrade manyheads")
        if (kind := fields["records"]) not in FIELDS:
            raise UserError(f"{where} has {kind} records, an unknown kind; upgrade manyheads")
        splits = {name: _split(fields["splits"][name], measured(kind)) for name in ("train", "valid")}
        meaning = {} if kind in PLAIN else {"labels": tuple(fields["labels"]), "template": fields["template"]}
        manifest = Manifest(Vocabulary(**fields["vocabulary"]), splits, fields["skipped"], kind, **meaning)
        for name in [*manifest.vocabulary.files, *(shard.name for shard in manifest.shards)]:
            if not _PLAIN_NAME.fullmatch(name):
                raise ValueError(f"{name!r} is not the name of a file inside the dataset")
        if manifest.fingerprint != fields["fingerprint"]:
            raise ValueError("its contents do not match its fingerprint")
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise UserError(f"{where} is damaged ({error}); copy or prepare the dataset again") from None
    return manifest


def _split(saved: dict[str, Any], names: tuple[str, ...]) -> Split:
    split = Split(saved["documents"], saved["bytes"], [Shard(**shard) for shard in saved["shards"]])
    if names:
        fields = {name: Field(**saved["fields"][name]) for name in names}
        split = split._replace(fields=fields, catalog=[Shard(**shard) for shard in saved["catalog"]])
    for shard in *split.shards, *split.catalog:
        if not (0 < shard.tokens < shard.index_at < shard.size and 0 <= shard.salt < 2**32):
            raise ValueError(f"the sizes given for {shard.name} are impossible")
    return split


def measured(kind: str) -> tuple[str, ...]:
    """The fields whose lengths are in the catalog."""
    return () if kind == "text" else tuple(name for name in FIELDS[kind] if name != "image")


def stored_dtype(kind: str, vocab_size: int) -> str:
    return token_dtype(vocab_size) if kind in PLAIN else FRAME_DTYPE


def token_dtype(vocab_size: int) -> str:
    return "<u2" if vocab_size <= 2**16 else "<u4"


def digest(value: Any) -> str:
    """A short name for any value that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def write_atomically(path: Path, data: bytes) -> None:
    """After a crash the file is either as it was or complete."""
    partial = path.with_name(path.name + ".partial")
    with partial.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)
