"""Mamba, RWKV, linear attention and experts, against their equations in float64, and against transformers."""

import copy
import importlib
from itertools import groupby

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from manyheads.configs import load_config
from manyheads.model import Batch, Cache, grouped, selective
from manyheads.model.block import build_branch
from manyheads.model.context import make_context


def mamba(m, x_TD):
    up = F.pad(m.up(x_TD).T, (m.taps.shape[1] - 1, 0))
    u = F.silu(F.conv1d(up, m.taps[:, None], m.taps_bias, groups=len(up))).T
    step, b, c = m.select(u).split([m.step.in_features, *[m.decay.shape[1]] * 2], -1)
    step, b, c, h, y = F.softplus(m.step(m.step_norm(step))), m.b_norm(b), m.c_norm(c), 0, []
    for t in range(len(u)):
        h = (-step[t, :, None] * m.decay.exp()).exp() * h + (step[t] * u[t]).outer(b[t])
        y.append(h @ c[t] + m.skip * u[t])
    return m.out(torch.stack(y) * F.silu(m.gate(x_TD)))


def mixed(x_TD, share_D):
    return x_TD * share_D + F.pad(x_TD, (0, 0, 1, -1)) * (1 - share_D)


def time_mix(m, x_TD):
    k, v, r = m.k(mixed(x_TD, m.mix_k)), m.v(mixed(x_TD, m.mix_v)), m.r(mixed(x_TD, m.mix_r))
    back = (torch.arange(len(k))[:, None] - torch.arange(len(k)))[..., None]
    scores = (k + torch.where(back == 0, m.bonus, (1 - back) * m.decay.exp())).masked_fill(back < 0, -torch.inf)
    return m.out(r.sigmoid() * (scores.softmax(1) * v).sum(1))


def channel_mix(m, x_TD):
    return m.r(mixed(x_TD, m.mix_r)).sigmoid() * m.down(m.up(mixed(x_TD, m.mix_k)).relu() ** 2)


def linear(m, x_TD, rope=True):
    q, k, v = (each(x_TD).view(len(x_TD), -1, 8).transpose(0, 1) for each in (m.q, m.k, m.v))
    k, v = (each.repeat_interleave(len(q) // len(k), 0) for each in (k, v))
    q, k = F.elu(m.q_norm(q)) + 1, F.elu(m.k_norm(k)) + 1
    turn = torch.exp(1j * rope * torch.arange(len(x_TD))[:, None] * 10_000 ** -(torch.arange(4).double() / 4))
    turned_q, turned_k = (torch.complex(*each.chunk(2, -1)) * turn for each in (q, k))
    y = (turned_q @ turned_k.mH).real.tril() @ v / (q @ k.mT).tril().sum(-1, keepdim=True)
    return m.out(y.transpose(0, 1).flatten(1))


def experts(m, x_TD):
    weights = m.router(x_TD).softmax(-1)
    weights = weights * (weights >= weights.sort().values[:, -2, None])
    weights = weights / weights.sum(-1, keepdim=True) if m.normalize else weights
    return (weights.T[..., None] * ((F.silu(x_TD @ m.gate.mT) * (x_TD @ m.up.mT)) @ m.down.mT)).sum(0)


KINDS = {
    "mamba": (mamba, "mixer", "mamba", ["model.bias=true"]),
    "jamba": (mamba, "mixer", "mamba", ["model.qk_norm=true", "model.conv_size=1", "model.state_size=5"]),
    "time": (time_mix, "mixer", "rwkv", ["model.mixer_width=24"]),
    "channel": (channel_mix, "ffn", "rwkv", []),
    "linear": (linear, "mixer", "decoder", ["model.mixer=linear", "model.kv_heads=2"]),
    "unturned": (lambda *a: linear(*a, False), "mixer", "decoder", ["model.mixer=linear", "model.position=none"]),
    "experts": (experts, "ffn", "moe", []),
    "unnormalised": (experts, "ffn", "moe", ["model.normalize_experts=false", "model.ffn_width=13"]),
}
MAIN = ["mamba", "time", "channel", "linear", "experts"]
# Segments of one token, and ones that end at, start at and span the borders of chunks; then padding.
SEGMENTS = torch.stack(
    [
        torch.tensor([1, 2, 3, 4, 0]).repeat_interleave(torch.tensor(lengths))
        for lengths in ([1, 2, 61, 70, 7], [3, 128, 1, 9, 0])
    ]
)


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(selective, "_CPU_CHUNK", 1)


class Case:
    def __init__(self, kind, length=141):
        self.oracle, part, preset, overrides = KINDS[kind]
        shape = ["model.layers=2", "model.width=32", "model.heads=4", "model.vocab_size=50"]
        self.config = load_config(preset, [*shape, *overrides]).model
        torch.manual_seed(0)
        self.module = build_branch(self.config, part, 0)
        for weight in self.module.parameters():
            torch.nn.init.normal_(weight, std=0.4)
        self.x = torch.randn(2, length, 32)

    def context(self, x, segments=None, cache=None):
        return make_context(self.config, Batch(torch.zeros(x.shape[:2], dtype=torch.long), None, segments), cache)

    def results(self, segments=None, call=None):
        x = self.x.clone().requires_grad_()
        return _with_gradients((call or self.module)(x, self.context(x, segments)), x, self.module)

    def expected(self, segments=None):
        module, x = copy.deepcopy(self.module).double(), self.x.double().requires_grad_()
        ids = torch.ones(x.shape[:2]) if segments is None else segments
        pieces = x.flatten(0, 1).split([len(list(run)) for row in ids.tolist() for _, run in groupby(row)])
        return _with_gradients(torch.cat([self.oracle(module, piece) for piece in pieces]).view(x.shape), x, module)

    def continued(self, x, cache, segments=None):
        with torch.no_grad():
            y = self.module(x, self.context(x, segments, cache))
        cache.length += x.shape[1]
        return y


def _with_gradients(y, x, module):
    direction = torch.randn(y.shape, generator=torch.Generator().manual_seed(1))
    return [y, *torch.autograd.grad((y * direction).sum(), [x, *module.parameters()])]


def assert_near(actual, expected, tolerance=1e-4):
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours - theirs).abs().max() <= tolerance * max(1, theirs.abs().max())


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("length", "segments"), [(1, None), (2, None), (70, None), (141, SEGMENTS)])
def test_outputs_and_gradients_follow_the_equations_within_each_segment(kind, length, segments):
    case = Case(kind, length)
    assert_near(case.results(segments), case.expected(segments))


