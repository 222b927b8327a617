"""Memory per rank at the peak of a step, and the micro-batch that fits in it."""

from bisect import bisect_left
from collections import Counter
from typing import NamedTuple

from .arithmetic import CPU_CHUNK, GPU_CHUNK, MUON_BATCH, ZERO_BUCKET, layer_weights, slice_size, worth_compiling
from .layout import Layout, lay_out, layer_kinds
from .model import GATED, SCANS, ModelConfig
from .schema import Config

# Tokens per micro-batch: past these a CPU falls out of its caches, and a GPU gains nothing more.
CPU_TOKENS = 2048
GPU_TOKENS = 65536
# The share of a GPU that is planned for. The rest covers CUDA's and NCCL's own memory, and fragmentation.
HEADROOM = 0.85

# The weights that ZeRO 3 gathers ahead, by DeepSpeed's default.
_PREFETCH = 5 * 10**7


class Memory(NamedTuple):
    """Bytes on the fullest rank of one pipeline stage, which add up to its peak."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    """If all forward passes come first, only what exceeds the gradients, whose room is still free then."""
    buffers: int
    """What lives only briefly: logits, gathered weights, messages, and the optimizer's work."""


def rank_parameters(config: Config, layout: Layout, pipeline_rank: int) -> tuple[int, int, int]:
    """A rank's parameters before ZeRO: those under Muon, under AdamW, and copies of another stage's."""
    model, layers = config.model, layout.layers(pipeline_rank)
    weights = [(count, layer_weights(model, layer, layout.tensor)) for layer, count in kinds(config, layers).items()]
    total = sum(count * sum(layer) for count, layer in weights)
    muon = sum(count * layer.matrices for count, layer in weights) if config.optim.name == "muon" else 0
    copies = 0
    if model.tie_embeddings and model.predicts_tokens and model.blocks + 1 in layers and 0 not in layers:
        copies = _head_weights(config, layout) - layer_weights(model, layers[-1], layout.tensor).others
    return muon, total - muon, copies


def kinds(config: Config, layers: list[int]) -> Counter[int]:
    """How many of these layers there are of each kind."""
    return Counter(map(layer_kinds(config.model).__getitem__, layers))


def unlike_ranks(config: Config, layout: Layout) -> list[int]:
    """Of the pipeline ranks that hold the same kinds of layer, the first: it has the most micro-batches in flight."""
    ranks = reversed(range(layout.pipeline))
    return list({tuple(kinds(config, layout.layers(rank)).items()): rank for rank in ranks}.values())


def is_compiled(config: Config, ranks: int) -> bool:
    """On GPUs."""
    return worth_compiling(config, ranks, True) if config.train.compile == "auto" else config.train.compile


