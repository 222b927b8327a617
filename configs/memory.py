"""Memory per rank, and the micro-batch that fits in it."""

from typing import NamedTuple

from .arithmetic import layer_weights
from .layout import Layout, lay_out
from .schema import Config

# Tokens per micro-batch: past these a CPU falls out of its caches, and a GPU gains nothing more.
CPU_TOKENS = 2048
GPU_TOKENS = 65536
# The share of a GPU that is planned for. The rest covers buffers, the loss's chunk and fragmentation.
HEADROOM = 0.75


class Memory(NamedTuple):
    """Bytes on the fullest rank of one pipeline stage. Activations are an estimate."""

    weights: int
    gradients: int
    optimizer: int
    activations: int


def rank_parameters(config: Config, layout: Layout, pipeline_rank: int) -> tuple[int, int, int]:
    """A rank's parameters before ZeRO: those under Muon, under AdamW, and copies of another stage's."""
    model, layers = config.model, layout.layers(pipeline_rank)
    weights = [layer_weights(model, layer, layout.tensor) for layer in layers]
    total = sum(map(sum, weights))
    muon = sum(layer.matrices for layer in weights) if config.optim.name == "muon" else 0
    copies = 0
    if model.tie_embeddings and model.layers + 1 in layers and 0 not in layers:
        untied = model.model_copy(update={"tie_embeddings": False})
        copies = layer_weights(untied, layers[-1], layout.tensor).others - weights[-1].others
    return muon, total - muon, copies


def rank_memory(config: Config, layout: Layout, pipeline_rank: int, bytes_per_weight: int) -> Memory:
    muon, adam, copies = rank_parameters(config, layout, pipeline_rank)
    held, share = muon + adam + copies, -(-(muon + adam) // layout.data)
    # Stages 1 and 2 cut one flat buffer, so AdamW's second moments crowd onto the first ranks.
    second_moments = adam // layout.data if layout.zero == 3 else min(adam, share)
    return Memory(
        weights=bytes_per_weight * (share if layout.zero == 3 else held),
        gradients=4 * (held if layout.zero == 1 else share),
        optimizer=4 * (2 * share + second_moments),
        activations=bytes_per_weight * _activations(config, layout, pipeline_rank),
    )


def device_bytes(config: Config, memory: Memory) -> int:
    return sum(memory) - (memory.optimizer if config.parallel.offload else 0)


def fit_layout(config: Config, ranks: int, bytes_per_weight: int, gpu_bytes: int | None) -> Layout:
    """The layout with the config's micro-batch, or else the best one for a GPU of this size (None: a CPU)."""
    if config.train.micro_batch:
        return lay_out(config, ranks, config.train.micro_batch)
    rows = max(1, (GPU_TOKENS if gpu_bytes else CPU_TOKENS) // config.data.seq_len)
    if config.parallel.pipeline > 1:
        # Four micro-batches a stage keep the pipeline's bubble under a fifth.
        rows = max(1, min(rows, config.train.batch * config.parallel.tensor // (4 * ranks)))
    while True:
        layout = lay_out(config, ranks, rows)
        stages = (rank_memory(config, layout, rank, bytes_per_weight) for rank in range(layout.pipeline))
        peak = max(device_bytes(config, memory) for memory in stages)
        if gpu_bytes is None or layout.micro_batch == 1 or peak <= HEADROOM * gpu_bytes:
            return layout
        rows = layout.micro_batch - 1


def _activations(config: Config, layout: Layout, pipeline_rank: int) -> int:
    """Values that the blocks keep for the backward pass, over all micro-batches in flight."""
    model = config.model
    queries, keys = model.heads * model.head_size, model.kv_heads * model.head_size
    ups = 2 if model.ffn == "swiglu" else 1
    products = (2 * model.width + 2 * queries + 2 * keys + ups * model.ffn_width) / layout.tensor
    # Each branch also keeps its normed input, which under tensor parallelism is the gathered sequence.
    block = products + 2 * model.width + (queries + keys + model.ffn_width) / layout.tensor
    kept = {"none": block, "selective": products, "full": model.width / layout.tensor}[config.train.recompute]
    blocks = sum(1 <= layer <= model.layers for layer in layout.layers(pipeline_rank))
    in_flight = {
        None: 1,
        "1f1b": layout.pipeline - pipeline_rank,
        "interleaved": layout.pipeline * (1 + layout.pipeline / len(layout.stages)),
        "gpipe": layout.micro_batches,
    }[layout.schedule]
    tokens = layout.micro_batch * config.data.seq_len
    return int(tokens * (kept * blocks * min(in_flight, layout.micro_batches) + block))
