"""A network is a flat sequence of layers: an embedding, blocks and a head. It can be cut between any two."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from ..configs import ModelConfig
from .adaptive import tied_weights
from .context import Batch, Context, make_context
from .layers import Block, Embedding, Head, State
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
                    self.layers[index] = self.embedding = Embedding(config)
                elif index <= config.blocks:
                    stack, number = self.layer_name(index).split(".")
                    self.layers[index] = getattr(self, stack)[number] = Block(config, index - 1)
                else:
                    self.layers[index] = self.head = Head(config)
        # A weight that is another weight, by their names. The one on the right, in an earlier layer, owns it.
        self.shared: dict[str, str] = {}
        if config.tie_embeddings:
            self.shared |= tied_weights(config) or {"head.weight": "embedding.tokens.weight"}
        for name in ("content_bias", "position_bias") if config.position == "xl" else ():
            self.shared |= {f"blocks.{i}.mixer.{name}": f"blocks.0.mixer.{name}" for i in range(1, config.layers)}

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
        output = state
        for index in self.layers if layers is None else layers:
            if cache and cache.length and 0 < index <= config.encoder_blocks:
                continue
            if memory and index in memory.inputs:
                assert isinstance(output, State) and batch.rows_B is not None
                x = output.hidden_BTD.detach()
                x_BTD = self.gather(x, context) if self.gather else x
                context = context._replace(memory_BMD=memory.exchange(index, batch.rows_B, x_BTD))
            output = self.layers[index](output, context)
            if index == config.blocks:
                output = State(output.hidden_BTD)
        if cache:
            cache.advance(batch.inputs_BT.shape[1], config.window)
        assert output is not None
        return output

    def _uses_flex(self, batch: Batch) -> bool:
        """FlexAttention is fused only when compiled, has no dropout, nor a backward pass on a CPU, and needs heads
        of 16. A memory's mask is nearly full, and `xl` scores are a dense bias anyway."""
        config = self.config
        suits = config.head_size >= 16 and not (config.attention_dropout or self.memory or config.position == "xl")
        return self.compiled and batch.inputs_BT.is_cuda and suits
