"""Models of `transformers` with large random weights and no setting left at its default, saved as users have them."""

from copy import deepcopy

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

_BERT = _SHAPE | {"layer_norm_eps": 0.01, "type_vocab_size": 3, "hidden_act": "relu"}
_ROBERTA = _BERT | {"hidden_act": "gelu", "pad_token_id": 2}
_ALBERT = _BERT | {"embedding_size": 20, "num_hidden_layers": 3}
_ELECTRA = _BERT | {"embedding_size": 20, "hidden_act": "gelu"}
_T5 = {"d_model": 48, "d_kv": 10, "d_ff": 80, "num_heads": 3, "num_layers": 3, "num_decoder_layers": 2}
_T5 |= {"relative_attention_num_buckets": 12, "relative_attention_max_distance": 20, "layer_norm_epsilon": 0.01}
_T5 |= {"vocab_size": 257, "eos_token_id": 256, "decoder_start_token_id": 7}
_IMAGES = {"image_size": 24, "patch_size": 3, "num_channels": 1, "hidden_act": "gelu_new"}
_TOWER = _SHAPE | {"hidden_act": "gelu_new", "layer_norm_eps": 0.01}
_NARROW = {"hidden_size": 20, "num_attention_heads": 2, "intermediate_size": 30, "num_hidden_layers": 3}
_EXPERTS = _SHAPE | {"num_key_value_heads": 2, "rms_norm_eps": 0.01, "num_experts_per_tok": 3}
_EXPERTS |= {"tie_word_embeddings": True}
_SCANS = {"num_hidden_layers": 2, "hidden_size": 48, "vocab_size": 257, "bos_token_id": 256, "eos_token_id": 256}
_CLASSES = {"id2label": {0: "no", 1: "yes, quite", 2: "3"}}
_HEADS = {
    "labels": ("ForSequenceClassification", _CLASSES | {"pad_token_id": 2}),
    "reward": ("ForSequenceClassification", {"num_labels": 1, "pad_token_id": 2}),
    "tags": ("ForTokenClassification", _CLASSES),
    "replaced": ("ForPreTraining", {}),
    "bare": ("", {}),
}
_USUAL_HEADS = {
    **dict.fromkeys(["bert", "roberta", "albert", "electra"], ("ForMaskedLM", {})),
    **dict.fromkeys(["t5", "bart"], ("ForSeq2SeqLM", {})),
    **dict.fromkeys(["vit", "swin"], ("ForImageClassification", _CLASSES)),
    "clip": _HEADS["bare"],
}

# By a name that starts with the model_type, and may end in a head.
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
    "mixtral": _EXPERTS | {"num_local_experts": 5, "head_dim": 12, "sliding_window": 5, "rope_parameters": _ROPE},
    "mamba": _SCANS
    | {"state_size": 5, "conv_kernel": 3, "expand": 3, "time_step_rank": 7, "use_bias": True}
    | {"layer_norm_epsilon": 0.01, "tie_word_embeddings": False},
    "rwkv": _SCANS | {"attention_hidden_size": 40, "intermediate_size": 80, "tie_word_embeddings": True},
    "jamba": _EXPERTS
    | {"num_hidden_layers": 4, "num_experts": 4, "expert_layer_period": 2, "expert_layer_offset": 0}
    | {"attn_layer_period": 3, "attn_layer_offset": 0, "mamba_d_state": 5, "mamba_d_conv": 3}
    | {"mamba_expand": 1, "mamba_dt_rank": 7},
    "bert": _BERT,
    "roberta": _ROBERTA,
    "albert": _ALBERT,
    "electra": _ELECTRA,
    "electra-replaced": _BERT | {"embedding_size": 48},
    "t5": _T5,
    "t5-gated": _T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False},
    "bart": {
        **{"d_model": 48, "encoder_layers": 3, "decoder_layers": 2, "encoder_ffn_dim": 50, "decoder_ffn_dim": 80},
        **{"encoder_attention_heads": 6, "decoder_attention_heads": 6, "activation_function": "relu"},
        **{"vocab_size": 257, "max_position_embeddings": 64, "eos_token_id": 256, "decoder_start_token_id": 7},
    },
    "vit": _NARROW | _IMAGES | {"layer_norm_eps": 0.01},
    "swin": _IMAGES
    | {"embed_dim": 12, "depths": [3, 2], "num_heads": [2, 4], "window_size": 4, "mlp_ratio": 2.5}
    | {"use_absolute_embeddings": True},
    "clip": {"text_config": _TOWER, "vision_config": _NARROW | _IMAGES | {"layer_norm_eps": 0.01}, "projection_dim": 9},
}
_HEADED = "bert-labels bert-tags roberta-reward albert-labels electra-labels llama-reward mistral-tags gpt2-tags"
CASES |= {case: CASES[case.split("-")[0]] for case in [*_HEADED.split(), "gpt_neox-labels"]}


def saved_model(case, folder, dtype=torch.float32, std=0.4, **settings):
    """In several files, and if it reads text, with the tokenizer of the `dataset` fixture."""
    import transformers

    torch.manual_seed(0)
    model_type, last = case.split("-")[0], case.split("-")[-1]
    head, classes = _HEADS.get(last) or _USUAL_HEADS.get(model_type, ("ForCausalLM", {}))
    settings = deepcopy(CASES[case.removesuffix("-bare")] | classes | settings)
    config = transformers.AutoConfig.for_model(model_type, **settings)
    model = getattr(transformers, f"AutoModel{head}").from_config(config, dtype=dtype).eval()
    if case == "t5-gated":  # They tie it whatever the config says, unless a file has both.
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=std)
    model.save_pretrained(folder, max_shard_size="100KB")
    for name, content in portable_files(Bytes(), [], 64).items() if model_type not in ("vit", "swin") else ():
        (folder / name).write_bytes(content)
    return model


