"""LoRA (Hu et al., 2021): a linear layer's output gains alpha / rank x B A x."""

from fnmatch import fnmatchcase
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..configs import UserError
from ..configs.fields import expanded
from ..configs.schema import LoraConfig
from .dropout import dropout
from .heads import Head
from .network import Network

FACTORS = "lora_a", "lora_b"


def adapted_names(network: Network, lora: LoraConfig) -> list[str]:
    """The modules of a whole network that get adapters."""
    config = network.config
    linears = [name for name, module in network.named_modules() if isinstance(module, nn.Linear)]
    linears = [name for name in linears if not name.startswith("head.classes")]
    linears += ["head"] * (isinstance(network.head, Head) and not (config.tie_embeddings or config.clusters))
    if not lora.targets:
        return [name for name in linears if not name.startswith(("embedding", "head"))]
    chosen = set()
    for pattern in expanded("lora.targets", lora.targets):
        patterns = pattern, f"*.{pattern}", *([f"{pattern}.*", f"*.{pattern}.*"] if pattern != "head" else [])
        if not (found := [name for name in linears if any(fnmatchcase(name, each) for each in patterns)]):
            examples = ", ".join(name for name in linears if network.layer_of(f"{name}.") in (0, 1, config.blocks + 1))
            tied = "; a tied head is the embedding" * (pattern == "head" and config.tie_embeddings)
            raise UserError(f"lora.targets: {pattern} matches no linear layer{tied}; the names are like {examples}")
        chosen |= {network.shared.get(f"{name}.weight", f"{name}.weight") for name in found}
    return [name for name in linears if network.shared.get(f"{name}.weight", f"{name}.weight") in chosen]


def add_factors(network: Network, lora: LoraConfig) -> None:
    """To those of the layers that `network` has, on the meta device. They act once they are `attached`."""
    modules = dict(network.named_modules())
    for name in adapted_names(Network(network.config), lora):
        if owner := network.shared.get(f"{name}.weight"):
            network.shared |= {f"{name}.{factor}": owner.removesuffix("weight") + factor for factor in FACTORS}
        if module := modules.get(name):
            outputs, inputs = module.get_parameter("weight").shape
            module.lora_a = nn.Parameter(torch.empty(lora.rank, inputs, device="meta"))
            module.lora_b = nn.Parameter(torch.empty(outputs, lora.rank, device="meta"))


def attach(layer: nn.Module, lora: LoraConfig) -> None:
    for module in layer.modules():
        if hasattr(module, "lora_a") and isinstance(module, Head):
            # The loss is fused with this matrix, so its adapter is added to it, and has no dropout.
            module.matrix = partial(_merged_head, module, lora.alpha / lora.rank)
        elif hasattr(module, "lora_a"):
            module.register_forward_hook(partial(_adapt, lora.alpha / lora.rank, lora.dropout))


def _adapt(scale: float, rate: float, linear: nn.Module, inputs: tuple[Tensor], y: Tensor) -> Tensor:
    if getattr(linear, "unadapted", False):
        return y
    a_RD, b_FR = map(linear.get_parameter, FACTORS)
    narrow_NR = F.linear(dropout(inputs[0], rate * linear.training), a_RD).flatten(0, -2)
    return torch.addmm(y.flatten(0, -2), narrow_NR, b_FR.T, alpha=scale).view(y.shape)


def _merged_head(head: Head, scale: float) -> Tensor:
    a_RD, b_VR = map(head.get_parameter, FACTORS)
    return head.weight if getattr(head, "unadapted", False) else torch.addmm(head.weight, b_VR, a_RD, alpha=scale)


def switch_adapters(network: Network, on: bool) -> None:
    """Without them, a network is the model that its run started from."""
    for module in network.modules():
        if hasattr(module, "lora_a"):
            module.unadapted = not on  # pyright: ignore[reportArgumentType]
