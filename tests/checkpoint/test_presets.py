"""Each preset, trained here with our own tokenizers, is the same model in `transformers`, and gets the same inputs."""

import numpy as np
import pytest
import torch
from oracle import error, our_outputs, random_batch, run_card, their_model, their_outputs, their_tokenizer
from PIL import Image
from support import tiny

from manyheads.checkpoint.export import export
from manyheads.checkpoint.source import open_source, prompt_prefix
from manyheads.data import prepare
from manyheads.data.images import load_image
from manyheads.infer import load
from manyheads.model import Batch
from manyheads.train import train

pytestmark = pytest.mark.slow

STEPS = "train.steps=2 optim.warmup_steps=0 optim.decay_steps=0 optim.lr=0.05 data.seq_len=24"
SMALL = "model.image_size=16 model.patch_size=2"


def trained(data, folder, overrides):
    train(tiny(data, folder / "run", *STEPS.split(), *overrides.split()))
    torch.manual_seed(0)
    result = export(folder / "run", folder / "out")
    return load(folder / "run", device="cpu"), their_model(folder / "out"), result["architecture"]


@pytest.mark.parametrize(
    ("overrides", "kind", "architecture"),
    [
        ("bert", "text", "BertForMaskedLM"),
        # A RoBERTa would take the byte 1 for padding.
        ("roberta", "tags", "BertForTokenClassification"),
        ("albert", "labels", "AlbertForSequenceClassification"),
        ("electra", "text", "ElectraForPreTraining"),
        ("t5", "text", "T5ForConditionalGeneration"),
        (
            "t5 model.ffn=geglu model.tie_embeddings=false model.scale_logits=false",
            "pairs",
            "T5ForConditionalGeneration",
        ),
        ("bart", "text", "BartForConditionalGeneration"),
        (f"vit {SMALL}", "images", "ViTForImageClassification"),
        (f"swin {SMALL} model.layers=4 model.patch_window=4", "images", "SwinForImageClassification"),
        (f"clip {SMALL}", "captions", "CLIPModel"),
        ("mamba", "text", "MambaForCausalLM"),
        ("rwkv", "text", "RwkvForCausalLM"),
        ("moe model.ffn_width=48", "text", "MixtralForCausalLM"),
        ("jamba model.ffn_width=48", "text", "JambaForCausalLM"),
        ("decoder", "tags", "Qwen3ForTokenClassification"),
    ],
)
def test_a_trained_preset_has_the_same_outputs(overrides, kind, architecture, records, tmp_path, monkeypatch):
    ours, theirs, found = trained(records(kind), tmp_path, overrides)
    model, batch = ours.config.model, random_batch(ours.config.model, length=20)
    batch.inputs_BT[:, 1] = 1
    assert found == architecture
    assert error(our_outputs(ours.network, batch), their_outputs(theirs, batch)) < 1e-4
    if model.reads_text:
        end = [] if model.architecture == "decoder" and kind == "text" else [256]
        expected = [*prompt_prefix(ours.config, ours.tokenizer), *b"ab", *end]
        assert their_tokenizer(tmp_path / "out")("ab").input_ids == expected
    if model.translates:
        ids = theirs.generate(torch.tensor([[*b"ab", 256]]), max_new_tokens=1)
        assert ids[0, 0] == 256
    Image.fromarray(np.random.default_rng(0).integers(256, size=(48, 32, 3), dtype=np.uint8)).save(
        tmp_path / "photo.jpg"
    )
    if model.causal and model.head == "tokens":
        return
    made = run_card(tmp_path / "out", monkeypatch)
    if model.image_size:
        pixels = made.image_processor(Image.open("photo.jpg"), return_tensors="pt").pixel_values[0]
        mean, std = (torch.tensor(x).view(-1, 1, 1) for x in (model.image_mean, model.image_std))
        # They resize before they crop, and so round otherwise.
        assert (pixels * std + mean - torch.tensor(load_image("photo.jpg", 16, 3)) / 255).abs().max() < 0.02
        again = open_source(tmp_path / "out").config.model
        assert again.image_std == pytest.approx((model.image_std * 3)[:3])


@pytest.mark.parametrize(("overrides", "kind"), [("llama rlhf.method=reward", "preferences"), ("gpt2", "labels")])
def test_a_padded_batch_is_read_at_the_end_of_each_text(overrides, kind, records, tmp_path):
    ours, theirs, _ = trained(records(kind), tmp_path, overrides)
    texts = ["a", "abc de"]
    found = theirs(**their_tokenizer(tmp_path / "out")(texts, padding=True, return_tensors="pt")).logits
    expected = [ours.network(Batch(torch.tensor([[256, *text.encode(), 256]])))[0, -1] for text in texts]
    assert error(found, torch.stack(expected)) < 1e-4


def test_a_caption_is_read_at_its_end_though_eos_comes_first_too(records, tmp_path):
    ours, theirs, _ = trained(records("captions"), tmp_path, f"clip {SMALL} model.prompt_prefix=eos")
    batch = random_batch(ours.config.model, rows=1)._replace(inputs_BT=torch.tensor([[256, *b"red", 256]]))
    ids = their_tokenizer(tmp_path / "out")("red", return_tensors="pt").input_ids
    assert error(our_outputs(ours.network, batch), their_outputs(theirs, batch._replace(inputs_BT=ids))) < 1e-4


def test_robertas_own_tokenizer_keeps_it_a_roberta(tmp_path):
    (tmp_path / "text.txt").write_text(pytest.__doc__ * 20)
    prepare([tmp_path / "text.txt"], tmp_path / "data", tokenizer="FacebookAI/roberta-base", workers=1)
    ours, theirs, found = trained(tmp_path / "data", tmp_path, "roberta")
    inputs = their_tokenizer(tmp_path / "out")(["A <mask>", "A longer text"], padding=True, return_tensors="pt")
    assert found == "RobertaForMaskedLM" and inputs.input_ids[0].tolist() == [0, 250, 50264, 2, 1]
    assert error(ours.network(Batch(inputs.input_ids[:1, :4])), theirs(**inputs).logits[:1, :4]) < 1e-4
