"""The run that one of our `llama` configs names, done by another trainer, for training.py.

python benchmarks/training_peers.py Trainer|loop|litgpt llama [KEY=VALUE ...]

All get the same rows, fused AdamW, clipping, a cosine, and mixed precision by autocast.
"""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from manyheads.configs import Config, load_config
from manyheads.data import Batches, Corpus, Validation
from manyheads.parallel.devices import choose_dtype
from manyheads.train.preflight import open_data
from manyheads.train.schedule import learning_rate

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# The trained model, a function from its inputs to its logits, and each step's loss.
Trained = tuple[nn.Module, Callable[[Tensor], Tensor], list[float]]


def llama(config: Config) -> nn.Module:
    from transformers import LlamaConfig, LlamaForCausalLM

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
    ).to(DEVICE)


def adamw(model: nn.Module, config: Config) -> torch.optim.Optimizer:
    optim = config.optim
    groups = [
        {"params": [weight for weight in model.parameters() if (weight.ndim > 1) == matrix], "weight_decay": decay}
        for matrix, decay in ((True, optim.weight_decay), (False, 0))
    ]
    return torch.optim.AdamW(groups, optim.lr, (optim.beta1, optim.beta2), fused=True)


def by_trainer(config: Config, rows: Tensor, dtype: torch.dtype) -> Trained:
    from transformers import Trainer, TrainingArguments

    train, optim, model = config.train, config.optim, llama(config)
    arguments = TrainingArguments(
        config.run.dir,
        per_device_train_batch_size=train.micro_batch,
        gradient_accumulation_steps=train.batch // train.micro_batch,
        max_steps=train.steps,
        lr_scheduler_type="cosine_with_min_lr",
        lr_scheduler_kwargs={"min_lr_rate": optim.final_lr_scale},
        warmup_steps=optim.warmup_steps,
        max_grad_norm=optim.clip,
        bf16=dtype == torch.bfloat16,
        fp16=dtype == torch.float16,
        use_cpu=DEVICE.type == "cpu",
        torch_compile=train.compile is True,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    examples = [{"input_ids": row, "labels": row} for row in rows[:, :-1]]
    trainer = Trainer(model, arguments, train_dataset=examples, optimizers=(adamw(model, config), None))
    trainer.train()
    losses = [float(row["loss"]) for row in trainer.state.log_history if "loss" in row]
    return model, lambda inputs: model(inputs).logits, losses


def by_loop(config: Config, rows: Tensor, dtype: torch.dtype) -> Trained:
    train, model, losses = config.train, llama(config), []
    optimizer = adamw(model, config)

    @torch.compile(disable=train.compile is not True)
    def share_of_loss(tokens: Tensor) -> Tensor:
        with torch.autocast(DEVICE.type, dtype, enabled=dtype != torch.float32):
            logits = model(tokens[:, :-1]).logits
        return F.cross_entropy(logits.float().flatten(0, 1), tokens[:, 1:].flatten()) * len(tokens) / train.batch

    for step, batch in enumerate(rows.split(train.batch), 1):
        total = 0
        for tokens in batch.to(DEVICE, non_blocking=True).split(train.micro_batch):
            (loss := share_of_loss(tokens)).backward()
            total += loss.detach()
        nn.utils.clip_grad_norm_(model.parameters(), config.optim.clip, foreach=True)
        for group in optimizer.param_groups:
            group["lr"] = learning_rate(config, step)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(float(total))
    return model, lambda inputs: model(inputs).logits, losses


def by_litgpt(config: Config, rows: Tensor, dtype: torch.dtype) -> Trained:
    """Its own model, initialisation and loop, set up as `litgpt pretrain` does."""
    import lightning
    import litgpt
    from litgpt import pretrain
    from litgpt.args import EvalArgs, TrainArgs

    shape, train, optim, losses = config.model, config.train, config.optim, []
    precision = {torch.bfloat16: "bf16-mixed", torch.float16: "16-mixed", torch.float32: "32-true"}[dtype]
    fabric = lightning.Fabric(accelerator=DEVICE.type, devices=1, precision=precision)
    fabric.log_dict = lambda metrics, step: losses.append(metrics["loss"])
    model = litgpt.GPT.from_name(
        "tiny-llama-1.1b",
        block_size=config.data.seq_len,
        vocab_size=shape.vocab_size,
        n_layer=shape.layers,
        n_embd=shape.width,
        n_head=shape.heads,
        n_query_groups=shape.kv_heads,
        intermediate_size=shape.ffn_width,
    )
    pretrain.initialize_weights(fabric, model, shape.layers, shape.width)
    wrapped = fabric.setup(torch.compile(model) if train.compile is True else model)
    state = {"model": wrapped, "optimizer": fabric.setup_optimizers(adamw(model, config)), "iter_num": 0}
    loader = fabric.setup_dataloaders(torch.utils.data.DataLoader(rows, train.micro_batch))
    arguments = TrainArgs(
        save_interval=None,
        global_batch_size=train.batch,
        micro_batch_size=train.micro_batch,
        lr_warmup_steps=optim.warmup_steps,
        max_tokens=len(rows) * config.data.seq_len,
        max_norm=optim.clip,
        min_lr=optim.lr * optim.final_lr_scale,
    )
    never = EvalArgs(interval=2**62, final_validation=False)
    pretrain.fit(fabric, 1, state | {"step_count": 0}, loader, loader, Path(config.run.dir), None, arguments, never)
    return model, model, losses


@torch.no_grad()
def valid_loss(logits: Callable[[Tensor], Tensor], config: Config, corpus: Corpus) -> float:
    split = Validation(corpus.datasets[0], seq_len=config.data.seq_len, limit_tokens=config.eval.tokens)
    nats = 0.0
    for first in range(0, len(split), 8):
        rows = split.rows(range(first, min(first + 8, len(split))))
        inputs, targets = (torch.from_numpy(array).to(DEVICE) for array in rows[:2])
        with torch.compiler.set_stance("force_eager"):
            nats += F.cross_entropy(logits(inputs).float().flatten(0, 1), targets.flatten(), reduction="sum").item()
    return nats / split.tokens


def main(peer: Callable[..., Trained], config: Config, corpus: Corpus) -> None:
    train, clock = config.train, []
    batches = Batches(corpus, seq_len=config.data.seq_len, batch=train.batch, seed=config.run.seed)
    steps = (map(torch.from_numpy, batches.rows(step, range(train.batch))[:2]) for step in range(train.steps))
    rows = torch.cat([torch.cat([inputs, targets[:, -1:]], 1) for inputs, targets in steps])

    def tick(*_: Any) -> None:
        getattr(torch, DEVICE.type).synchronize()
        clock.append(time.perf_counter())

    register_optimizer_step_post_hook(tick)
    torch.manual_seed(config.run.seed)
    tick()
    model, logits, losses = peer(config, rows, choose_dtype(train.precision, DEVICE))
    memory = {"memory_gib": torch.cuda.max_memory_allocated() / 2**30} if DEVICE.type == "cuda" else {}
    lines = [
        {"tokens": step * train.batch * config.data.seq_len, "loss": loss, "seconds": clock[step] - clock[step - 1]}
        for step, loss in enumerate(losses, 1)
    ]
    Path(config.run.dir, "metrics.jsonl").write_text("".join(json.dumps(line | memory) + "\n" for line in lines))
    parameters = sum(weight.numel() for weight in model.eval().parameters())
    print(json.dumps({"valid_loss": valid_loss(logits, config, corpus), "parameters": parameters}))


if __name__ == "__main__":
    peers = {"Trainer": by_trainer, "loop": by_loop, "litgpt": by_litgpt}
    main(peers[sys.argv[1]], *open_data(load_config(sys.argv[2], sys.argv[3:])))
