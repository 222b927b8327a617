"""A worker's job: from a chunk of input to its tokens."""

from functools import cache
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from ..configs import UserError
from . import frames, images
from .chat import encode_turns
from .fields import SEPARATOR, BadRecord
from .manifest import FIELDS, FRAME_DTYPE, PICTURED, PLAIN, PROMPTED
from .pieces import Piece, Reading, documents
from .records import Record, records
from .rows import UNSCORED
from .tokenizer import Tokenizer


class Encoded(NamedTuple):
    tokens: np.ndarray
    # A row for each document, or piece of a long one: tokens, bytes, whether it starts and ends a document.
    passages: np.ndarray
    skipped: list[str]  # Why, for each bad record.
    classes: list[str] | None = None  # For each frame, its class if it has just one, or else nothing.


def encode_chunk(tokenizer: Tokenizer, reading: Reading, chunk: list[Piece]) -> Encoded:
    if reading.kind not in PLAIN:
        return _encode_frames(tokenizer, reading, chunk)
    width = tokenizer.dtype.itemsize
    eos = np.array(tokenizer.eos_id, tokenizer.dtype).tobytes()
    packs, passages, skipped = [], [], []
    pieces = list(documents(chunk, reading))
    fields = len(FIELDS[reading.kind])
    joined = (piece.before + piece.data for piece in pieces if piece.kind == "text")
    texts = iter(tokenizer.pack([text for record in joined for text in record.split(SEPARATOR)]))
    for piece in pieces:
        if piece.kind == "text":
            packed = _drop_context(tokenizer, piece, next(texts)) if piece.before else eos.join(islice(texts, fields))
            size = len(piece.data) - (fields - 1)
        elif piece.kind == "ids":
            packed, size = _pack_ids(tokenizer, piece)
        else:
            skipped.append(piece.complaint)
            if not (piece.before and piece.ends):  # The last piece of a long document still ends it.
                continue
            packed, size = b"", 0
        packs.append(packed + eos if piece.ends else packed)
        passages.append((len(packs[-1]) // width, size, not piece.before, piece.ends))
    tokens = np.frombuffer(b"".join(packs), tokenizer.dtype)
    return Encoded(tokens, np.array(passages, np.int64).reshape(-1, 4), skipped)


def _encode_frames(tokenizer: Tokenizer, reading: Reading, chunk: list[Piece]) -> Encoded:
    kind, eos, ids = reading.kind, tokenizer.eos_id, {label: number for number, label in enumerate(reading.labels)}
    encode_word = cache(tokenizer.encode_word)

    def encode(record: Record) -> tuple[bytes, int, str]:
        if unknown := [label for label in record.labels if label not in ids]:
            raise BadRecord(f"the label {unknown[0]!r} was not there when the classes were counted")
        labels = [ids[label] for label in record.labels]
        if kind in PROMPTED:
            fields: list[Any] = _conversation(tokenizer, record)
        elif kind == "tags":
            words = [encode_word(word, place == 0) for place, word in enumerate(record.words)]
            if [] in words:
                raise BadRecord(f"the word {record.words[words.index([])]!r} has no token to carry its tag")
            tags = [[label] + [UNSCORED] * (len(word) - 1) for label, word in zip(labels, words, strict=True)]
            fields = [np.concatenate([*words, [eos]]), np.concatenate([*tags, [UNSCORED]])]
        else:
            fields = [images.store(record.image)] if kind in PICTURED else []
            fields += [[*tokenizer.encode(text), eos] for text in record.words] + ([labels] if labels else [])
        size = sum(len(text.encode()) for text in record.texts)
        return frames.frame(fields), size, record.labels[0] if kind in ("labels", "images") else ""

    results = list(records(chunk, reading, encode))
    good = [result for _, result in results if result]
    passages = np.array([(len(frame) // 4, size, True, True) for frame, size, _ in good], np.int64).reshape(-1, 4)
    numbers = np.frombuffer(b"".join(frame for frame, _, _ in good), FRAME_DTYPE)
    return Encoded(numbers, passages, [p.complaint for p, result in results if not result], [name for *_, name in good])


def _conversation(tokenizer: Tokenizer, record: Record) -> list[np.ndarray]:
    """The tokens before the last answer, and then each version of that. Of preferences only those are scored."""
    prompt, sequences, starts = record.prompt, [], []
    for answer in record.answers or [None]:
        if isinstance(prompt, str) and not tokenizer.has_chat_template:
            ids, spans = encode_turns(tokenizer, [(prompt, answer)])
        else:
            ids, spans = tokenizer.render(
                record.messages + ([] if answer is None else [{"role": "assistant", "content": answer}])
            )
        sequences.append(frames.marked(ids, spans if len(record.answers) == 1 else spans[-1:]))
        starts.append(spans[-1].start if spans else len(ids))
    first, last = sequences[0][: min(starts)], sequences[-1][: min(starts)]
    shared = int(np.append(first != last, True).argmax())
    return [first[:shared], *(sequence[shared:] for sequence in sequences if record.answers)]


def _drop_context(tokenizer: Tokenizer, piece: Piece, packed: bytes) -> bytes:
    """Tokenizers treat the start of a text specially, so a continuation starts one character early."""
    [context] = tokenizer.pack([piece.before])
    return packed[len(context) :] if packed.startswith(context) else tokenizer.pack([piece.data])[0]


def _pack_ids(tokenizer: Tokenizer, piece: Piece) -> tuple[bytes, int]:
    ids = np.frombuffer(piece.data, "<u4")
    if len(ids) and ids.max() >= tokenizer.vocab_size:
        raise UserError(
            f"{piece.path}, document {piece.line}: the token id {ids.max():,} is outside the vocabulary of "
            f"{tokenizer.vocab_size:,}; give the tokenizer that made this file"
        )
    if piece.ends and len(ids) and ids[-1] == tokenizer.eos_id:
        ids = ids[:-1]
    return ids.astype(tokenizer.dtype).tobytes(), tokenizer.count_bytes(ids)
