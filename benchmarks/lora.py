"""LoRA instruction tuning beside Hugging Face's `Trainer` with `peft`, in examples a second.

    python benchmarks/lora.py RECORDS [MODEL]

Both put adapters of rank 16 on every linear layer of the blocks, keep the base in 16 bits, score only the answers,
and get the same ids. `Trainer` pads batches of similar length, and runs at two batch sizes. Start-up is left out.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq, Trainer, TrainingArguments

from manyheads.configs import Config, load_config
from manyheads.data import prepare
from manyheads.train import preflight, train
from manyheads.train.state import RunState

STEPS = 13 if not torch.cuda.is_available() else 60


def examples_by_step(config: Config) -> list[list[dict[str, list[int]]]]:
    config, corpus = preflight.check_training(config)
    batches, steps = RunState().batches(config, corpus), []
    for step in range(STEPS):
        rows = zip(*batches.rows(step, range(config.train.batch))[:3], strict=True)
        records = [(ids[at == n], targets[at == n]) for ids, targets, at in rows for n in range(1, at.max() + 1)]
        steps.append(
            [{"input_ids": ids.tolist(), "labels": [-100, *targets[:-1].tolist()]} for ids, targets in records]
        )
    return steps


def by_trainer(name: str, examples: list[dict[str, list[int]]], batch: int, folder: Path) -> float:
    base = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    model = get_peft_model(base, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"))
    arguments = TrainingArguments(
        str(folder),
        per_device_train_batch_size=batch,
        num_train_epochs=1,
        train_sampling_strategy="group_by_length",
        bf16=True,
        use_cpu=not torch.cuda.is_available(),
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    collator = DataCollatorForSeq2Seq(AutoTokenizer.from_pretrained(name))
    trainer, started = Trainer(model, arguments, collator, examples), time.perf_counter()
    trainer.train()
    return len(examples) / (time.perf_counter() - started)


def main(records: str, name: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        prepare([records], folder / "data", tokenizer=name)
        keys = [f"model.pretrained={name}", f"data.path={folder / 'data'}", f"run.dir={folder / 'run'}", "lora.rank=16"]
        config = load_config(
            "finetune", [*keys, f"train.steps={STEPS}", "train.batch=4", "train.compile=true", "eval.tokens=1"]
        )
        examples = [example for step in examples_by_step(config)[1:] for example in step]
        train(config)
        rows = (folder / "run" / "metrics.jsonl").read_text().splitlines()
        first, *later = (json.loads(row)["seconds"] for row in rows)
        ours = len(examples) / sum(later)
        theirs = {batch: by_trainer(name, examples, batch, folder / "theirs") for batch in (2, 8)}
    print(f"{len(examples)} examples, of {sum(len(example['labels']) for example in examples):,} tokens")
    print(f"manyheads           {ours:6.2f} examples/s, after a first step of {first:.0f} s with compiling")
    for batch, speed in theirs.items():
        print(f"Trainer, batch of {batch} {speed:6.2f}")
    print(f"=> {ours / max(theirs.values()):.2f} x the best (target 1.5)")


if __name__ == "__main__":
    main(*sys.argv[1:])
