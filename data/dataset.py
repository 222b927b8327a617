"""A prepared dataset, opened for reading: each split is one long sequence of tokens."""

import hashlib
import re
from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from ..configs import UserError
from ..configs.fields import user_path
from . import catalog, frames
from .manifest import FIELDS, MANIFEST, PLAIN, UNFINISHED, parse_manifest, stored_dtype
from .rows import UNSCORED
from .store import LocalStore, Store
from .tokenizer import Tokenizer, fingerprint_files, tokenizer_from_files
from .tokens import Tokens

_VERIFIED_AT_ONCE = 2**25
# A password, or over HTTP a token in the place of the user or in a query. `sftp://me@host` has none.
_SECRET_IN_URL = re.compile(r"(?<!github)://[^/]*:[^/]*@|https?://([^/]*@|.*\?)", re.IGNORECASE)


class Dataset:
    def __init__(self, path: str | Path, *, cache_dir: str | None = None, cache_gib: float = 0) -> None:
        self.path = str(path)
        self._store = _open_store(self.path, cache_dir, cache_gib)
        try:
            self.manifest = parse_manifest(self._store.read_file(MANIFEST), f"{path}/{MANIFEST}")
        except FileNotFoundError:
            raise _not_a_dataset(self.path) from None
        splits = self.manifest.splits
        self._store.admit(self.manifest.shards)
        self.kind, self.fingerprint = self.manifest.kind, self.manifest.fingerprint
        dtype = stored_dtype(self.kind, self.manifest.vocabulary.size)
        self.splits = {name: Tokens(self._store, split.shards, dtype) for name, split in splits.items()}
        self.catalogs = {
            name: catalog.Catalog(Tokens(self._store, split.catalog, catalog.DTYPE), split, self.kind)
            for name, split in splits.items()
            if split.fields
        }
        self.tokens = splits["train"].tokens

    @cached_property
    def tokenizer(self) -> Tokenizer:
        files, vocabulary = {}, self.manifest.vocabulary
        for name in vocabulary.files:
            try:
                files[name] = self._store.read_file(name)
            except FileNotFoundError:
                raise self._store.fault(name, "is missing") from None
        if fingerprint_files(files) != vocabulary.fingerprint:
            raise self._store.fault(" or ".join(files), "was altered")
        return tokenizer_from_files(files, self.path)

    def fields(self, split: str, numbers: np.ndarray) -> list[list[np.ndarray]]:
        """The fields of the frames with these places in the catalog."""
        read = self.splits[split].read(self.catalogs[split].locate(numbers).tolist())
        return frames.unframe(read, len(FIELDS[self.kind]))

    def records(self, split: str) -> Iterator[dict[str, list[int]]]:
        """The fields of the split's records, in the order of the input. Those of text and pairs come without eos."""
        if split not in self.splits:
            raise UserError(f"{self.path} has no split {split!r}; use {' or '.join(self.splits)}")
        names, fields, unfinished = FIELDS[self.kind], [], []
        if self.kind not in PLAIN:
            for start, size, *_ in frames.walk(self.splits[split], len(names)):
                [fields] = frames.unframe(self.splits[split].read([(start, size)]), len(names))
                yield {name: field.tolist() for name, field in zip(names, fields, strict=True)}
            return
        for tokens in self.splits[split].scan():
            start = 0
            for end in np.flatnonzero(tokens == self.manifest.vocabulary.eos_id).tolist():
                fields.append(unfinished + tokens[start:end].tolist())
                unfinished, start = [], end + 1
                if len(fields) == len(names):
                    yield dict(zip(names, fields, strict=True))
                    fields = []
            unfinished += tokens[start:].tolist()

    def verify(self) -> None:
        """Read every byte of every file, and compare with the manifest."""
        _ = self.tokenizer
        for shard in self.manifest.shards:
            sha256, step = hashlib.sha256(), _VERIFIED_AT_ONCE
            for offset in range(0, shard.size, step):
                sha256.update(self._store.read_range(shard, min(step, shard.size - offset), offset))
            if sha256.hexdigest() != shard.sha256:
                raise self._store.altered(shard)