def rank_memory(config: Config, layout: Layout, pipeline_rank: int, bytes_per_weight: int, gpu: bool = True) -> Memory:
    muon, adam, copies = rank_parameters(config, layout, pipeline_rank)
    whole = muon + adam + copies
    if config.lora.rank:
        # As if every matrix were square, and had an adapter.
        layers = kinds(config, layout.layers(pipeline_rank)).items()
        matrices = sum(count * layer_weights(config.model, layer).matrices for layer, count in layers)
        adapters = 2 * config.lora.rank * matrices // config.model.width
        muon, adam, copies = adapters * (muon > 0), adapters * (muon == 0), 0
    held, share = muon + adam + copies, -(-(muon + adam) // layout.data)
    weights = share if layout.zero == 3 else held
    if config.keeps_pretrained:
        # ZeRO 3 shares out frozen weights, but not a reference model.
        weights += whole // (layout.data if layout.zero == 3 and config.lora.rank else 1)
    # Stages 1 and 2 cut one flat buffer, so AdamW's second moments crowd onto the first ranks.
    second_moments = adam // layout.data if layout.zero == 3 else min(adam, share)
    gradients = 4 * (held if layout.zero == 1 else share)
    sizes = _Sizes(config, layout, layout.layers(pipeline_rank), bytes_per_weight, gpu)

    in_flight = _in_flight(layout, pipeline_rank)
    kept = in_flight * sizes.kept()
    # Stage 3 sets its gradients' room aside for good. The others make them in the first backward pass.
    unborn = gradients if in_flight == layout.micro_batches and layout.zero < 3 else 0
    in_passes = max(kept - unborn + sizes.at_the_turn(held), sizes.at_the_end(held))
    in_step = 0 if gpu and config.parallel.offload else sizes.in_step(held, share, muon)
    peak = max(in_passes, in_step) + sizes.lasting()
    activations = min(peak, max(0, kept - unborn))
    return Memory(
        weights=bytes_per_weight * weights,
        gradients=gradients,
        optimizer=4 * (2 * share + second_moments),
        activations=int(activations),
        buffers=int(peak - activations),
    )


def device_bytes(config: Config, memory: Memory) -> int:
    return sum(memory) - (memory.optimizer if config.parallel.offload else 0)


def fullest(config: Config, layout: Layout, bytes_per_weight: int) -> Memory:
    stages = (rank_memory(config, layout, rank, bytes_per_weight) for rank in unlike_ranks(config, layout))
    return max(stages, key=lambda memory: device_bytes(config, memory))


def weight_bytes(config: Config) -> int:
    """On a GPU."""
    return 4 if config.train.precision == "fp32" else 2


def fit_layout(config: Config, ranks: int, bytes_per_weight: int, gpu_bytes: int | None) -> Layout:
    """The layout with the config's micro-batch, or else the best one for a GPU of this size (None: a CPU)."""
    if config.train.micro_batch:
        return lay_out(config, ranks, config.train.micro_batch)
    # Swin's many first tokens are narrow, and soon merged.
    rows = max(1, (GPU_TOKENS if gpu_bytes else CPU_TOKENS) * (8 if config.model.merges else 1) // config.data.seq_len)
    if config.parallel.pipeline > 1:
        # Four micro-batches a stage keep the pipeline's bubble under a fifth.
        rows = max(1, min(rows, config.train.batch * config.parallel.tensor // (4 * ranks)))

    def fits(layout: Layout) -> bool:
        return not gpu_bytes or device_bytes(config, fullest(config, layout, bytes_per_weight)) <= HEADROOM * gpu_bytes

    if fits(layout := lay_out(config, ranks, rows)):
        return layout
    too_many = bisect_left(range(1, layout.micro_batch), True, key=lambda rows: not fits(lay_out(config, ranks, rows)))
    return lay_out(config, ranks, max(1, too_many))


def _in_flight(layout: Layout, pipeline_rank: int) -> float:
    """Micro-batches whose forward pass through all of a rank's layers has run, and whose backward pass has not."""
    ranks, chunks = layout.pipeline, len(layout.stages) // layout.pipeline
    most = {
        None: 1,
        "1f1b": ranks - pipeline_rank,
        "interleaved": ranks + (ranks - 1 - 2 * pipeline_rank) / chunks,
        "gpipe": layout.micro_batches,
    }[layout.schedule]
    return max(1, min(most, layout.micro_batches))


def _head_weights(config: Config, layout: Layout) -> int:
    untied = config.model.model_copy(update={"tie_embeddings": False})
    return layer_weights(untied, untied.blocks + 1, layout.tensor).others


class _Sizes:
    """The bytes that come and go on one rank, counted from what the layers save for their backward pass."""

    def __init__(self, config: Config, layout: Layout, layers: list[int], value: int, gpu: bool) -> None:
        self.config, self.model, self.layout, self.value, self.gpu = config, config.model, layout, value, gpu
        self.compiled = is_compiled(config, layout.ranks)
        self.first, self.last = 0 in layers, self.model.blocks + 1 in layers
        every = kinds(config, layers)
        self.blocks = {layer: count for layer, count in every.items() if 0 < layer <= self.model.blocks}
        self.tokens = layout.micro_batch * config.target_len
        self.sources = layout.micro_batch * (
            config.data.source_len if config.data.source_len > 0 else config.data.seq_len
        )
        self.sources *= self.model.encoder_blocks > 0
        self.table = _head_weights(config, layout)
        blocks = [sum(layer_weights(self.model, layer, layout.tensor)) for layer in self.blocks]
        self.largest = max([*blocks, self.table * (self.first or self.last)])
        self.stream = value * self.model.width / layout.tensor
        """One token of the residual stream, of which a tensor rank holds its share."""

    def kept(self) -> float:
        """By one micro-batch."""
        layout, recompute = self.layout, self.config.train.recompute
        each = sum(count * self._block(layer, recompute) for layer, count in self.blocks.items())
        if self.last:
            # The loss keeps its finished gradients: those of its input and, in fp32, of its matrix.
            each += self.tokens * (self._norm(self.model.width) / layout.tensor + self.value * self.model.width)
            each += 4 * self.table
        return each

    def lasting(self) -> float:
        """A pipeline's buffers for each micro-batch that it receives, and Transformer-XL's memory."""
        layout = self.layout
        ends = 2 * len(layout.stages) // layout.pipeline - self.first - self.last
        # The interleaved schedule also holds on to what it has sent.
        ends *= 1 + (layout.schedule == "interleaved")
        received = ends * layout.micro_batches * (self.tokens + self.sources) * self.stream
        remembered = sum(self.blocks.values()) * layout.micro_batches * layout.micro_batch * self.model.memory
        return received + remembered * self.value * self.model.width

    def at_the_turn(self, held: int) -> float:
        """Where the forward pass turns into the backward: in the loss, or in the last block."""
        layout, model = self.layout, self.model
        gathered = self.value * min(held, _PREFETCH + 2 * self.largest) * (layout.zero == 3 and layout.data > 1)
        redone = max((self._block(layer, "none") for layer in self.blocks), default=0)
        in_block = redone * (self.config.train.recompute != "none")
        in_block += 2 * self.tokens * self.value * model.ffn_width / layout.tensor
        if not self.last:
            return in_block
        columns = model.clusters[0][0].stop if model.clusters else slice_size(model.vocab_size, layout.tensor)
        columns = columns if model.predicts_tokens else 1
        chunks = -(-self.tokens * columns // (GPU_CHUNK if self.gpu else CPU_CHUNK))
        copies = 2 * self.value if self.compiled else 4 + self.value * (1 + (self.value < 4) + (chunks > 1))
        in_loss = copies * self.tokens * columns / chunks + self.tokens * self.value * model.width
        in_loss += self.value * self.table * (chunks > 1 or self.value < 4)
        return gathered + max(in_loss, in_block)

    def at_the_end(self, held: int) -> float:
        """The embedding's gradient arrives whole and is cast, and a bucket of gradients is packed to be sent."""
        arriving = (self.value + 4 * (self.value < 4)) * self.table * self.first
        # Stages 2 and 3 hold the bucket's whole gradients until then, and stage 3 divides them in a copy.
        copies = self.layout.zero - (self.layout.data == 1)
        return max(arriving, 4 * copies * min(held, max(ZERO_BUCKET, self.largest)))

    def in_step(self, held: int, share: int, muon: int) -> float:
        """The gradient's share is flattened into a copy, which then makes room for Muon's work."""
        model, layout = self.model, self.layout
        flattening = 4 * share * (layout.zero < 3)
        freed = 4 * (held - share) * (layout.zero == 1)
        ups = (1 + (model.ffn in GATED)) * max(1, model.experts)
        matrix, count = model.width * model.ffn_width, ups * sum(self.blocks.values()) * (muon > 0)
        mine = matrix * -(-count // (layout.data * layout.tensor))
        exchanged = 4 * mine if layout.data * layout.tensor > 1 else mine * (self.value < 4)
        return max(flattening, self.value * (exchanged + 3 * min(mine, max(matrix, MUON_BATCH))) - freed)

    def _block(self, layer: int, recompute: str) -> float:
        model, tensor, value = self.model.at(layer - 1), self.layout.tensor, self.value
        encodes, stream = layer <= model.encoder_blocks, value * model.width / tensor
        tokens = self.layout.micro_batch * model.image_tokens(layer - 1) or (self.sources if encodes else self.tokens)
        if recompute == "full":
            return tokens * stream
        queries = model.heads * model.head_size / tensor
        keys = model.kv_heads * model.head_size / (1 if model.kv_heads % tensor else tensor)
        if model.mixer in ("mamba", "rwkv"):
            # A scan keeps about a dozen 16-bit values for each channel.
            queries = keys = 3 * model.mixer_channels / tensor
        hidden, whole = model.ffn_width / tensor * (model.ffn != "none"), value * model.width
        if model.experts:
            # Each token is copied for each of its experts, going in and coming out.
            hidden = model.active_experts * (hidden + model.width / 2)
        remembered = self.layout.micro_batch * model.memory
        attended = [tokens + remembered] + [self.sources] * (model.translates and not encodes)
        branches = len(attended) + 1
        products = value * (tokens * 2 * queries * len(attended) + 2 * keys * sum(attended))
        if recompute == "selective":
            outputs = branches * (whole + stream * (tensor > 1))
            return products + tokens * (stream + outputs + value * hidden * (1 + (model.ffn in GATED)))

        # A branch keeps its input, which under tensor parallelism is the gathered sequence.
        each = branches * (self._norm(model.width) / tensor + whole + self._mask(model.dropout) * model.width / tensor)
        copies = (3 if self.compiled else 4) if model.ffn in GATED else 1 if model.ffn == "relu" else 2
        each += hidden * (
            value * (copies + (model.ffn == "relu" and model.ffn_dropout > 0)) + self._mask(model.ffn_dropout)
        )
        normed = self._norm(tokens * queries * len(attended) + keys * sum(attended), rms=True) if model.qk_norm else 0
        # Keys and values are computed from the memory and the sequence, joined in a copy.
        joined = (tokens + remembered) * whole * (remembered > 0)
        if model.position == "xl":
            each += value * queries
        if model.patch_window:
            attended = [self.layout.micro_batch * model.patch_window**2]
        scores = sum(self._scores(model, keys) for keys in attended) * (model.mixer not in SCANS)
        return products + tokens * (each + scores) + normed + joined

    def _norm(self, values: float, rms: bool = False) -> float:
        """Unfused, RMSNorm keeps its input and its normalised output in fp32."""
        return values * (8 if (rms or self.model.norm == "rms") and not self.compiled else self.value)

    def _mask(self, dropout: float) -> int:
        return 0 if not dropout else 1 if self.gpu or self.compiled else self.value

    def _scores(self, model: ModelConfig, attended: float) -> float:
        """For each query, where no fused kernel serves: under a learned bias, and on a CPU in bf16."""
        length, biased = self.config.data.seq_len, model.position in ("xl", "t5") or model.patch_window
        if not biased and (self.gpu or self.value == 4 or length > 1024):
            return 0
        # On a CPU, runs of queries leave out the keys after them.
        unseen = (
            0 if self.gpu or model.architecture != "decoder" else (length - min(length, 256, max(128, length / 4))) / 2
        )
        return self.value * model.heads / self.layout.tensor * (attended / self.layout.micro_batch - unseen)
