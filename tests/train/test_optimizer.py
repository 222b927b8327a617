"""The engine's steps against a plain PyTorch loop with torch's own optimizers."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import checkpoints, column, read_tensors, tiny

from manyheads.configs import load_config
from manyheads.data import Batches, open_corpus
from manyheads.model import Batch
from manyheads.parallel.part import build_part
from manyheads.train import train
from manyheads.train.muon import orthogonalise, update_scale
from manyheads.train.schedule import learning_rate


@pytest.mark.parametrize(("name", "tolerance"), [("adamw", 1e-4), ("muon", 3e-2)])
def test_training_follows_a_plain_pytorch_loop(dataset, tmp_path, name, tolerance, monkeypatch):
    """torch's Muon orthogonalises in bf16, hence its wider tolerance, and by the iteration of our large matrices."""
    monkeypatch.setattr("manyheads.train.muon._BRIEF_UP_TO", 0)
    config = tiny(dataset, tmp_path, f"optim.name={name}", "model.vocab_size=320", "optim.embedding_lr_scale=2")
    result = train(config)

    network, optim = build_part(config, torch.device("cpu"), torch.float32).network, config.optim
    weights = dict(network.named_parameters())
    matrices = [weight for key, weight in weights.items() if key.startswith("blocks") and weight.ndim == 2]
    groups = [
        {"params": [weights["embedding.tokens.weight"]], "weight_decay": 0, "scale": 2},
        {"params": [weight for weight in weights.values() if weight.ndim == 1], "weight_decay": 0},
        {"params": [weights["head.weight"], *(matrices if name == "adamw" else [])]},
    ]
    optimizers = [torch.optim.AdamW(groups, betas=(optim.beta1, optim.beta2), weight_decay=optim.weight_decay)]
    if name == "muon":
        optimizers.append(torch.optim.Muon(matrices, momentum=optim.momentum, adjust_lr_fn="match_rms_adamw"))
    batches, losses, norms = Batches(open_corpus({str(dataset): 1}), seq_len=15, batch=7, seed=0), [], []
    for step in range(10):
        inputs, targets = map(torch.from_numpy, batches.rows(step, range(7))[:2])
        loss = F.cross_entropy(network(Batch(inputs)).mT, targets)
        network.zero_grad()
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(network.parameters(), optim.clip).item())
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = learning_rate(config, step + 1) * group.get("scale", 1)
                group["momentum"] = 0.95 ** (3 - (step + 1) / 500)
            optimizer.step()

    assert min(norms) > optim.clip
    assert column(tmp_path, "loss") == pytest.approx(losses, rel=tolerance)
    assert column(tmp_path, "grad_norm") == pytest.approx(norms, rel=tolerance)
    for key, weight in read_tensors(checkpoints(tmp_path)[-1]).items():
        assert (weight - weights[key]).norm() < tolerance * weight.norm(), key
    assert (result["step"], result["tokens"]) == (10, 1050)
    assert result["parameters"] == sum(weight.numel() for weight in weights.values())


@pytest.mark.parametrize("shape", [(3, 20, 50), (2, 50, 20), (1, 513, 900)])
def test_newton_schulz_keeps_the_singular_vectors_and_evens_out_the_values(shape):
    matrices = torch.randn(shape, generator=torch.Generator().manual_seed(0)) * 1e-6
    u, _, vh = torch.linalg.svd(matrices, full_matrices=False)
    values = u.mT @ orthogonalise(matrices, torch.float32) @ vh.mT
    diagonal = values.diagonal(dim1=1, dim2=2)
    torch.testing.assert_close(values, diagonal.diag_embed(), atol=1e-4, rtol=0)
    assert 0.6 < diagonal.min() < diagonal.max() < 1.3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_three_iterations_even_out_a_fiftyfold_range_and_bear_one_of_rank_one_or_zero(dtype):
    u, _, vh = torch.linalg.svd(torch.randn(40, 60, generator=torch.Generator().manual_seed(0)), full_matrices=False)
    spectra = torch.stack([torch.logspace(0, -1.7, 40), torch.eye(40)[0], torch.zeros(40)])
    spread, single, zero = torch.linalg.svdvals(orthogonalise(u * spectra[:, None] @ vh, dtype))
    assert 0.6 < spread.min() < spread.max() < 1.4 and 0.6 < single[0] < 1.4 and not zero.any()


def test_bands_are_orthogonalised_apart_and_every_update_is_as_large_as_adamws():
    stack = torch.randn(2, 48, 40, generator=torch.Generator().manual_seed(0))
    apart = torch.cat([orthogonalise(band.clone(), torch.float32) for band in stack.split(16, 1)], 1)
    torch.testing.assert_close(orthogonalise(stack.clone(), torch.float32, 16), apart)
    assert orthogonalise(stack.clone(), torch.float32, 20).equal(orthogonalise(stack.clone(), torch.float32))
    for rows in 0, 16, 20:
        update = orthogonalise(stack.clone(), torch.float32, rows) * update_scale(stack.shape, rows)
        assert update.square().mean().sqrt() == pytest.approx(0.2, rel=0.1)


def test_bands_are_the_default_only_where_whole_matrices_are_dear():
    cases = [], ["train.batch=16"], ["train.batch=16", "model.width=384"], ["model.width=192"], ["optim.name=adamw"]
    assert [load_config("decoder", keys).optim.muon_rows for keys in cases] == [64, 0, 64, 0, 0]


def rates(*overrides):
    config = load_config("decoder", ["train.steps=9", "optim.lr=1", "optim.warmup_steps=2", *overrides])
    return [learning_rate(config, step) for step in range(1, 10)]


def test_the_schedules_have_their_shapes():
    assert rates("optim.decay_steps=3") == [0.5, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25]
    assert rates("optim.schedule=inverse_sqrt") == pytest.approx([0.5, *(math.sqrt(2 / s) for s in range(2, 10))])
    cosine = [0.1 + 0.9 * math.cos(math.pi * done / 16) ** 2 for done in range(8)]
    assert rates("optim.schedule=cosine", "optim.final_lr_scale=0.1") == pytest.approx([0.5, *cosine])