def is_dataset(path: str | Path) -> bool:
    """Whether `path` is a URL or a folder that `prepare` wrote to, even if it has not finished."""
    return _is_url(str(path)) or any((user_path(path) / n).exists() for n in (MANIFEST, UNFINISHED))


def describe(path: str | Path, verify: bool = False) -> dict[str, Any]:
    dataset = Dataset(path)
    if verify:
        dataset.verify()
    manifest = dataset.manifest
    train, valid = manifest.splits["train"], manifest.splits["valid"]
    texts = [name for name in train.fields if name not in ("label", "tags")]
    return {
        "path": dataset.path,
        "records": dataset.kind,
        "documents": train.documents,
        "tokens": train.tokens,
        "bytes": train.bytes,
        "valid_documents": valid.documents,
        "valid_tokens": valid.tokens,
        "valid_bytes": valid.bytes,
        **{f"{name}_tokens": train.fields[name].tokens for name in texts},
        **{f"longest_{name}": max(train.fields[name].longest, valid.fields[name].longest) for name in texts},
        **({"labels": list(manifest.labels)} if manifest.labels else {}),
        **({"template": manifest.template} if manifest.template else {}),
        "skipped": manifest.skipped,
        "tokenizer": manifest.vocabulary.kind,
        "vocab_size": manifest.vocabulary.size,
        "shards": len(manifest.shards),
        "fingerprint": dataset.fingerprint,
    } | ({"verified": True} if verify else {})


def dump(path: str | Path, split: str) -> Iterator[dict[str, Any]]:
    """The split's records, decoded, in order."""
    dataset = Dataset(path)
    for record in dataset.records(split):
        yield _readable(record, dataset.tokenizer, dataset.manifest.labels)


def _readable(record: dict[str, list[int]], tokenizer: Tokenizer, labels: tuple[str, ...]) -> dict[str, Any]:
    if "tags" in record:
        starts = [at for at, tag in enumerate(record["tags"]) if tag != UNSCORED]
        words = [tokenizer.decode(record["text"][start:stop]).strip() for start, stop in pairwise([*starts, None])]
        return {"tokens": words, "tags": [labels[record["tags"][at]] for at in starts]}
    result = {}
    for name, numbers in record.items():
        if name == "image":
            result[name] = dict(zip(("height", "width", "channels"), numbers, strict=False))
        elif name == "label":
            result[name] = labels[numbers[0]]
        else:
            result[name] = tokenizer.decode(frames.unmarked(np.array(numbers, np.int64)))
    return result


def _is_url(path: str) -> bool:
    return "://" in path


def _open_store(path: str, cache_dir: str | None, cache_gib: float) -> Store:
    if path.startswith("file://") or not _is_url(path):
        return LocalStore(path.removeprefix("file://"))
    if _SECRET_IN_URL.search(path):
        raise UserError(
            "a dataset's URL cannot hold a password, a token or a query, since it is written to logs and "
            "checkpoints; put an HTTP login in ~/.netrc, and any other in fsspec's configuration"
        )
    from .remote import RemoteStore

    return RemoteStore(path, cache_dir, cache_gib)


def _not_a_dataset(path: str) -> UserError:
    local = user_path(path)
    if (local / UNFINISHED).exists():
        return UserError(f"the dataset {path} is unfinished; run the same `manyheads prepare` again to finish it")
    if not _is_url(path) and not local.exists():
        return UserError(f"the dataset {path} does not exist; make it with `manyheads prepare INPUT --out {path}`")
    source = "INPUT" if _is_url(path) else path
    return UserError(
        f"{path} is not a prepared dataset, as it has no {MANIFEST}; "
        f"make one with `manyheads prepare {source} --out DIR`"
    )