MAMBA = (
    "in_proj.weight=up.weight+gate.weight conv1d.weight=taps conv1d.bias=taps_bias x_proj.weight=select.weight "
    "dt_proj.weight=step.weight dt_proj.bias=step.bias A_log=decay D=skip out_proj.weight=out.weight "
)
RWKV = "time_mix_key=mix_k time_mix_receptance=mix_r receptance.weight=r.weight "
EXPERTS = "experts.gate_up_proj=gate+up experts.down_proj=down "
# The family, its class, its settings, and which of our weights make each of its own.
THEIRS = {
    "mamba": ("Mamba", "Mixer", {"use_bias": True}, MAMBA + "in_proj.bias=up.bias+gate.bias out_proj.bias=out.bias"),
    "jamba": (
        "Jamba",
        "MambaMixer",
        {"mamba_d_conv": 1, "mamba_d_state": 5, "rms_norm_eps": 1e-5, "use_mamba_kernels": False},
        MAMBA
        + "dt_layernorm.weight=step_norm.weight b_layernorm.weight=b_norm.weight c_layernorm.weight=c_norm.weight",
    ),
    "time": (
        "Rwkv",
        "SelfAttention",
        {"attention_hidden_size": 24},
        RWKV + "time_mix_value=mix_v time_decay=decay time_first=bonus key.weight=k.weight value.weight=v.weight "
        "output.weight=out.weight",
    ),
    "channel": ("Rwkv", "FeedForward", {}, RWKV + "key.weight=up.weight value.weight=down.weight"),
    "experts": ("Mixtral", "SparseMoeBlock", {"intermediate_size": 128}, EXPERTS + "gate.weight=router.weight"),
    "unnormalised": (
        "Jamba",
        "SparseMoeBlock",
        {"intermediate_size": 13, "num_experts": 8},
        EXPERTS + "router.weight=router.weight",
    ),
}