def their_model(name, extras=False, **options):
    """Of the class that its config names. No tensor is missing, and unless it has `extras`, every one is used."""
    import transformers

    architecture = transformers.AutoConfig.from_pretrained(name).architectures[0]
    model, report = getattr(transformers, architecture).from_pretrained(name, output_loading_info=True, **options)
    assert not any(found for kind, found in report.items() if not (extras and kind == "unexpected_keys")), report
    return model.eval()


def their_tokenizer(name):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(name)


def their_greedy_text(model, tokenizer, prompt, tokens):
    inputs = tokenizer(prompt, return_tensors="pt")
    ids = model.generate(**inputs, max_new_tokens=tokens, do_sample=False)[0, inputs.input_ids.shape[1] :]
    return tokenizer.decode(ids, skip_special_tokens=True)


def run_card(folder, monkeypatch, **names):
    """Run the code in an export's model card, beside the folder, and give its `model`."""
    monkeypatch.chdir(folder.parent)
    exec((folder / "README.md").read_text().split("```python")[1].split("```")[0], names)
    return names["model"]


def stored_tensors(folder):
    from safetensors.torch import load_file

    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


def random_batch(model, rows=3, length=37):
    """Without RoBERTa's and the others' padding, whose embeddings get no gradient there. Each text ends in eos."""
    from manyheads.model import Batch

    def ids(length):
        return torch.randint(3, 256, (rows, length)).index_fill(1, torch.tensor(length - 1), 256)

    batch = Batch(ids(length), sources_BS=ids(length - 6) if model.translates else None)
    if not model.image_size:
        return batch
    places = torch.zeros(rows, model.image_tokens(), dtype=torch.long)
    batch = batch._replace(images_BCHW=torch.randn(rows, model.channels, model.image_size, model.image_size))
    return batch._replace(sources_BS=places) if model.reads_text else batch._replace(inputs_BT=places)


def their_outputs(theirs, batch):
    if batch.images_BCHW is not None and batch.sources_BS is not None:
        return theirs(input_ids=batch.inputs_BT, pixel_values=batch.images_BCHW).logits_per_image
    if batch.images_BCHW is not None:
        return theirs(pixel_values=batch.images_BCHW).logits
    if batch.sources_BS is not None:
        return theirs(input_ids=batch.sources_BS, decoder_input_ids=batch.inputs_BT).logits
    # Their RWKV's state has the wrong size if its mixer is not as wide as the model.
    return theirs(input_ids=batch.inputs_BT, use_cache=False).logits


def our_outputs(ours, batch):
    """In the form of theirs."""
    model, (rows, length) = ours.config, batch.inputs_BT.shape
    if model.head == "contrast":
        pairs = ours(batch._replace(targets_BT=torch.full((rows, 1), length - 1)))
        return pairs[:, 0] @ pairs[:, 1].T
    outputs = ours(batch)
    if model.head in ("labels", "reward"):
        return outputs[:, -1 if model.causal else 0]
    return outputs[..., 0] if model.head == "replaced" else outputs


def error(found, expected, floor=1e-2):
    """Relative to the largest value."""
    return float((found - expected).detach().abs().max() / expected.detach().abs().max().clamp(min=floor))


def backward(ours, theirs, batch):
    """Of the same loss in both. Gives the error of the outputs."""
    expected, found = their_outputs(theirs, batch), our_outputs(ours, batch)
    assert found.shape == expected.shape
    if ours.config.head == "tokens":
        targets = batch.inputs_BT.roll(-1, 1)
        targets[-1, 4:] = -100
        # In fp32, the rounding of torch's own cross-entropy would move GPT-2's gradients by more than is allowed here.
        loss = torch.nn.functional.cross_entropy(expected.flatten(0, 1).double(), targets.flatten(), reduction="sum")
        ((ours(batch._replace(targets_BT=targets)) + loss) / targets.numel()).backward()
    else:
        ((found + expected) * torch.randn_like(found)).mean().backward()
    return error(found, expected)


def assert_same_function(ours, theirs, family, batch):
    """Outputs and all gradients, to 1e-4 of each tensor's largest value. Returns the worst of each."""
    from transformers.core_model_loading import revert_weight_conversion

    from manyheads.checkpoint.foreign import join
    from manyheads.checkpoint.names import links, modern

    worst, errors = backward(ours, theirs, batch), {}
    own, table = dict(ours.named_parameters()), {link.theirs: link for link in links(family, ours.config)}
    gradients = revert_weight_conversion(theirs, {name: weight.grad for name, weight in theirs.named_parameters()})
    gradients = {modern(name): gradient for name, gradient in gradients.items()}
    for name, expected in gradients.items():
        _, parts, expert = table[name]
        found = [own[part].grad if expert is None else own[part].grad[expert] for part in parts]
        found = join(found, name, family, ours.config)
        # Rows past the vocabulary are our padding.
        errors[name] = error(found[: len(expected)] if expected.ndim else found, expected)
    assert own.keys() == {part for name in gradients for part in table[name].ours}
    assert max(worst, *errors.values()) < 1e-4, (worst, {name: e for name, e in errors.items() if e >= 1e-4})
    return worst, max(errors.values())
