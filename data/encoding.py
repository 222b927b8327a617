"""A worker's job: from a chunk of input to its tokens."""

from itertools import islice
from typing import NamedTuple

import numpy as np

from ..configs import UserError
from .pieces import SEPARATOR, Piece, Reading, documents
from .tokenizer import Tokenizer


class Encoded(NamedTuple):
    tokens: np.ndarray
    # A row for each document, or piece of a long one: tokens, bytes, whether it starts and ends a document.
    passages: np.ndarray
    skipped: list[str]  # Why, for each bad record.


def encode_chunk(tokenizer: Tokenizer, reading: Reading, chunk: list[Piece]) -> Encoded:
    width = tokenizer.dtype.itemsize
    eos = np.array(tokenizer.eos_id, tokenizer.dtype).tobytes()
    packs, passages, skipped = [], [], []
    pieces = list(documents(chunk, reading))
    fields = len(reading.keys)
    records = (piece.before + piece.data for piece in pieces if piece.kind == "text")
    texts = iter(tokenizer.pack([text for record in records for text in record.split(SEPARATOR)]))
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
