"""Greedy generation for prompts and answers of mixed length, beside `transformers`' `generate`.

    python benchmarks/generation.py [MODEL] [--prompts N] [--tokens N] [--batches 16,64]

Prompts are cut from Python's own manual. Each has its own limit, and only tokens up to that or its end count.
`transformers` gets batches of similar prompts, padded on the left, each of which stops when all its rows have.
With one thread the clock is the process's own, so that other work on the machine does not count.
"""

import argparse
import random
import time
from collections.abc import Callable
from functools import partial
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AutoModelForCausalLM, StoppingCriteriaList

from manyheads.infer import Model, Sampling, load

Ids = list[list[int]]


def ours(model: Model, sampling: Sampling, prompts: Ids, limits: list[int]) -> Ids:
    return list(model.continue_all(prompts, limits, sampling, range(len(prompts))))


def theirs(peer: Any, ends: list[int], size: int, prompts: Ids, limits: list[int]) -> Ids:
    order, found = sorted(range(len(prompts)), key=lambda n: len(prompts[n])), {}
    for chosen in (order[start : start + size] for start in range(0, len(order), size)):
        width = len(prompts[chosen[-1]])
        ids = torch.tensor([[-1] * (width - len(prompts[n])) + prompts[n] for n in chosen], device=peer.device)
        last = torch.tensor([width + limits[n] for n in chosen], device=peer.device)
        written = peer.generate(
            ids.clamp_min(0),
            attention_mask=(ids >= 0).long(),
            max_new_tokens=max(limits[n] for n in chosen),
            stopping_criteria=StoppingCriteriaList([lambda so_far, _, last=last: so_far.shape[1] >= last]),
            do_sample=False,
            eos_token_id=ends,
            pad_token_id=ends[0],
        )
        for n, row in zip(chosen, written[:, width:].tolist(), strict=True):
            found[n] = row[: next((at + 1 for at, token in enumerate(row) if token in ends), len(row))][: limits[n]]
    return [found[n] for n in range(len(prompts))]


def compare(title: str, writers: dict[str, Callable[[Ids, list[int]], Ids]], prompts: Ids, limits: list[int]) -> None:
    clock = time.process_time if torch.get_num_threads() == 1 and not torch.cuda.is_available() else time.perf_counter
    first = None
    for name, write in writers.items():
        write(prompts[:2], [2] * len(prompts[:2]))
        started = clock()
        found = write(prompts, limits)
        seconds, tokens, first = clock() - started, sum(map(len, found)), first or found
        same = sum(one == other for one, other in zip(found, first, strict=True))
        print(f"{title:<11} {name:<24} {tokens / seconds:7.1f} tokens/s {seconds:6.1f} s  {same} the same", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompts", type=int, default=64)
    parser.add_argument("--tokens", type=int, default=96, help="the longest prompt, and the longest answer")
    parser.add_argument("--batches", default="16,32,64", help="the sizes of transformers' batches")
    arguments = parser.parse_args()

    model, rng = load(arguments.model), random.Random(0)
    weight, ends = next(model.network.parameters()), sorted({model.tokenizer.eos_id, *model.ends})
    peer: Any = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=weight.dtype)
    peer.to(weight.device)
    text = model.tokenizer.encode(" ".join(word for word in " ".join(topics.values()).split() if word.isalpha()))
    starts = [rng.randrange(len(text) - arguments.tokens) for _ in range(arguments.prompts)]
    prompts = [model.start(text[start : start + rng.randint(4, arguments.tokens)]) for start in starts]
    limits = [rng.randint(4, arguments.tokens) for _ in prompts]

    greedy = {"manyheads": partial(ours, model, Sampling(0))}
    sizes = [int(size) for size in arguments.batches.split(",") if size]
    peers = {f"transformers, batch {size}": partial(theirs, peer, ends, size) for size in sizes}
    sampled = {"manyheads, sampling": partial(ours, model, Sampling())}
    compare(f"{len(prompts)} prompts", greedy | peers | sampled, prompts, limits)
    compare("1 prompt", greedy | {"transformers": partial(theirs, peer, ends, 1)}, prompts[:1], [arguments.tokens])


if __name__ == "__main__":
    main()
