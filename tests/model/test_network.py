import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from networks import SHAPE, random_network

from manyheads.configs import UserError, load_config
from manyheads.model import Batch, Cache, loss
from manyheads.model.attend import Bias, attend
from manyheads.model.context import make_context
from manyheads.model.dropout import dropout
from manyheads.model.init import initialise
from manyheads.model.positions import alibi_slopes
from manyheads.parallel.part import build_part, compile_layers


@pytest.mark.parametrize("position", ["sinusoidal", "alibi"])
def test_a_post_norm_model_follows_the_papers_equations(position):
    options = "model.norm_place=post model.norm=layer model.ffn=relu model.bias=true model.qk_norm=false"
    network = random_network(f"model.position={position}", *options.split())
    w = {name: weight.detach().double() for name, weight in network.named_parameters()}
    tokens, t = torch.randint(50, (9,)), torch.arange(9.0).double()

    def linear(name, x):
        return x @ w[f"{name}.weight"].T + w[f"{name}.bias"]

    def norm(name, x):
        x = x - x.mean(1, keepdim=True)
        return x / (x.square().mean(1, keepdim=True) + 1e-6).sqrt() * w[f"{name}.weight"] + w[f"{name}.bias"]

    x = w["embedding.tokens.weight"][tokens]
    if position == "sinusoidal":
        waves = [(torch.cos if i % 2 else torch.sin)(t / 10000 ** (i // 2 * 2 / 32)) for i in range(32)]
        x = x * math.sqrt(32) + torch.stack(waves, 1)
    for block in "blocks.0", "blocks.1":
        heads = []
        for h in range(4):
            q, k, v = (linear(f"{block}.mixer.{name}", x)[:, 8 * h : 8 * h + 8] for name in "qkv")
            scores = q @ k.T / math.sqrt(8) - (position == "alibi") * 4.0 ** -(h + 1) * (t[:, None] - t)
            heads.append(scores.masked_fill(t[:, None] < t, -math.inf).softmax(1) @ v)
        x = norm(f"{block}.mixer_norm", x + linear(f"{block}.mixer.out", torch.cat(heads, 1)))
        x = norm(f"{block}.ffn_norm", x + linear(f"{block}.ffn.down", linear(f"{block}.ffn.up", x).relu()))
    expected = (x @ w["head.weight"][:50].T).float()
    torch.testing.assert_close(network(Batch(tokens[None]))[0], expected, rtol=1e-4, atol=1e-4)


def test_alibi_slopes_for_twelve_heads_are_the_published_ones():
    exponents = [1, 2, 3, 4, 5, 6, 7, 8, 0.5, 1.5, 2.5, 3.5]
    assert alibi_slopes(12, torch.device("cpu")).tolist() == pytest.approx([2**-e for e in exponents])


def test_positions_stay_exact_in_a_bf16_model():
    config = load_config("decoder", SHAPE).model
    cos, _ = make_context(config, Batch(torch.zeros(1, 8193, dtype=int))).rotation
    expected = [[math.cos(t * 10000 ** (-i / 4)) for i in range(4)] for t in range(8193)]
    torch.testing.assert_close(cos[:, 0], torch.tensor(expected), rtol=0, atol=1e-7)
    assert not list(random_network("model.position=sinusoidal").buffers())


@pytest.mark.parametrize("position", ["rope", "alibi", "sinusoidal", "learned", "xl", "none"])
def test_a_masked_document_reads_as_if_it_were_alone(position):
    network, tokens = random_network(f"model.position={position}"), torch.randint(50, (1, 12))
    packed = network(Batch(tokens, None, (torch.arange(12)[None] >= 5).int()))
    torch.testing.assert_close(packed[:, 5:], network(Batch(tokens[:, 5:])), rtol=1e-4, atol=1e-4)
    assert not torch.allclose(packed[:, 5:], network(Batch(tokens))[:, 5:], atol=1e-2)


@pytest.mark.parametrize("position", ["rope", "alibi", "sinusoidal", "learned", "xl"])
@pytest.mark.parametrize("variant", ["model.kv_heads=1", "model.window=3"])
def test_the_cache_gives_the_logits_of_the_whole_sequence(position, variant):
    network, tokens, cache = random_network(f"model.position={position}", variant), torch.randint(50, (2, 9)), Cache()
    with torch.no_grad():
        pieces = [network(Batch(piece), cache=cache) for piece in tokens.split([4, 1, 3, 1], 1)]
        torch.testing.assert_close(torch.cat(pieces, 1), network(Batch(tokens)), rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_flex_attention_reads_the_same_mask_and_bias():
    config = load_config("decoder", [*SHAPE, "model.position=alibi", "model.window=20"]).model
    batch = Batch(torch.zeros(2, 40, dtype=int), None, torch.randint(9, (2, 40)).eq(0).cumsum(1))
    q, (k, v) = torch.randn(2, 4, 40, 16), torch.randn(2, 2, 2, 40, 16)
    with torch.compiler.set_stance("force_eager"):
        flex, dense = (make_context(config, batch, flex=flex) for flex in (True, False))
    torch.testing.assert_close(attend(q, k, v, flex, Bias(flex.slopes_H)), attend(q, k, v, dense, Bias(dense.slopes_H)))


@pytest.mark.parametrize(("length", "groups"), [(1, 4), (128, 1), (300, 2), (601, 4)])
def test_bf16_attention_on_a_cpu_is_causal_attention(length, groups):
    context = make_context(load_config("decoder").model, Batch(torch.zeros(2, length)))
    inputs = [torch.randn(2, heads, length, 16).bfloat16().requires_grad_() for heads in (4, groups, groups)]
    ours = attend(*inputs, context, Bias())
    expected = F.scaled_dot_product_attention(*(x.double() for x in inputs), is_causal=True, enable_gqa=True)
    weights = torch.randn(ours.shape)
    for a, b in zip(*([y, *torch.autograd.grad((y * weights).sum(), inputs)] for y in (ours, expected)), strict=True):
        assert (a - b).norm() <= 0.01 * b.norm() + 1e-6


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options", ["model.position=rope", "model.position=xl", "model.position=alibi model.window=50 model.kv_heads=2"]
)
def test_compiled_gpu_kernels_give_the_cpus_gradients(options):
    tokens, gradients = torch.randint(50, (2, 200)), []
    reference = random_network("model.head_size=64", *options.split())
    network = random_network("model.head_size=64", *options.split(), device="cuda")
    network.load_state_dict(reference.state_dict())
    compile_layers(network)
    for model, ids in (reference, tokens), (network, tokens.cuda()):
        model(Batch(ids, ids.roll(1), ids.eq(0).cumsum(1).int())).backward()
        gradients.append(torch.cat([weight.grad.flatten().cpu() for weight in model.parameters()]))
    assert (gradients[0] - gradients[1]).norm() < 1e-3 * gradients[0].norm()


def test_the_loss_never_holds_all_logits(monkeypatch):
    monkeypatch.setattr(loss, "CPU_CHUNK", 300)
    x, weight = torch.randn(41, 8, requires_grad=True), torch.randn(64, 8, requires_grad=True)
    targets, sizes = torch.randint(50, (41,)).masked_fill(torch.arange(41) % 3 == 0, -100), []

    def score(logits, targets):
        sizes.append(logits.numel())
        return loss.score(logits, targets, range(50), None)

    ours = loss.summed_loss(x, weight, targets, score)
    expected = F.cross_entropy(x @ weight[:50].T, targets, reduction="sum")
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(*(torch.autograd.grad(value / 7, (x, weight)) for value in (ours, expected)))
    assert max(sizes) <= 300 + 64


@pytest.mark.parametrize("rate", [0.01, 0.1, 0.5, 0.9])
def test_dropout_keeps_the_mean_and_its_masks_are_independent(rate):
    torch.manual_seed(0)
    first, second = (dropout(torch.ones(1024, 512), rate) for _ in range(2))
    assert first.unique().tolist() == pytest.approx([0, 1 / (1 - rate)])
    z, other = (((mask == 0).float() - rate) / (rate * (1 - rate)) ** 0.5 for mask in (first, second))
    shifted = [z.flatten().roll(lag).view_as(z) for lag in (1, 2, 3, 16, 512, 2**16)]
    assert max(abs(float((z * partner).mean())) for partner in (1, other, *shifted)) < 0.006
    assert [float(z.sum(0).var()), float(z.sum(1).var())] == pytest.approx([1024, 512], rel=0.2)


def initial(name="blocks.0.ffn.up.weight", seed=0, corner=(0, 0), shape=(300, 400)):
    part = torch.empty(shape)
    initialise(part, name, torch.Size((300, 400)), corner, load_config("decoder").model, seed)
    return part


def test_initial_weights_are_independent_and_normal():
    z = initial() * 20
    assert [float(z.mean()), float(z.std()), float(z.pow(4).mean())] == pytest.approx([0, 1, 3], abs=0.05)
    for other in z.roll(1, 0), z.roll(1, 1), initial(seed=1) * 20, initial("blocks.1.ffn.up.weight") * 20:
        assert abs(float((z * other).mean())) < 0.015


@given(st.integers(0, 290), st.integers(0, 390), st.integers(0, 10), st.integers(1, 10))
def test_a_slice_starts_as_it_would_in_the_whole_weight(row, column, rows, columns):
    part = initial(corner=(row, column), shape=(rows, columns))
    torch.testing.assert_close(part, initial()[row : row + rows, column : column + columns], rtol=1e-6, atol=0)


def test_a_plug_in_keeps_its_own_initialisation_and_options():
    config = load_config("decoder", [*SHAPE, "model.mixer=mylab:RunningMean", "model.mixer_options.gain=2.5"])
    first, second = (build_part(config, torch.device("cpu"), torch.float32).network.blocks for _ in range(2))
    assert float(first["0"].mixer.gain.detach()) == 2.5
    assert torch.equal(first["0"].mixer.signs, second["0"].mixer.signs)
    assert not torch.equal(first["0"].mixer.project.weight, first["1"].mixer.project.weight)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model.mixer=nolab:Mine", "No module named 'nolab'"),
        ("model.ffn=mylab:Missing", "no torch.nn.Module class named Missing"),
        ("model.ffn=mylab:SquaredRelu model.ffn_options.hiden=3", "unexpected keyword argument 'hiden'"),
    ],
)
def test_a_bad_plug_in_is_the_users_mistake(overrides, message):
    with pytest.raises(UserError, match=message):
        random_network(*overrides.split())
