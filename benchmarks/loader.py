"""How fast the loader delivers tokens, how much it reads, and how soon a huge dataset opens.

    python benchmarks/loader.py CORPUS...

CORPUS is a prepared dataset, or anything that `prepare` reads. Bytes read are the operating system's count
for this process (Linux), from opening the dataset onwards.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from manyheads.data import Batches, Dataset, is_dataset, open_corpus, prefetch, prepare
from manyheads.data.manifest import MANIFEST, Manifest, Split

SEQ_LENS = (128, 256, 1024, 4096)


def drop_page_cache(path: Path) -> None:
    for shard in path.glob("*.tar"):
        with shard.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def speed(path: Path, seq_len: int, tokens: int, batch: int = 32) -> float:
    """Tokens a second to one rank, through `prefetch`."""
    batches = Batches(open_corpus({str(path): 1}), seq_len=seq_len, batch=batch, seed=0)
    started, steps = time.perf_counter(), range(-(-tokens // (batch * seq_len)))
    with prefetch(lambda step: batches.rows(step, range(batch)), steps) as delivered:
        return sum(rows.targets.size for rows in delivered) / (time.perf_counter() - started)


def amplification(path: Path, seq_len: int, ranks: int = 64, rows: int = 4, steps: int = 20) -> float:
    """Bytes read by all ranks, each with a loader of its own, for each byte trained on."""
    before = psutil.Process().io_counters().read_chars
    for rank in range(ranks):
        batches = Batches(open_corpus({str(path): 1}), seq_len=seq_len, batch=ranks * rows, seed=0)
        for step in range(steps):
            batches.rows(step, range(rank * rows, (rank + 1) * rows))
    read = psutil.Process().io_counters().read_chars - before
    return read / (ranks * rows * steps * seq_len * np.dtype(Dataset(path).manifest.vocabulary.dtype).itemsize)


def seconds_to_open(path: Path, work: Path, count: int = 100_000) -> float:
    """From starting Python to the batch of step one million, for `count` links to the dataset's first shard."""
    manifest = Dataset(path).manifest
    first = manifest.splits["train"].shards[0]
    shards = [first._replace(name=f"train-{number:06d}.tar") for number in range(count)]
    for shard in shards:
        (work / shard.name).symlink_to((path / first.name).resolve())
    splits = {"train": Split(count, None, shards), "valid": Split(0, None, [])}
    (work / MANIFEST).write_bytes(Manifest(manifest.vocabulary, splits, 0).serialize())
    script = (
        "from manyheads.data import Batches, open_corpus\n"
        f"Batches(open_corpus({{{str(work)!r}: 1}}), seq_len=4096, batch=1024, seed=0).rows(10**6, range(16))"
    )
    started = time.perf_counter()
    subprocess.run([sys.executable, "-c", script], check=True)
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpus", nargs="+")
    corpus = parser.parse_args().corpus
    with tempfile.TemporaryDirectory() as folder:
        path = Path(corpus[0]) if is_dataset(corpus[0]) else Path(prepare(corpus, f"{folder}/data")["path"])
        tokens = min(Dataset(path).tokens, 50_000_000)
        print(f"{tokens:,} tokens\nseq_len  M tokens/s: cold  cached   bytes read / trained on, 64 ranks")
        for seq_len in SEQ_LENS:
            drop_page_cache(path)
            cold, cached = (speed(path, seq_len, tokens) / 1e6 for _ in range(2))
            print(f"{seq_len:7} {cold:17.1f} {cached:7.1f} {amplification(path, seq_len):8.2f}")
        print(f"100,000 shards: {seconds_to_open(path, Path(folder)):.2f} s to the first batch")


if __name__ == "__main__":
    main()
