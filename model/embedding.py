"""The first layer: tokens, or an image's patches, to vectors."""

import torch
from torch import Tensor, nn

from ..configs import ModelConfig
from ..configs.derive import has_scaled_embeddings
from .adaptive import AdaptiveEmbedding
from .context import Context
from .dropout import Dropout
from .parts import State, norm
from .positions import restarting_positions, sinusoids


def _table(rows: int, width: int) -> nn.Module:
    # Given a weight, nn.Embedding skips its own initialisation, which is slow on the meta device.
    return nn.Embedding(rows, width, _weight=torch.empty(rows, width))


class _Side(nn.Module):
    """What follows the look-up of a stack's tokens."""

    def __init__(self, config: ModelConfig, projected_to: int | None) -> None:
        super().__init__()
        size, self.offset = config.embedding_width or config.width, config.position_offset
        self.positions = _table(config.max_positions + self.offset, size) if config.position == "learned" else None
        self.types = _table(config.token_types, size) if config.token_types else None
        self.sinusoidal, self.scaled = config.position == "sinusoidal", has_scaled_embeddings(config)
        self.norm = norm(config, size) if config.embedding_norm else nn.Identity()
        self.dropout = Dropout(config.dropout)
        self.projection = nn.Linear(size, projected_to) if projected_to else nn.Identity()

    def finish(self, x_BTD: Tensor, context: Context) -> Tensor:
        dtype, width, segments_BT = x_BTD.dtype, x_BTD.shape[-1], context.batch.segments_BT
        if self.scaled:
            x_BTD = x_BTD * width**0.5
        if self.sinusoidal or self.positions is not None:
            positions_T = context.positions_T
            table_TD = self.positions(positions_T + self.offset) if self.positions else sinusoids(positions_T, width)
            x_BTD = x_BTD + (table_TD if segments_BT is None else table_TD[restarting_positions(segments_BT)])
        if self.types is not None:
            x_BTD = x_BTD + self.types.get_parameter("weight")[0]
        return self.projection(self.dropout(self.norm(x_BTD.to(dtype))))


class Patches(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        dual, self.size = config.architecture == "dual", config.patch_size
        self.mean, self.std = config.image_mean, config.image_std
        self.projection = nn.Linear(config.channels * self.size**2, config.width, bias=not dual)
        self.class_token = None if config.patch_window else _table(1, config.width)
        self.positions = _table(config.image_tokens(), config.width) if config.position == "learned" else None
        self.norm = norm(config) if dual or config.embedding_norm else nn.Identity()
        self.dropout = Dropout(config.dropout)

    def forward(self, images_BCHW: Tensor) -> Tensor:
        """Bytes are normalised here. Floating-point pixels already are."""
        if not images_BCHW.is_floating_point():
            mean, std = (torch.tensor(x, device=images_BCHW.device).view(-1, 1, 1) for x in (self.mean, self.std))
            images_BCHW = (images_BCHW / 255).sub_(mean).div_(std)
        patches = (
            images_BCHW.to(self.projection.weight.dtype).unflatten(3, (-1, self.size)).unflatten(2, (-1, self.size))
        )
        x_BTD = self.projection(patches.permute(0, 2, 4, 1, 3, 5).flatten(3).flatten(1, 2))
        positions_TD = 0 if self.positions is None else self.positions.get_parameter("weight")
        if self.class_token is None:
            # Swin normalises the patches alone.
            return self.dropout(self.norm(x_BTD) + positions_TD)
        x_BTD = torch.cat([self.class_token.get_parameter("weight").expand(len(x_BTD), 1, -1), x_BTD], 1)
        return self.dropout(self.norm(x_BTD + positions_TD))


class Embedding(_Side):
    """For a model that reads text, and perhaps images in its first stack."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config, config.embedding_width and config.width)
        size, generator = config.embedding_width or config.width, config.encoder_blocks and config.head == "replaced"
        self.tokens = AdaptiveEmbedding(config) if config.clusters else _table(config.vocab_size, size)
        self.images = Patches(config.at(0)) if config.image_size else None
        self.source = None
        if generator or (config.translates and config.embedding_norm):
            self.source = _Side(config, config.at(0).width if generator else None)

    def forward(self, _: None, context: Context) -> State:
        hidden_BTD = self.finish(self.tokens(context.batch.inputs_BT), context)
        if not (encoder := context.encoder):
            return State(hidden_BTD)
        if self.images:
            return State(hidden_BTD, self.images(context.batch.images_BCHW))
        return State(hidden_BTD, (self.source or self).finish(self.tokens(encoder.batch.inputs_BT), encoder))


class ImageEmbedding(nn.Module):
    """For a model that reads only images."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.images = Patches(config)

    def forward(self, _: None, context: Context) -> State:
        return State(self.images(context.batch.images_BCHW))
