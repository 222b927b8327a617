"""Models of `transformers` with large random weights and no setting left at its default, saved as users have them."""

import json

# Imported before the tests move XDG_CACHE_HOME, so that real models stay in the developer's cache.
import huggingface_hub.constants  # noqa: F401
import torch

from manyheads.data.portable import portable_files
from manyheads.data.tokenizer import Bytes

GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"
TEXTS = [
    "def f(x):\n\treturn  [x,    1e-3]\r\n\n",
    "  Déjà vu, e\u0301 ▁ 日本",
    "🙂 👩\u200d🔬",
    "a </s> <s><unk> <0x41>",
    "",
]

_SHAPE = {
    "num_hidden_layers": 2,
    "hidden_size": 48,
    "num_attention_heads": 6,
    "intermediate_size": 80,
    "vocab_size": 257,
    "max_position_embeddings": 64,
    "attention_dropout": 0.2,
    "bos_token_id": 256,
    "eos_token_id": 256,
    "pad_token_id": None,
}
_ROPE = {"rope_type": "default", "rope_theta": 777.0}
_GROUPED = _SHAPE | {"num_key_value_heads": 2, "head_dim": 12, "rms_norm_eps": 0.01, "rope_parameters": _ROPE}
# Of the six wavelengths, the first stays, the second is blended and the others are stretched.
_LLAMA3 = {"factor": 5.0, "low_freq_factor": 1.5, "high_freq_factor": 4.0, "original_max_position_embeddings": 40}
_SLIDING = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 0}
_NEOX = _SHAPE | {"layer_norm_eps": 0.01, "rope_parameters": _ROPE | {"partial_rotary_factor": 0.5}}

# By a name that starts with the model_type.
CASES = {
    "llama": _GROUPED | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "llama-3": _GROUPED | {"mlp_bias": True, "rope_parameters": _ROPE | _LLAMA3 | {"rope_type": "llama3"}},
    "mistral": _GROUPED | {"sliding_window": 5, "num_key_value_heads": 1, "tie_word_embeddings": True},
    "qwen2": _GROUPED | _SLIDING | {"tie_word_embeddings": True},
    "qwen2-unswitched": _GROUPED | _SLIDING | {"use_sliding_window": False},
    "qwen3": _GROUPED | _SLIDING | {"attention_bias": True, "tie_word_embeddings": True},
    "olmo2": _GROUPED | {"attention_bias": True, "tie_word_embeddings": True},
    "gpt_neox": _NEOX | {"hidden_act": "gelu_fast", "hidden_dropout": 0.1},
    "gpt_neox-serial": _NEOX | {"use_parallel_residual": False, "attention_bias": False, "tie_word_embeddings": True},
    "gpt2": {
        **{"n_layer": 2, "n_embd": 48, "n_head": 6, "n_inner": 80, "vocab_size": 257, "n_positions": 64},
        **{"layer_norm_epsilon": 0.01, "activation_function": "relu", "tie_word_embeddings": False},
        **{"bos_token_id": 256, "eos_token_id": 256},
    },
}


def saved_model(case, folder, dtype=torch.float32, std=0.4, **settings):
    """In several files, with the tokenizer of the `dataset` fixture."""
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model(case.split("-")[0], **json.loads(json.dumps(CASES[case] | settings)))
    model = AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=std)
    model.save_pretrained(folder, max_shard_size="100KB")
    for name, content in portable_files(Bytes(), [], 64).items():
        (folder / name).write_bytes(content)
    return model


def their_model(name, **options):
    """Every tensor in the files is used, and none is missing."""
    from transformers import AutoModelForCausalLM

    model, report = AutoModelForCausalLM.from_pretrained(name, output_loading_info=True, **options)
    assert not any(report.values()), report
    return model.eval()


def their_tokenizer(name):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(name)


def their_greedy_text(model, tokenizer, prompt, tokens):
    inputs = tokenizer(prompt, return_tensors="pt")
    ids = model.generate(**inputs, max_new_tokens=tokens, do_sample=False)[0, inputs.input_ids.shape[1] :]
    return tokenizer.decode(ids, skip_special_tokens=True)


def stored_tensors(folder):
    from safetensors.torch import load_file

    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


def assert_same_function(ours, theirs, family, inputs):
    """Logits and all gradients, to 1e-4 of each tensor's largest value. Returns the worst of each."""
    from manyheads.checkpoint.foreign import join
    from manyheads.checkpoint.names import parts
    from manyheads.model import Batch

    def error(found, expected):
        return float((found - expected).detach().abs().max() / expected.detach().abs().max().clamp(min=1e-2))

    logits, targets = theirs(inputs).logits, inputs.roll(-1, 1)
    targets[-1, 4:] = -100
    # In fp32, the rounding of torch's own cross-entropy would move GPT-2's gradients by more than is allowed here.
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1).double(), targets.flatten(), reduction="sum")
    ((ours(Batch(inputs, targets)) + loss) / targets.numel()).backward()
    own, table, errors = dict(ours.named_parameters()), parts(family, ours.config), {}
    for name, weight in theirs.named_parameters():
        name = name.replace("lm_head", family.names["head"])
        # Rows past the vocabulary are our padding.
        gradient = join([own.pop(part).grad for part in table[name]], name, family, ours.config)[: len(weight)]
        errors[name] = error(gradient, weight.grad)
    worst = error(ours(Batch(inputs)), logits), max(errors.values())
    assert not own and max(worst) < 1e-4, (worst, errors)
    return worst
