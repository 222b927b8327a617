"""The run that one of our `llama` configs names, done by Hugging Face's `Trainer`, for training.py."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments

from manyheads.configs import Config, load_config
from manyheads.data import Batches, Corpus, Validation
from manyheads.parallel.devices import choose_dtype
from manyheads.train.preflight import open_data


class Clock(TrainerCallback):
    """Trainer reads each step's loss before it logs, so the device has finished by then."""

    def __init__(self) -> None:
        self.rows: list[dict[str, float]] = []

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.last = time.perf_counter()

    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        if "loss" in logs:
            self.rows.append({"loss": float(logs["loss"]), "seconds": time.perf_counter() - self.last})
            self.last = time.perf_counter()


def llama(config: Config) -> LlamaForCausalLM:
    model = config.model
    return LlamaForCausalLM(
        LlamaConfig(
            vocab_size=model.vocab_size,
            hidden_size=model.width,
            intermediate_size=model.ffn_width,
            num_hidden_layers=model.layers,
            num_attention_heads=model.heads,
            num_key_value_heads=model.kv_heads,
            max_position_embeddings=config.data.seq_len,
            rms_norm_eps=model.norm_eps,
            use_cache=False,
        )
    )


@torch.no_grad()
def valid_loss(model: LlamaForCausalLM, config: Config, corpus: Corpus) -> float:
    split = Validation(corpus.datasets[0], seq_len=config.data.seq_len, limit_tokens=config.eval.tokens)
    nats = 0.0
    for first in range(0, len(split), 8):
        rows = split.rows(range(first, min(first + 8, len(split))))
        inputs, targets = (torch.from_numpy(array).to(model.device) for array in rows[:2])
        with torch.compiler.set_stance("force_eager"):
            logits = model(inputs).logits.float()
        nats += F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum").item()
    return nats / split.tokens


def main(config: Config, corpus: Corpus) -> None:
    train, optim, gpu = config.train, config.optim, torch.cuda.is_available()
    batches = Batches(corpus, seq_len=config.data.seq_len, batch=train.batch, seed=config.run.seed)
    rows = [row for step in range(train.steps) for row in batches.rows(step, range(train.batch)).inputs]
    dtype = choose_dtype(train.precision, torch.device("cuda" if gpu else "cpu"))
    micro_batch = train.micro_batch or train.batch
    arguments = TrainingArguments(
        config.run.dir,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=train.batch // micro_batch,
        max_steps=train.steps,
        learning_rate=optim.lr,
        lr_scheduler_type="cosine_with_min_lr",
        lr_scheduler_kwargs={"min_lr_rate": optim.final_lr_scale},
        warmup_steps=optim.warmup_steps,
        weight_decay=optim.weight_decay,
        adam_beta2=optim.beta2,
        max_grad_norm=optim.clip,
        optim="adamw_torch_fused",
        bf16=dtype == torch.bfloat16,
        fp16=dtype == torch.float16,
        use_cpu=not gpu,
        torch_compile=train.compile is True,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    torch.manual_seed(config.run.seed)
    model, clock = llama(config), Clock()
    examples = [{"input_ids": row, "labels": row} for row in map(torch.from_numpy, rows)]
    Trainer(model, arguments, train_dataset=examples, callbacks=[clock]).train()

    tokens = train.batch * config.data.seq_len
    lines = [json.dumps({**row, "tokens": step * tokens}) + "\n" for step, row in enumerate(clock.rows, 1)]
    Path(config.run.dir, "metrics.jsonl").write_text("".join(lines))
    print(json.dumps({"valid_loss": valid_loss(model.eval(), config, corpus), "parameters": model.num_parameters()}))


if __name__ == "__main__":
    main(*open_data(load_config(sys.argv[1], sys.argv[2:])))
