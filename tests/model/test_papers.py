"""The 2017 Transformer and Transformer-XL against their papers' equations, written out in float64."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from networks import random_network

from manyheads.configs import load_config
from manyheads.configs.arithmetic import parameters
from manyheads.model import Batch, Memory, Network
from manyheads.model.attend import Bias, by_fused_kernel, by_products
from manyheads.model.context import make_context
from manyheads.train.schedule import learning_rate

D, HEADS, E, V = 32, 4, 8, 50


class Paper:
    """What both papers share. Rows are tokens."""

    def __init__(self, network):
        self.network, self.eps = network, network.config.norm_eps
        self.w = {name: weight.detach().double().requires_grad_() for name, weight in network.named_parameters()}

    def wave(self, position):
        angles = [position / 10000 ** (i // 2 * 2 / D) for i in range(D)]
        return torch.tensor([math.cos(a) if i % 2 else math.sin(a) for i, a in enumerate(angles)], dtype=torch.float64)

    def project(self, name, x, head):
        return x @ self.w[f"{name}.weight"][head * E : head * E + E].T

    def add_and_norm(self, name, x, y):
        z = x + y - (x + y).mean(1, keepdim=True)
        z = z / (z.square().mean(1, keepdim=True) + self.eps).sqrt()
        return z * self.w[f"{name}_norm.weight"] + self.w[f"{name}_norm.bias"]

    def feed_forward(self, block, x):
        w1, b1, w2, b2 = (self.w[f"{block}.ffn.{a}.{b}"] for a in ("up", "down") for b in ("weight", "bias"))
        return self.add_and_norm(f"{block}.ffn", x, (x @ w1.T + b1).clamp(min=0) @ w2.T + b2)

    def assert_same_gradients(self, ours, expected):
        assert float(ours.detach()) == pytest.approx(float(expected.detach()), rel=1e-5)
        names, weights = zip(*self.network.named_parameters(), strict=True)
        theirs = torch.autograd.grad(expected, [self.w[name] for name in names])
        for name, a, b in zip(names, torch.autograd.grad(ours, weights), theirs, strict=True):
            assert (a - b).norm() < 2e-4 * b.norm() + 1e-6, name


class Vaswani(Paper):
    def attention(self, name, x, other, causal):
        heads = []
        for h in range(HEADS):
            q, k, v = self.project(f"{name}.q", x, h), *(self.project(f"{name}.{p}", other, h) for p in "kv")
            scores = q @ k.T / math.sqrt(E)
            heads.append((scores + causal * torch.full_like(scores, -1e300).triu(1)).softmax(1) @ v)
        return self.add_and_norm(name, x, torch.cat(heads, 1) @ self.w[f"{name}.out.weight"].T)

    def logits(self, source, inputs):
        table = self.w["embedding.tokens.weight"][:V]
        z, y = (table[t] * math.sqrt(D) + torch.stack([*map(self.wave, range(len(t)))]) for t in (source, inputs))
        for block in "encoder.0", "encoder.1":
            z = self.feed_forward(block, self.attention(f"{block}.mixer", z, z, causal=False))
        for block in "blocks.0", "blocks.1":
            y = self.attention(f"{block}.mixer", y, y, causal=True)
            y = self.feed_forward(block, self.attention(f"{block}.cross", y, z, causal=False))
        return y @ table.T


def test_packed_pairs_follow_the_2017_paper_one_by_one():
    network = random_network(preset="transformer")
    paper = Vaswani(network)
    own = torch.tensor([[1, 1, 1, 2, 2, 2, 2, 2, 0], [1] * 6 + [0] * 3])
    other = torch.tensor([[1, 1, 1, 1, 1, 2, 2], [1] * 4 + [0] * 3])
    inputs, targets, sources = torch.randint(V, (2, 9)), torch.randint(V, (2, 9)), torch.randint(V, (2, 7))
    batch = Batch(inputs, targets.masked_fill(own == 0, -100), own, sources, other)
    logits, smoothed, plain = network(batch._replace(targets_BT=None)), 0, 0
    for row, pair in (0, 1), (0, 2), (1, 1):
        expected = paper.logits(sources[row, other[row] == pair], inputs[row, own[row] == pair])
        torch.testing.assert_close(logits[row, own[row] == pair], expected.float(), rtol=1e-4, atol=1e-4)
        one_hot = torch.eye(V).double()[targets[row, own[row] == pair]]
        smoothed -= ((0.9 * one_hot + 0.1 / V) * expected.log_softmax(1)).sum()
        plain -= float((one_hot * expected.detach().log_softmax(1)).sum())
    paper.assert_same_gradients(network(batch), smoothed)
    assert float(network.eval()(batch).detach()) == pytest.approx(plain, rel=1e-5)


@pytest.mark.parametrize(("preset", "width"), [("transformer", 512), ("transformer-big", 1024)])
def test_the_rate_follows_the_2017_papers_formula(preset, width):
    config = load_config(preset)
    for step in 1, 2000, 4000, 4001, 100_000:
        expected = width**-0.5 * min(step**-0.5, step * 4000**-1.5)
        assert learning_rate(config, step) == pytest.approx(expected, rel=1e-3)


class Dai(Paper):
    def __init__(self, network):
        super().__init__(network)
        self.config, self.memories = network.config, [torch.zeros(0, D).double()] * 2

    def attention(self, name, h, extended):
        u, v = (self.w[f"blocks.0.mixer.{bias}_bias"].view(HEADS, E) for bias in ("content", "position"))
        outputs = []
        for i in range(len(extended) - len(h), len(extended)):
            seen = [j for j in range(i + 1) if i - j < (self.config.window or math.inf)]
            waves = torch.stack([self.wave(min(i - j, self.config.max_distance or math.inf)) for j in seen])
            for n in range(HEADS):
                q, r = self.project(f"{name}.q", extended[i], n), self.project(f"{name}.r", waves, n)
                keys, values = (self.project(f"{name}.{p}", extended[seen], n) for p in "kv")
                outputs.append(((keys @ q + r @ q + keys @ u[n] + r @ v[n]) / math.sqrt(E)).softmax(0) @ values)
        return self.add_and_norm(name, h, torch.cat(outputs).view(len(h), D) @ self.w[f"{name}.out.weight"].T)

    def log_probabilities(self, inputs):
        w, adaptive = self.w, bool(self.config.adaptive_cutoffs)
        if adaptive:
            parts = [w[f"embedding.tokens.tables.{i}"] @ w[f"embedding.tokens.projections.{i}"].T for i in range(3)]
        table = torch.cat(parts) if adaptive else w["embedding.tokens.weight"][:V]
        h = table[inputs] * math.sqrt(D)
        for layer in range(2):
            extended = torch.cat([self.memories[layer], h])
            self.memories[layer] = extended[-self.config.memory :].detach()
            h = self.feed_forward(f"blocks.{layer}", self.attention(f"blocks.{layer}.mixer", h, extended))
        if not adaptive:
            return (h @ table.T).log_softmax(1)
        narrow, biases = h @ w["head.adaptive.projections.0"], [w[f"head.adaptive.biases.{i}"] for i in range(3)]
        gates = narrow @ w["head.adaptive.gates"].T + w["head.adaptive.gate_bias"]
        first = torch.cat([narrow @ w["embedding.tokens.tables.0"].T + biases[0], gates], 1).log_softmax(1)
        tails = [first[:, 9 + i, None] + (h @ parts[i].T + biases[i]).log_softmax(1) for i in (1, 2)]
        return torch.cat([first[:, :10], *tails], 1)


def remembering(network, rows=1):
    dtype = next(network.parameters()).dtype
    network.memory = Memory(network.config, network.layers, rows, dtype, torch.device("cpu"))
    return network


def read(network, inputs, targets=None):
    output = network(Batch(inputs, targets, rows_B=torch.arange(len(inputs))))
    network.memory.advance(inputs.shape[1])
    return output


@pytest.mark.parametrize(
    ("segment", "options"),
    [
        (3, "model.memory=5"),
        (5, "model.memory=3"),
        (3, "model.memory=5 model.window=5 model.max_distance=2"),
        (3, "model.memory=5 model.adaptive_cutoffs=[10,30,50] model.adaptive_shrink=2"),
    ],
)
def test_segments_follow_the_xl_paper(segment, options):
    scoring, predicting = (remembering(random_network(*options.split(), preset="transformer-xl")) for _ in range(2))
    paper = Dai(scoring)
    for inputs, targets in torch.randint(V, (4, 2, 1, segment)):
        expected = paper.log_probabilities(inputs[0])
        ours = read(predicting, inputs)[0].log_softmax(1)
        torch.testing.assert_close(ours, expected.float(), rtol=1e-4, atol=1e-4)
        paper.assert_same_gradients(read(scoring, inputs, targets), -expected.gather(1, targets.T).sum())


@pytest.mark.parametrize("options", ["", "model.position=rope model.norm_place=pre", "model.position=alibi"])
def test_three_segments_with_a_long_memory_are_one_sequence(options):
    network = random_network("model.memory=9", *options.split(), preset="transformer-xl")
    tokens = torch.randint(V, (2, 12))
    whole = network(Batch(tokens))
    remembering(network, rows=2)
    pieces = torch.cat([read(network, piece) for piece in tokens.split(4, 1)], 1)
    torch.testing.assert_close(pieces, whole, rtol=1e-4, atol=1e-4)


@settings(max_examples=12)
@given(st.integers(1, 3), st.integers(1, 3), st.integers(1, 4), st.booleans(), st.integers(0, 4))
def test_a_token_reaches_as_far_as_layers_times_memory_and_never_backwards(layers, segments, segment, same_length, at):
    memory = segments * segment
    keys = [f"model.layers={layers}", f"model.memory={memory}", *[f"model.window={memory}"] * same_length]
    network = remembering(random_network(*keys, preset="transformer-xl", dtype=torch.float64), rows=2)
    tokens = torch.randint(1, V, (1, layers * memory + 6 * segment)).repeat(2, 1)
    tokens[1, at] = 0
    with torch.no_grad():
        for name, weight in network.named_parameters():
            weight.mul_(0.1 if name.endswith(("q.weight", "k.weight", "r.weight")) else 1)
        logits = torch.cat([read(network, piece) for piece in tokens.split(segment, 1)], 1)
    last = at + layers * (memory - 1) if same_length else (at // segment + 1) * segment - 1 + layers * memory
    assert ((logits[0] - logits[1]).abs().amax(1) > 1e-12).nonzero()[:, 0].tolist() == list(range(at, last + 1))


@pytest.mark.parametrize(("length", "groups", "window"), [(300, 4, None), (300, 2, 70), (1, 1, None)])
def test_runs_of_products_and_the_fused_kernel_agree_on_relative_scores(length, groups, window):
    config = load_config("transformer-xl", ["model.memory=90"]).model.model_copy(update={"window": window})
    memory = Memory(config, [], 2, torch.float32, torch.device("cpu"))
    memory.advance(60)
    context = make_context(config, Batch(torch.zeros(2, length)), memory=memory)
    shapes = [(2, 4, length, 5)] * 2 + [(2, groups, 90 + length, 5)] * 2 + [(groups, 91 + length, 5)]
    q, other, k, v, r = inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    results = [kernel(q, k, v, context, Bias(relative=(other, r))) for kernel in (by_products, by_fused_kernel)]
    torch.testing.assert_close(*([y, *torch.autograd.grad(y.sin().sum(), inputs)] for y in results), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("preset", "changes", "published", "tolerance"),
    [
        ("transformer", "", 65e6, 0.035),
        ("transformer-big", "", 213e6, 0.006),
        ("transformer-xl", "", 41e6, 0.005),
        ("transformer-xl-enwik8-large", "", 277e6, 0.005),
        ("transformer-xl-text8", "", 277e6, 0.005),
        ("transformer-xl-wt103", "", 151e6, 0.005),
        ("transformer-xl-wt103-large", "model.layers=16", 257e6, 0.005),
        ("transformer-xl-lm1b", "", 0.46e9, 0.02),
        ("transformer-xl-ptb", "", 24e6, 0.02),
    ],
)
def test_presets_have_the_published_parameters(preset, changes, published, tolerance):
    model = load_config(preset, changes.split()).model
    assert Network(model).parameter_count() == parameters(model) == pytest.approx(published, rel=tolerance)
