"""How fast `manyheads prepare` tokenizes, beside `datasets.map` and Megatron's process pool.

    python benchmarks/prepare.py CORPUS... [--workers N] [--only long|short|scale] [--tokenizer FILE]

CORPUS is anything that `prepare` reads, ideally of long documents; the short ones are its paragraphs.
Every contender is a whole command, start-up included, from one plain JSON Lines file to ids on disk, with
the same SentencePiece model and cores. The peers encode each document whole, and the ids must agree.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

from manyheads.data import Dataset, dump, prepare

PEERS = Path(__file__).with_name("prepare_peers.py")
SHORT = 400  # Characters at which a short document ends, at the next line break.


def run(command: list[object]) -> tuple[float, float]:
    """The seconds that a command takes, and the most memory that any one of its processes held, in MB."""
    started, peak = time.perf_counter(), 0
    process = psutil.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while True:
        with suppress(psutil.Error):
            peak = max(peak, *(each.memory_info().rss for each in [process, *process.children(True)]))
        with suppress(psutil.TimeoutExpired):
            if process.wait(0.2):
                sys.exit(f"failed: {' '.join(map(str, command))}")
            return time.perf_counter() - started, peak / 1e6


def write_documents(path: Path, documents: Iterable[str]) -> tuple[int, int]:
    """Gives the number of documents and the bytes of their text."""
    count = size = 0
    with path.open("w", encoding="utf-8") as file:
        for text in documents:
            file.write(json.dumps({"text": text}, ensure_ascii=False) + "\n")
            count, size = count + 1, size + len(text.encode())
    return count, size


def shorten(documents: list[str]) -> Iterator[str]:
    for text in documents:
        start = 0
        while start < len(text):
            end = text.find("\n", start + SHORT) + 1 or len(text)
            yield text[start:end]
            start = end


def ours(work: Path, model: Path, workers: int) -> tuple[float, float]:
    shutil.rmtree(work / "ours", ignore_errors=True)
    options = ["--out", work / "ours", "--valid", work / "valid.txt", "--tokenizer", model, "--workers", workers]
    return run([sys.executable, "-m", "manyheads", "prepare", work / "input.jsonl", *options])


def compare(name: str, documents: Iterable[str], work: Path, model: Path, workers: int) -> None:
    count, size = write_documents(work / "input.jsonl", documents)
    print(f"{name}: {count:,} documents, {size / 1e6:,.1f} MB")
    seconds = {"manyheads": ours(work, model, workers)[0]}
    ids = np.concatenate(list(Dataset(work / "ours").splits["train"].scan()))
    for peer in "pool", "datasets":
        seconds[peer], _ = run([sys.executable, PEERS, peer, work / "input.jsonl", model, work / peer, workers])
    if not np.array_equal(ids, np.fromfile(work / "pool", np.uint32 if ids.itemsize == 4 else np.uint16)):
        sys.exit("the ids differ from those of encoding each document whole")
    shutil.rmtree(work / "datasets")
    for contender, taken in seconds.items():
        print(f"  {contender:<10} {taken:6.2f} s {size / taken / 1e6:6.1f} MB/s")
    print(f"  {min(seconds['pool'], seconds['datasets']) / seconds['manyheads']:.2f} times the faster peer; same ids")


def scale(documents: list[str], work: Path, model: Path, workers: int) -> None:
    print("scale: the corpus repeated, in one file")
    for times in 1, 5, 10:
        _, size = write_documents(work / "input.jsonl", documents * times)
        seconds, peak = ours(work, model, workers)
        print(f"  {size / 1e6:6,.0f} MB {seconds:6.2f} s {size / seconds / 1e6:6.1f} MB/s {peak:5.0f} MB a process")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpus", nargs="+")
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    parser.add_argument("--only", choices=["long", "short", "scale"])
    parser.add_argument("--tokenizer", type=Path, help="a SentencePiece model; by default one is trained")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        (work / "valid.txt").write_text("So that no document is held out.")
        lossless = "bytes" if arguments.tokenizer else None
        prepare(arguments.corpus, work / "source", valid=[work / "valid.txt"], tokenizer=lossless)
        documents = [record["text"] for record in dump(work / "source", "train")]
        setting = work, arguments.tokenizer or work / "source" / "tokenizer.model", arguments.workers
        if arguments.only in (None, "long"):
            compare("long", documents, *setting)
        if arguments.only in (None, "short"):
            compare("short", shorten(documents), *setting)
        if arguments.only in (None, "scale"):
            scale(documents, *setting)


if __name__ == "__main__":
    main()
