"""The peers of benchmarks/prepare.py: `prepare_peers.py pool|datasets INPUT MODEL OUT WORKERS`."""

import json
import multiprocessing
import sys
from pathlib import Path

import numpy as np
import sentencepiece

peer, source, model, out, workers = *sys.argv[1:5], int(sys.argv[5])
library = sentencepiece.SentencePieceProcessor(model_file=model, add_eos=True, num_threads=1)
dtype = np.uint16 if len(library) <= 2**16 else np.uint32


def encode_line(line: str | bytes) -> bytes:
    return np.array(library.encode(json.loads(line)["text"]), dtype).tobytes()


def pool() -> None:
    """Megatron's method, without its imports or its index, and with ids sent back as bytes."""
    with Path(source).open("rb") as lines, Path(out).open("wb") as ids:
        # Megatron hands out 32 documents at a time, which would leave a core idle at the end of long ones.
        at_a_time = max(1, min(256, 2**18 // len(lines.readline())))
        lines.seek(0)
        with multiprocessing.get_context("fork").Pool(workers) as processes:
            ids.writelines(processes.imap(encode_line, lines, at_a_time))


def datasets_map() -> None:
    import datasets

    datasets.disable_progress_bars()
    # Its JSON reader fails on lines as long as a novel, so the lines are parsed in `map`, on every core.
    table = datasets.Dataset.from_text(source, cache_dir=out)
    table.map(
        lambda batch: {"ids": [encode_line(line) for line in batch["text"]]},
        batched=True,
        num_proc=workers,
        remove_columns=["text"],
    )


{"pool": pool, "datasets": datasets_map}[peer]()
