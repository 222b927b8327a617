"""Small networks with large random weights, in which no mistake can hide."""

import torch

from manyheads.configs import load_config
from manyheads.parallel.part import build_part

SHAPE = ["model.layers=2", "model.width=32", "model.heads=4", "model.vocab_size=50"]


def random_network(*overrides, preset="decoder", device="cpu", dtype=torch.float32):
    torch.manual_seed(0)
    config = load_config(preset, [*SHAPE, "model.dropout=0", *overrides])
    network = build_part(config, torch.device(device), dtype).network
    for weight in network.parameters():
        torch.nn.init.normal_(weight, std=0.4)
    return network
