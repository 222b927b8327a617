"""lm-evaluation-harness through our adapter and through its own `hf` back end, on the same questions.

    python benchmarks/harness.py [MODEL] [--questions N]

The questions are cut from Python's own manual, in two shapes: HellaSwag's long endings, and MMLU's single letters.
On a CPU the clock is the process's own, so that other work on the machine does not count.
"""

import argparse
import random
import time
from collections.abc import Callable
from pydoc_data.topics import topics

import torch
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.models.huggingface import HFLM

from manyheads.infer import load
from manyheads.infer.harness import Adapter

CHOICES = 4


def questions(count: int, letters: bool) -> list[Instance]:
    rng, words = random.Random(0), [word for word in " ".join(topics.values()).split() if word.isalpha()]

    def passage(least: int, most: int) -> str:
        start = rng.randrange(len(words) - most)
        return " ".join(words[start : start + rng.randint(least, most)])

    contexts = [passage(25, 70) for _ in range(count)]
    pairs = [(context, f" {letter if letters else passage(8, 25)}") for context in contexts for letter in "ABCD"]
    return [Instance("loglikelihood", {}, pair, 0) for pair in pairs]


def measure(back_end: LM, requests: list[Instance], clock: Callable[[], float]) -> tuple[float, torch.Tensor]:
    back_end.loglikelihood(requests[:1])
    started = clock()
    scores = [score for score, _ in back_end.loglikelihood(requests)]
    return clock() - started, torch.tensor(scores).view(-1, CHOICES)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--questions", type=int, default=16)
    arguments = parser.parse_args()

    model = load(arguments.model)
    weight = next(model.network.parameters())
    clock = time.perf_counter if weight.is_cuda else time.process_time
    back_ends: dict[str, LM] = {"manyheads": Adapter(model)}
    for size in 1, 16:
        back_ends[f"hf, batch {size}"] = HFLM(
            arguments.model, device=weight.device.type, dtype=weight.dtype, batch_size=size
        )
    for shape in "endings", "letters":
        requests = questions(arguments.questions, letters=shape == "letters")
        results = {name: measure(back_end, requests, clock) for name, back_end in back_ends.items()}
        ours = results["manyheads"][1]
        for name, (seconds, scores) in results.items():
            same = int((scores.argmax(1) == ours.argmax(1)).sum())
            print(
                f"{shape}  {name:<13} {seconds:6.2f} s  same choice in {same} of {len(ours)}  "
                f"log-probabilities within {(scores - ours).abs().max():.1e}"
            )


if __name__ == "__main__":
    main()
