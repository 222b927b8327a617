"""A block: a mixer and a feed-forward, each with its norm and residual connection."""

from torch import Tensor, nn

from ..configs import ModelConfig
from ..configs.fields import is_plugin
from .attention import Attention
from .context import Context
from .dropout import Dropout
from .experts import Experts
from .feed_forward import FeedForward
from .linear import LinearAttention
from .mamba import Mamba
from .parts import State, final_norm, norm
from .plugins import build_plugin
from .rwkv import ChannelMix, TimeMix
from .windows import Merge, WindowAttention

_MIXERS = {"attention": Attention, "mamba": Mamba, "rwkv": TimeMix, "linear": LinearAttention}


class Block(nn.Module):
    def __init__(self, model: ModelConfig, layer: int) -> None:
        super().__init__()
        config = model.at(layer)
        self.norm_place, self.parallel = config.norm_place, config.parallel_branches
        self.encodes = layer < config.encoder_blocks
        self.mixer_norm, self.mixer = norm(config), build_branch(config, "mixer", layer)
        self.cross = self.cross_norm = self.ffn = self.ffn_norm = None
        if config.translates and not self.encodes:
            self.cross_norm, self.cross = norm(config), Attention(config, layer, crosses=True)
        if config.ffn != "none":
            self.ffn_norm, self.ffn = norm(config), build_branch(config, "ffn", layer)
        self.final_norm = final_norm(config) if layer == config.encoder_blocks - 1 else nn.Identity()
        self.merge = Merge(config) if layer + 1 in config.merges else None
        self.dropout = Dropout(config.dropout)

    def forward(self, state: State, context: Context) -> State:
        if self.encodes:
            assert state.source_BSD is not None and context.encoder
            return State(state.hidden_BTD, self.final_norm(self._branches(state.source_BSD, context.encoder, None)))
        x_BTD = self._branches(state.hidden_BTD, context, state.source_BSD)
        return State(self.merge(x_BTD, context) if self.merge else x_BTD, state.source_BSD)

    def _branches(self, first_BTD: Tensor, context: Context, source_BSD: Tensor | None) -> Tensor:
        if context.memory_BMD is not None and self.norm_place == "pre":
            context = context._replace(memory_BMD=self.mixer_norm(context.memory_BMD))
        x_BTD = first_BTD
        for normalise, branch, arguments in (
            (self.mixer_norm, self.mixer, (context,)),
            (self.cross_norm, self.cross, (context.cross, source_BSD)),
            (self.ffn_norm, self.ffn, (context,)),
        ):
            if normalise is None or branch is None:
                continue
            if self.norm_place == "pre":
                x_BTD = x_BTD + self.dropout(branch(normalise(first_BTD if self.parallel else x_BTD), *arguments))
            elif self.norm_place == "post":
                x_BTD = normalise(x_BTD + self.dropout(branch(x_BTD, *arguments)))
            else:
                x_BTD = x_BTD + self.dropout(normalise(branch(x_BTD, *arguments)))
        return x_BTD

    def branches(self) -> dict[str, nn.Module]:
        names = "mixer", "cross", "ffn", "merge"
        return {name: branch for name in names if (branch := getattr(self, name)) is not None}


def build_branch(config: ModelConfig, part: str, layer: int) -> nn.Module:
    """A block's "mixer" or "ffn", from the config `at` that block."""
    name = getattr(config, part)
    if is_plugin(name):
        return build_plugin(f"model.{part}", name, getattr(config, f"{part}_options"), config, layer)
    if part == "mixer":
        return (WindowAttention if config.patch_window else _MIXERS[name])(config, layer)
    return (Experts if config.experts else ChannelMix if name == "rwkv" else FeedForward)(config, layer)
