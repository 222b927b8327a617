"""Random networks with a tokenizer, ready to generate or predict."""

import pytest
import torch
from networks import SHAPE, random_network

from manyheads.configs import load_config
from manyheads.data.tokenizer import Numbers
from manyheads.infer import Model


@pytest.fixture
def random_model():
    def make(settings, tokenizer=None, ends=(), dtype=torch.float32):
        """With a tokenizer, the vocabulary has a row for a mask."""
        preset, *keys = settings.split()
        keys = ["data.seq_len=24", f"model.vocab_size={tokenizer.vocab_size + 1 if tokenizer else 50}", *keys]
        network = random_network(*keys, preset=preset, dtype=dtype).eval()
        return Model(load_config(preset, [*SHAPE, *keys]), network, tokenizer or Numbers(50, 0), ends)

    return make