@pytest.mark.parametrize("kind", THEIRS)
def test_outputs_and_gradients_match_transformers(kind):
    case, (family, name, settings, table) = Case(kind, 20), THEIRS[kind]
    code = importlib.import_module(f"transformers.models.{family.lower()}.modeling_{family.lower()}")
    config = getattr(code, f"{family}Config")(hidden_size=32, experts_implementation="eager", **settings)
    theirs, weights = getattr(code, family + name)(config, *[0] * ("Moe" not in name)), {}
    for key, names in (pair.split("=") for pair in table.split()):
        parts = [case.module.get_parameter(each) for each in names.split("+")]
        weights[key] = torch.cat(parts, int(parts[0].ndim == 3)).view_as(theirs.get_parameter(key))

    def call(x, _):
        y = torch.func.functional_call(theirs, weights, (x,))
        return y[0] if isinstance(y, tuple) else y

    assert_near(case.results(), case.results(call=call))


@pytest.mark.parametrize(("kind", "name"), [("mamba", "step.weight"), ("time", "k.weight"), ("time", "decay")])
def test_large_steps_keys_and_decays_do_not_overflow(kind, name):
    case = Case(kind)
    case.module.get_parameter(name).data *= 100
    assert_near(case.results(SEGMENTS), case.expected(SEGMENTS), 1e-3)


@pytest.mark.parametrize("kind", MAIN)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sixteen_bits_stay_close(kind, dtype):
    case = Case(kind)
    case.module.to(dtype)
    case.x = (case.x / 4).to(dtype)
    results = case.results(SEGMENTS)
    for ours, theirs in zip(results, case.expected(SEGMENTS), strict=True):
        assert ours.dtype == dtype
        assert (ours - theirs).norm() < (0.1 if dtype == torch.bfloat16 else 0.03) * theirs.norm()


@pytest.mark.parametrize("kind", KINDS)
def test_generation_continues_from_a_state_of_constant_size(kind):
    case, cache, outputs, shapes = Case(kind), Cache(), [], set()
    for piece in case.x.split([1, 2, 1, 70, 1, 66], 1):
        outputs.append(case.continued(piece, cache))
        shapes.add(tuple(state.shape for state in cache.states.values()))
    assert_near([torch.cat(outputs, 1)], case.expected()[:1])
    assert len(shapes) == 1


@pytest.mark.parametrize("kind", MAIN[:-1])
def test_a_state_has_only_the_last_segment_and_a_row_of_zeros_is_a_fresh_sequence(kind):
    case, cache = Case(kind, 9), Cache()
    segments = torch.tensor([[1, 1, 1, 2, 2, 2, 2, 2, 2], [1, 1, 1, 1, 2, 2, 2, 2, 2]])
    case.continued(case.x[:, :4], cache, segments[:, :4])
    cache.states[case.module][1] = 0
    assert_near([case.continued(case.x[:, 4:], cache)], [case.expected(segments)[0][:, 4:]])


@pytest.mark.parametrize("kind", MAIN)
def test_recomputation_and_tracing_as_one_graph_change_nothing(kind):
    case = Case(kind)

    def recomputed(x, context):
        return checkpoint(case.module, x, context, use_reentrant=False)

    expected = case.results(SEGMENTS)
    for call in recomputed, torch.compile(recomputed, backend="aot_eager", fullgraph=True, dynamic=False):
        assert_near(case.results(SEGMENTS, call), expected)


def test_mamba_keeps_no_state_for_each_token():
    case, sizes = Case("mamba"), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()) or x, lambda x: x):
        case.results()
    assert max(sizes) <= 2 * 2 * 141 * 64


def test_idle_experts_get_a_gradient_of_zero():
    case = Case("experts", 1)
    for gradient in case.results()[2:5]:
        assert (gradient.flatten(1).abs().sum(1) == 0).sum() >= 4


def test_load_and_pressure_concern_only_real_tokens_in_training():
    case = Case("experts")
    module, real = case.module, case.x[SEGMENTS > 0]
    plain = case.results(SEGMENTS)
    load = module.router(real).topk(2).indices.flatten().bincount(minlength=8)
    case.continued(case.x, Cache())
    assert module.load.tolist() == load.tolist()

    module.pressure.normal_(std=100)
    pressed = case.results(SEGMENTS)
    balance = torch.autograd.grad((module.router(real).softmax(-1) * module.pressure).sum(), module.router.weight)
    assert torch.equal(pressed[0], plain[0])
    assert_near([pressed[-1] - plain[-1]], balance)


def test_the_grouped_kernel_of_a_gpu_gets_operands_that_it_takes(monkeypatch):
    monkeypatch.setattr(grouped, "_has_kernel", lambda *_: True)
    case = Case("experts")
    assert_near(case.results(), case.expected())
