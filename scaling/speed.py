"""The seconds that a training step takes on GPUs, by what they are spent on."""

from typing import NamedTuple

from ..configs import Config
from ..configs.arithmetic import layer_flops, layer_weights
from ..configs.gpus import Gpu
from ..configs.layout import Layout
from ..configs.memory import is_compiled, kinds, rank_parameters, unlike_ranks, weight_bytes

# The share of the peak that the blocks reach, everything between their matrix products included. It is the one
# calibrated figure: see docs/scaling.md.
EFFICIENCY = 0.44

# The rest is reasoned, not measured.
_LINK_EFFICIENCY = 0.8
_LATENCY = 1e-5
_UNCOMPILED = 0.75
_FP32 = 1 / 15
# A product whose narrowest side is this long runs at half speed.
_HALF_SPEED = 96
# The time in which Python starts the kernels of one layer's two passes.
_LAUNCH = 5e-4
# A host's link to a GPU, and the parameters a second that its cores update for one rank.
_HOST_BYTES, _HOST_UPDATES = 25e9, 5e8


class Cluster(NamedTuple):
    gpu: Gpu
    gpus_per_node: int
    efficiency: float = EFFICIENCY


class Step(NamedTuple):
    """Seconds. Traffic counts only as far as computing does not hide it."""

    compute: float
    recompute: float
    bubble: float
    tensor_traffic: float
    pipeline_traffic: float
    data_traffic: float
    optimizer: float


def step_seconds(config: Config, layout: Layout, cluster: Cluster) -> Step:
    """Every pipeline rank waits for the slowest."""
    ranks = unlike_ranks(config, layout)
    compute, recompute, tensor = max((_micro_batch(config, layout, cluster, rank) for rank in ranks), key=sum)
    chunks, count = len(layout.stages) // layout.pipeline, layout.micro_batches
    state = _state_bytes(config, layout) / layout.tensor
    apart = layout.ranks > cluster.gpus_per_node
    sent = 2 * chunks * (_LATENCY + state / _bandwidth(cluster, apart)) * (layout.pipeline > 1)
    bubble = (layout.pipeline - 1) / chunks * (compute + recompute + tensor + sent)

    muon, adam, _ = max((rank_parameters(config, layout, rank) for rank in ranks), key=sum)
    data = _data_traffic(config, layout, cluster, muon + adam, compute + recompute)
    optimizer = _optimizer(config, layout, cluster, muon, adam)
    return Step(count * compute, count * recompute, bubble, count * tensor, count * sent, data, optimizer)


def _micro_batch(config: Config, layout: Layout, cluster: Cluster, rank: int) -> tuple[float, float, float]:
    """Computing, recomputing and tensor parallelism's traffic, on one pipeline rank."""
    model, length, mode = config.model, config.data.seq_len, config.train.recompute
    tokens, layers = layout.micro_batch * length, kinds(config, layout.layers(rank))
    rate = 1e12 * cluster.gpu.tflops * cluster.efficiency * (_FP32 if weight_bytes(config) == 4 else 1)
    rate *= 1 if is_compiled(config, layout.ranks) else _UNCOMPILED
    rate /= 1 + _HALF_SPEED / min(tokens, model.width / layout.tensor)
    seconds = {
        layer: count * max(_LAUNCH, tokens * layer_flops(model, layer, length) / layout.tensor / rate)
        for layer, count in layers.items()
    }
    blocks = [layer for layer in layers if 0 < layer <= model.blocks]
    # The forward pass is a third of the work, and what lies between its products about a sixth of that.
    redone = {"none": 0, "selective": 1 / 18, "full": 1 / 3}[mode] * sum(seconds[layer] for layer in blocks)
    # A branch gathers and scatters in each pass. Recomputing does both again, or if selective only gathers.
    collectives = {"none": 8, "selective": 10, "full": 12}[mode] * sum(layers[layer] for layer in blocks)
    collectives += 2 * (sum(layers.values()) - sum(layers[layer] for layer in blocks))
    traffic = collectives * _ring(_state_bytes(config, layout), layout.tensor, 1, cluster)
    return sum(seconds.values()), redone, traffic


def _data_traffic(config: Config, layout: Layout, cluster: Cluster, parameters: int, micro_batch: float) -> float:
    """Gradients travel in fp32: by all-reduce in stages 1 and 2, and in stages 2 and 3 for every micro-batch."""
    gradients = _ring(4 * parameters, layout.data, layout.tensor, cluster)
    weights = _ring(weight_bytes(config) * parameters, layout.data, layout.tensor, cluster)
    if layout.zero == 3:
        return layout.micro_batches * _exposed(2 * weights + gradients, micro_batch)
    backward = 2 / 3 * micro_batch * (layout.pipeline == 1)
    return (layout.micro_batches if layout.zero == 2 else 1) * _exposed(2 * gradients, backward) + weights


def _exposed(traffic: float, computing: float) -> float:
    """Overlap is never whole: the first layer has nothing to hide behind, and messages take processors."""
    return max(traffic - computing, traffic / 4)


def _optimizer(config: Config, layout: Layout, cluster: Cluster, muon: int, adam: int) -> float:
    share, gpu, model = (muon + adam) / layout.data, cluster.gpu, config.model
    if config.parallel.offload:
        seconds = share * (6 / _HOST_BYTES + 1 / _HOST_UPDATES)
    else:
        # The gradient, the moments and the weights are each read and written a few times.
        seconds = 50 * share / (1e9 * gpu.memory_gbps)
    if not muon:
        return seconds
    # Five Newton-Schulz iterations, on whole matrices that are sent to one rank and back.
    whole = layer_weights(model, 1).matrices / 7
    flops = 25 * model.width * max(muon / layout.data, whole)
    sent = 4 * max(muon / layout.data, whole) * (layout.data * layout.tensor > 1)
    apart = layout.data * layout.tensor > cluster.gpus_per_node
    return seconds + flops / (1e12 * gpu.tflops * cluster.efficiency) + sent / _bandwidth(cluster, apart)


def _state_bytes(config: Config, layout: Layout) -> float:
    return layout.micro_batch * config.data.seq_len * config.model.width * weight_bytes(config)


def _ring(size: float, ranks: int, stride: int, cluster: Cluster) -> float:
    """An all-gather or reduce-scatter of `size` bytes in all, over ranks that lie `stride` apart."""
    if ranks == 1:
        return 0
    speed, together = _bandwidth(cluster, apart=False), max(1, cluster.gpus_per_node // stride)
    if ranks > together:
        # The ranks that share a node share out what leaves it, each over its own network link.
        speed = min(speed, together * _bandwidth(cluster, apart=True))
    return _LATENCY * ranks.bit_length() + size * (ranks - 1) / ranks / speed


def _bandwidth(cluster: Cluster, apart: bool) -> float:
    return 1e9 * _LINK_EFFICIENCY * (cluster.gpu.network_gbps if apart else cluster.gpu.link_gbps)
