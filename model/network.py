"""A network is a flat sequence of layers: an embedding, blocks and a head. It can be cut between any two."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from ..configs import ModelConfig
from .adaptive import tied_weights
from .block import Block
from .context import Batch, Context, make_context
from .embedding import Embedding, ImageEmbedding
from .heads import build_head
from .parts import State
from .recall import Cache, Memory


class Network(nn.Module):
    """Some or all of a model's layers, on the meta device: 0 is the embedding, and the head is last."""

    def __init__(self, config: ModelConfig, layers: Iterable[int] | None = None) -> None:
        super().__init__()
        self.config = config
        self.compiled = False
        self.memory: Memory | None = None
        # If a rank holds only some tokens between layers, this gets them all.
        self.gather: Callable[[Tensor, Context], Tensor] | None = None
        self.layers: dict[int, nn.Module] = {}
        self.encoder, self.blocks = nn.ModuleDict(), nn.ModuleDict()
        with torch.device("meta"):
            for index in range(config.blocks + 2) if layers is None else layers:
                if index == 0:
                    self.layers[index] = self.embedding = (Embedding if config.reads_text else ImageEmbedding)(config)
                elif index <= config.blocks:
                    stack, number = self.layer_name(index).split(".")
                    self.layers[index] = getattr(self, stack)[number] = Block(config, index - 1)
                else:
                    self.layers[index] = self.head = build_head(config)
        # A weight that is another weight, by their names. The one on the right, in an earlier layer, owns it.
        self.shared = _shared_weights(config)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def layer_name(self, index: int) -> str:
        if not 0 < index <= self.config.blocks:
            return "head" if index else "embedding"
        encoders = self.config.encoder_blocks
        return f"encoder.{index - 1}" if index <= encoders else f"blocks.{index - 1 - encoders}"

    def layer_of(self, weight: str) -> int:
        """The layer that a weight's name belongs to."""
        stack, number = weight.split(".")[:2]
        if stack in ("embedding", "head"):
            return 0 if stack == "embedding" else self.config.blocks + 1
        return 1 + int(number) + self.config.encoder_blocks * (stack == "blocks")

    def all_blocks(self) -> list[Block]:
        return [layer for layer in self.layers.values() if isinstance(layer, Block)]

    def parameter_count(self) -> int:
        """A shared weight counts once. Call this before the weights are sliced or padded."""
        return sum(weight.numel() for name, weight in self.named_parameters() if name not in self.shared)

    def forward(
        self,
        batch: Batch,
        layers: Iterable[int] | None = None,
        state: State | None = None,
        cache: Cache | None = None,
        maps: dict[nn.Module, Tensor] | None = None,
    ) -> State | Tensor:
        """Run these layers, by default all, on the `state` that the layer before them gave."""
        config, memory = self.config, self.memory
        context = make_context(config, batch, cache, memory, maps, self._uses_flex(batch))
        # A source may be in the cache, and ELECTRA's discriminator waits for what the generator will write.
        idle = range(1, 1 + config.encoder_blocks * (not context.encoder))
        if config.head == "replaced" and context.encoder and batch.notes_BTK is None:
            idle = range(1 + config.encoder_blocks, 1 + config.blocks)
        output = state
        for index in self.layers if layers is None else layers:
            if index in idle:
                continue
            if config.merge_after and index:
                context = context.shortened(config.image_tokens(index - 1))
            if memory and index in memory.inputs:
                assert isinstance(output, State) and batch.rows_B is not None
                x = output.hidden_BTD.detach()
                x_BTD = self.gather(x, context) if self.gather else x
                context = context._replace(memory_BMD=memory.exchange(index, batch.rows_B, x_BTD))
            output = self.layers[index](output, context)
            if index == config.blocks and config.translates:
                output = State(output.hidden_BTD)
        if cache:
            cache.advance(batch.inputs_BT.shape[1], config.window)
        assert output is not None
        return output

    def _uses_flex(self, batch: Batch) -> bool:
        """FlexAttention is fused only when compiled, has no dropout, nor a backward pass on a CPU, and needs heads
        of 16. A memory's mask is nearly full, and `xl` and `t5` scores are a dense bias anyway."""
        config = self.config
        suits = config.head_size >= 16 and not (
            config.attention_dropout or self.memory or config.position in ("xl", "t5")
        )
        return self.compiled and batch.inputs_BT.is_cuda and suits


def _shared_weights(config: ModelConfig) -> dict[str, str]:
    shared = {}
    if config.tie_embeddings and config.predicts_tokens:
        shared |= tied_weights(config) or {"head.weight": "embedding.tokens.weight"}
    if config.head == "replaced" and config.encoder_blocks:
        tables = ["positions"] * (config.position == "learned") + ["types"] * (config.token_types > 0)
        shared |= {f"embedding.source.{table}.weight": f"embedding.{table}.weight" for table in tables}
    for stack, first, count in ("encoder", 0, config.encoder_blocks), ("blocks", config.encoder_blocks, config.layers):
        names = {"xl": ["mixer.content_bias", "mixer.position_bias"], "t5": ["mixer.distance_bias"]}.get(
            config.position, []
        )
        if config.share_layers and count:
            with torch.device("meta"):
                names = [name for name, _ in Block(config, first).named_parameters() if "final_norm" not in name]
        shared |= {f"{stack}.{i}.{name}": f"{stack}.0.{name}" for name in names for i in range(1, count)}
    return shared
