"""Published models, fetched by name, against `transformers`."""

import json
import shutil

import pytest
import torch
from oracle import (
    GPT2,
    SMOL,
    TEXTS,
    assert_same_function,
    random_batch,
    their_greedy_text,
    their_model,
    their_tokenizer,
)
from support import column

from manyheads.checkpoint.export import export
from manyheads.checkpoint.source import open_source, prompt_prefix
from manyheads.configs import load_config
from manyheads.data import Batches, open_corpus, prepare
from manyheads.infer import load
from manyheads.model import Batch
from manyheads.train import train

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", [GPT2, SMOL])
def test_logits_gradients_greedy_text_and_round_trip(name, tmp_path, record_property):
    from transformers import PreTrainedTokenizerFast

    theirs, tokenizer, ours = their_model(name, dtype=torch.float32), their_tokenizer(name), load(name, device="cpu")
    prompt = "The capital of France is"
    assert ours.generate(prompt, 10, temperature=0) == their_greedy_text(theirs, tokenizer, prompt, 10)
    # The class that SmolLM2 names ignores how its tokenizer.json splits digits. This one follows the file.
    tokenizer = PreTrainedTokenizerFast.from_pretrained(name)
    for text in *TEXTS[:-1], "<|endoftext|>It was":
        assert ours.start(ours.tokenizer.encode_prompt(text)) == tokenizer(text).input_ids
    inputs = tokenizer(["It was the best of times, it was the worst of"] * 2, return_tensors="pt").input_ids
    record_property("errors", assert_same_function(ours.network, theirs, open_source(name).family, Batch(inputs)))

    export(name, tmp_path / "out")
    again = their_model(tmp_path / "out", dtype=torch.float32).state_dict()
    assert all(tensor.equal(again[key]) for key, tensor in theirs.state_dict().items())
    assert their_tokenizer(tmp_path / "out")(TEXTS).input_ids == tokenizer(TEXTS).input_ids


@pytest.mark.parametrize(
    "name",
    [
        "google-bert/bert-base-uncased",
        "FacebookAI/roberta-base",
        "google-t5/t5-small",
        "google/flan-t5-small",
        "facebook/bart-large-cnn",
        "google/vit-base-patch16-224",
    ],
)
def test_outputs_gradients_and_round_trip_of_other_families(name, tmp_path, record_property):
    source, theirs = open_source(name), their_model(name, extras=True, dtype=torch.float32)
    ours, text = load(source, device="cpu"), "It was the best of times, it was the worst"
    torch.manual_seed(0)
    batch = random_batch(ours.config.model, rows=1)
    if ours.config.model.reads_text:
        ids = their_tokenizer(name)(text).input_ids
        assert [*prompt_prefix(ours.config, ours.tokenizer), *ours.tokenizer.encode(text), *source.ends] == ids
        batch = Batch(torch.tensor([ids]))
    if ours.config.model.translates:
        batch = Batch(torch.tensor([[ours.config.model.decoder_start, *ids[:7]]]), sources_BS=batch.inputs_BT)
    record_property("errors", assert_same_function(ours.network, theirs, source.family, batch))
    del ours
    theirs.zero_grad()

    export(name, tmp_path / "out")
    again = their_model(tmp_path / "out", dtype=torch.float32).state_dict()
    assert all(tensor.equal(again[key]) for key, tensor in theirs.state_dict().items())
    if source.has_tokenizer:
        assert their_tokenizer(tmp_path / "out")(text).input_ids == their_tokenizer(name)(text).input_ids
    shutil.rmtree(tmp_path / "out")


def test_ten_adamw_steps_from_gpt2_follow_those_in_transformers(tmp_path, record_property):
    (tmp_path / "text.txt").write_text(json.__doc__)
    prepare([tmp_path / "text.txt"], tmp_path / "data", tokenizer=GPT2, workers=1)
    keys = [f"model.pretrained={GPT2}", f"data.path={tmp_path / 'data'}", f"run.dir={tmp_path / 'run'}"]
    keys += ["data.seq_len=8", "train.batch=2", "train.steps=10", "train.precision=fp32", "optim.schedule=cosine"]
    config = load_config("decoder", [*keys, "optim.lr=1e-4", "optim.beta2=0.95", "eval.tokens=8"])
    train(config)

    theirs, losses, norms = their_model(GPT2), [], []
    decayed = {name: weight.ndim > 1 and "wpe" not in name for name, weight in theirs.named_parameters()}
    groups = [
        {"params": [weight for name, weight in theirs.named_parameters() if decayed[name] == on], "weight_decay": decay}
        for on, decay in ((True, 0.1), (False, 0))
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), eps=1e-8, fused=True)
    batches = Batches(open_corpus(config.data.sources), seq_len=8, batch=2, seed=0)
    for step, rate in enumerate(column(tmp_path / "run", "lr")):
        rows = batches.rows(step, range(2))
        logits = theirs(torch.from_numpy(rows.inputs).long()).logits.double()
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), torch.from_numpy(rows.targets).long().flatten())
        loss.backward()
        # torch's own norm of a large tensor drifts on a CPU, as it sums in one run.
        norm = torch.stack([weight.grad.norm(dim=-1).double().norm() for weight in theirs.parameters()]).norm()
        torch.nn.utils.clip_grads_with_norm_(theirs.parameters(), 1, norm.float())
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        norms.append(norm.item())
    for name, expected in ("loss", losses), ("grad_norm", norms):
        found = column(tmp_path / "run", name)
        record_property(name, max(abs(a / b - 1) for a, b in zip(found, expected, strict=True)))
        assert len(found) == 10 and found == pytest.approx(expected, rel=2e-4)
