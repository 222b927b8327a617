"""Batched predictions, against the network's own pass over each text or image alone."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from typer.testing import CliRunner

from manyheads.cli.main import app
from manyheads.configs import UserError
from manyheads.data.tokenizer import Bytes
from manyheads.infer.maps import attention_maps
from manyheads.model import Batch

TEXTS, EOS, MASK = ["a cat", "the old dog sees", "b"], 256, 257
CLASSES, SMALL = "model.labels=x,y,z", "model.image_size=8 model.patch_size=4"


@pytest.fixture
def images(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(3, 8, 8, 3), dtype=np.uint8)
    for number, image in enumerate(pixels):
        Image.fromarray(image).save(tmp_path / f"{number}.png")
    return sorted(tmp_path.iterdir()), torch.from_numpy(pixels).permute(0, 3, 1, 2)


def assert_chances(found, names, logits):
    assert found["label"] == names[logits.argmax()]
    assert found["probabilities"] == pytest.approx(dict(zip(names, logits.softmax(0).tolist(), strict=True)), abs=1e-4)


@pytest.mark.parametrize(("preset", "place"), [("bert", 0), ("decoder", -1)])
def test_a_label_is_read_at_an_encoders_first_token_and_a_decoders_last(random_model, preset, place):
    model, texts = random_model(f"{preset} model.head=labels {CLASSES}", Bytes()), [*TEXTS, "too long " * 9]
    for text, found in zip(texts, model.predict(texts), strict=True):
        assert_chances(found, "xyz", model.logits([EOS, *text.encode()[:22], EOS])[place])


def test_a_words_tag_is_read_at_its_first_token(random_model):
    model = random_model(f"bert model.head=tags {CLASSES}", Bytes())
    tags = model.logits([EOS, *b"the old dog sees", EOS])[[1, 4, 8, 12]].argmax(1)
    _, found, empty = model.predict([*TEXTS[:2], ""])
    assert found == {"words": TEXTS[1].split(), "tags": ["xyz"[tag] for tag in tags]}
    assert empty == {"words": [], "tags": []}


def test_a_reward_is_read_at_the_last_token(random_model):
    model = random_model("decoder model.head=reward", Bytes())
    sequences = [[EOS, *text.encode(), *b" yes", EOS] for text in TEXTS]
    expected = [float(model.logits(ids)[-1]) for ids in sequences]
    assert model.rewards(sequences) == pytest.approx(expected, abs=1e-4)
    assert [one["reward"] for one in model.predict(TEXTS, answers=[" yes"] * 3)] == pytest.approx(expected, abs=1e-4)


def test_each_mask_gets_its_likeliest_tokens(random_model):
    model = random_model("bert", Bytes())
    expected = model.logits([EOS, *b"a ", MASK, *b"a", MASK, EOS])[[3, 5]].softmax(1)[:, :257].topk(5).values
    found = model.predict(["a [MASK]a<mask>", "a longer [MASK] text"])[0]["masks"]
    torch.testing.assert_close(torch.tensor([[one["probability"] for one in mask] for mask in found]), expected)
    with pytest.raises(UserError, match="has none"):
        model.predict(["a cat"])


def test_electra_tells_each_tokens_chance_of_being_replaced(random_model):
    model = random_model("electra", Bytes())
    expected = model.logits([EOS, *b"a cat", EOS])[1:-1, 0].sigmoid().tolist()
    assert model.predict(TEXTS)[0] == {"tokens": [*"a cat"], "replaced": pytest.approx(expected, abs=1e-4)}


@pytest.mark.parametrize("settings", ["vit", "swin model.patch_window=2"])
def test_images_are_classified(random_model, settings, images):
    model, (paths, pixels) = random_model(f"{settings} {SMALL} {CLASSES}", Bytes()), images
    ids = torch.zeros(1, model.config.model.image_tokens(), dtype=int)
    for image, found in zip(pixels, model.predict(images=paths), strict=True):
        assert_chances(found, "xyz", model.network(Batch(ids, images_BCHW=image[None]))[0, 0])


def test_clip_chooses_among_captions(random_model, images):
    model, (paths, pixels) = random_model(f"clip {SMALL} model.prompt_prefix=eos", Bytes()), images

    def score(image, caption):
        ids, patches = torch.tensor([[EOS, *caption.encode(), EOS]]), torch.zeros(1, 5, dtype=int)
        batch = Batch(ids, torch.tensor([[len(caption) + 1]]), sources_BS=patches, images_BCHW=image[None])
        return model.network(batch)[0].prod(0).sum()

    for image, found in zip(pixels[:2], model.predict(images=paths[:2], labels=TEXTS), strict=True):
        assert_chances(found, TEXTS, torch.stack([score(image, caption) for caption in TEXTS]))


@pytest.mark.parametrize(
    "settings", ["bert", "electra", "decoder model.head=reward", f"clip {SMALL} model.prompt_prefix=eos"]
)
def test_a_model_that_cannot_generate_says_so_and_still_has_attention_to_draw(random_model, settings):
    model = random_model(settings, Bytes())
    with pytest.raises(UserError, match="cannot continue a text; use `manyheads predict`"):
        model.generate("a")
    assert [one.queries for one in attention_maps(model, "ab")] == [["<eos>", "a", "b", "<eos>"]] * 2


def test_a_model_that_writes_is_sent_to_generate(random_model):
    with pytest.raises(UserError, match="use `manyheads generate`"):
        random_model("decoder").predict(["1"])


def test_the_command_prints_a_line_for_each_image(random_model, images, monkeypatch):
    model, paths = random_model(f"vit {SMALL} {CLASSES}", Bytes()), list(map(str, images[0]))
    monkeypatch.setattr("manyheads.infer.load", lambda *_, **__: model)
    found, run = model.predict(images=paths), CliRunner().invoke
    assert json.loads(run(app, ["predict", "it", "--image", *paths, "--json"]).stdout) == {"predictions": found}
    lines = run(app, ["predict", "it", "--image", *paths]).stdout.splitlines()
    assert [line.split()[:2] for line in lines] == [
        [path, one["label"]] for path, one in zip(paths, found, strict=True)
    ]


def test_a_label_stays_in_its_cell(random_model, monkeypatch):
    model = random_model("bert model.head=labels model.labels=a,b", Bytes())
    model.config = model.config.replace({"model.labels": ["a\tb\nc", "\x1b[2J"]})
    monkeypatch.setattr("manyheads.infer.load", lambda *_, **__: model)
    [line] = CliRunner().invoke(app, ["predict", "it", "--prompt", "a"], color=True).stdout.splitlines()
    assert {cell.split()[0] for cell in line.split("\t")} == {r"a\tb\nc", r"\x1b[2J"}


@pytest.mark.parametrize(
    "command", ["generate --prompt", "predict --prompt a --answer", "attention --out a.png --prompt"]
)
def test_an_argument_that_is_not_utf8_is_refused(command):
    done = CliRunner().invoke(app, [*command.split(), "caf\udce9", "it"])
    assert done.exit_code == 2 and "not UTF-8" in done.stderr
