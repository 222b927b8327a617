"""Logits and gradients against `transformers`, with large random weights so that every detail shows."""

import pytest
import torch
import torch.nn.functional as F

from manyheads.configs import load_config
from manyheads.model import Batch
from manyheads.parallel.part import build_part

pytestmark = pytest.mark.slow

SHAPE = ["model.layers=2", "model.width=48", "model.heads=6", "model.ffn_width=80", "model.vocab_size=101"]
GROUPED = ["model.kv_heads=2", "model.head_size=12", "model.rope_base=777", "model.norm_eps=0.01"]
THEIR_SHAPE = {
    "num_hidden_layers": 2,
    "hidden_size": 48,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 12,
    "intermediate_size": 80,
    "vocab_size": 101,
    "rms_norm_eps": 0.01,
    "rope_parameters": {"rope_type": "default", "rope_theta": 777.0},
}
LLAMA_NAMES = {
    "embedding.tokens": "model.embed_tokens",
    "blocks": "model.layers",
    "mixer_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "mixer.out": "self_attn.o_proj",
    **{f"mixer.{name}.": f"self_attn.{name}_proj." for name in "qkv"},
    "mixer.": "self_attn.",
    **{f"ffn.{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
    "head.norm": "model.norm",
    "head.weight": "lm_head.weight",
}
GPT2_NAMES = {
    "embedding.tokens": "transformer.wte",
    "embedding.positions": "transformer.wpe",
    "blocks": "transformer.h",
    "mixer_norm": "ln_1",
    "ffn_norm": "ln_2",
    "mixer.out": "attn.c_proj",
    **{f"mixer.{name}.": "attn.c_attn." for name in "qkv"},
    "ffn.up": "mlp.c_fc",
    "ffn.down": "mlp.c_proj",
    "head.norm": "transformer.ln_f",
}


def in_their_terms(tensors, names):
    """GPT-2 joins q, k and v, and stores its matrices transposed. Rows past the vocabulary are our padding."""
    parts = {}
    for name, tensor in tensors.items():
        tensor = tensor[:101] if name in ("embedding.tokens.weight", "head.weight") else tensor
        for ours, theirs in names.items():
            name = name.replace(ours, theirs)
        parts.setdefault(name, []).append(tensor)
    return {name: torch.cat(part).t() if ".c_" in name else part[0] for name, part in parts.items()}


@pytest.mark.parametrize(
    ("preset", "overrides", "family", "settings"),
    [
        ("decoder", GROUPED, "qwen3", THEIR_SHAPE),
        ("decoder", [*GROUPED, "model.tie_embeddings=true"], "qwen3", {**THEIR_SHAPE, "tie_word_embeddings": True}),
        ("llama", [*GROUPED, "model.kv_heads=1"], "llama", {**THEIR_SHAPE, "num_key_value_heads": 1}),
        ("llama", [*GROUPED, "model.window=5"], "mistral", {**THEIR_SHAPE, "sliding_window": 5}),
        ("gpt2", [], "gpt2", {"n_layer": 2, "n_embd": 48, "n_head": 6, "n_inner": 80, "vocab_size": 101}),
    ],
)
def test_logits_and_gradients_match(preset, overrides, family, settings):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    names = GPT2_NAMES if family == "gpt2" else LLAMA_NAMES
    ours = build_part(load_config(preset, SHAPE + overrides), torch.device("cpu"), torch.float32).network
    theirs = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings)).eval()
    for weight in ours.parameters():
        torch.nn.init.normal_(weight, std=0.4)
    weights = in_their_terms(dict(ours.named_parameters()), names)
    assert weights.keys() == dict(theirs.named_parameters()).keys()
    theirs.load_state_dict(weights, strict=False)

    inputs, targets = torch.randint(101, (2, 3, 17))
    targets[1, 4:] = -100
    logits = theirs(inputs).logits
    torch.testing.assert_close(ours(Batch(inputs)), logits, rtol=1e-4, atol=1e-4)

    loss, expected = ours(Batch(inputs, targets)), F.cross_entropy(logits.mT, targets, reduction="sum")
    torch.testing.assert_close(loss, expected)
    (loss / 38 + expected / 38).backward()
    gradients = in_their_terms({name: weight.grad for name, weight in ours.named_parameters()}, names)
    for name, weight in theirs.named_parameters():
        torch.testing.assert_close(gradients[name], weight.grad, rtol=1e-4, atol=1e-5)
