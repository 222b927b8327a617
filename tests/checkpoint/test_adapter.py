"""LoRA against `peft`: outputs and gradients, and both ways of exporting it."""

import json

import pytest
import torch
from oracle import backward, error, random_batch, run_card, saved_model, their_model, their_outputs
from support import manyheads, tiny

from manyheads.checkpoint.export import export
from manyheads.checkpoint.source import open_source
from manyheads.checkpoint.weights import read_whole
from manyheads.configs import UserError, load_config
from manyheads.parallel.part import build_part
from manyheads.train import train

pytestmark = pytest.mark.slow

# A rate at which two steps move the outputs far.
LORA = ["lora.rank=3", "lora.alpha=5", "train.steps=2", "optim.lr=0.1", "optim.warmup_steps=0", "optim.decay_steps=0"]


def tuned(base, data, run, *overrides):
    keys = [f"model.pretrained={base}", f"data.path={data}", f"run.dir={run}", "train.batch=4", "train.precision=fp32"]
    train(load_config("decoder", [*keys, "data.seq_len=24", *LORA, *overrides]))
    return open_source(run)


def unmerged(source):
    """The network as it trains."""
    network = build_part(source.run_config, torch.device("cpu"), torch.float32, fresh=False).network.eval()
    shapes = {name: weight.shape for name, weight in type(network)(network.config).named_parameters()} | source.stored
    for name, weight in network.named_parameters():
        whole = read_whole(source if name in source.stored else source.base, name, shapes[name])
        weight.data[: len(whole)] = whole
    return network


@pytest.mark.filterwarnings("error:Found missing adapter keys")
@pytest.mark.parametrize(
    ("case", "kind", "targets"),
    [
        ("llama-3", "text", "blocks.*,head"),
        ("gpt2", "text", "q,v,down,head"),
        ("gpt_neox", "text", "blocks.*,head"),
        ("mixtral", "text", "blocks.*"),
        ("jamba", "text", "q,up,gate,select"),
        ("qwen3", "labels", "blocks.*"),
        ("bert", "labels", "blocks.*"),
        ("roberta", "labels", "q,k"),
        ("albert", "text", "blocks.*,transform,projection"),
        ("t5", "pairs", "blocks.*,encoder.*"),
        ("vit", "images", "blocks.*"),
        ("swin", "images", "blocks.*"),
    ],
)
def test_peft_has_our_outputs_and_gradients_and_merging_keeps_them(
    case, kind, targets, records, tmp_path, monkeypatch, record_property
):
    before = saved_model(case, tmp_path / "base", std=0.2, **{"vocab_size": 260} if case == "albert" else {})
    source = tuned(tmp_path / "base", records(kind), tmp_path / "run", f"lora.targets={targets}")
    export(tmp_path / "run", tmp_path / "adapter", adapter=True)
    export(tmp_path / "run", tmp_path / "merged")
    ours, theirs = unmerged(source), run_card(tmp_path / "adapter", monkeypatch, BASE="base")
    batch = random_batch(ours.config, rows=1)
    expected = their_outputs(theirs, batch)
    assert kind not in ("text", "pairs") or error(their_outputs(before, batch), expected) > 0.01
    errors = [error(their_outputs(their_model(tmp_path / "merged"), batch), expected)]

    factors = {name: weight.requires_grad_() for name, weight in theirs.named_parameters() if "lora_" in name}
    errors += [backward(ours, theirs, batch)]
    # Each of our factors is some rows, or a block, of one of theirs: find it by its values.
    for name, weight in ours.named_parameters():
        if "lora_" in name:
            own = weight[: source.stored[name][0]]
            masks = ((factor, torch.isin(factor, own)) for factor in factors.values())
            factor, mask = max(masks, key=lambda found: found[1].sum())
            errors += [error(weight.grad[: len(own)].flatten(), factor.grad[mask])]
    assert len(errors) > 4 and max(errors) < 1e-4, errors
    record_property("errors", max(errors))


def test_an_adapter_of_our_own_run_goes_on_its_export_and_names_no_path(dataset, tmp_path, monkeypatch):
    train(tiny(dataset, tmp_path / "first", "train.steps=2"))
    source = tuned(tmp_path / "first", dataset, tmp_path / "run")
    export(tmp_path / "first", tmp_path / "base")
    done = manyheads("export", tmp_path / "run", "--out", tmp_path / "out", "--adapter", "--json")
    assert f"goes on the export of {tmp_path / 'first'}" in done.stderr
    assert json.loads(done.stdout)["bytes"] == 4 * sum(rows * columns for rows, columns in source.stored.values())
    assert not [path for path in (tmp_path / "out").iterdir() if str(tmp_path.parent).encode() in path.read_bytes()]
    ours, theirs = unmerged(source), run_card(tmp_path / "out", monkeypatch, BASE="base")
    batch = random_batch(ours.config)
    assert error(ours(batch), their_outputs(theirs, batch)) < 1e-4
    with pytest.raises(UserError, match="has no adapters"):
        export(tmp_path / "first", tmp_path / "none", adapter=True)


def test_a_layer_that_peft_would_not_adapt_is_refused(dataset, tmp_path):
    saved_model("mamba", tmp_path / "base")
    tuned(tmp_path / "base", dataset, tmp_path / "run")
    with pytest.raises(UserError, match=r"cannot adapt blocks\.0\.mixer\.step"):
        export(tmp_path / "run", tmp_path / "out", adapter=True)
