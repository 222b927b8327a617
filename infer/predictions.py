"""What a model that does not generate says of texts and images: labels, tags, rewards, and what a mask hides."""

import re
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from ..configs import UserError
from ..data.images import load_image
from ..model import Batch, State
from .reading import BATCH_TOKENS, padded, read_tokens

if TYPE_CHECKING:
    from .model import Model

Prediction = dict[str, Any]

_MASK = re.compile(r"\[MASK\]|<mask>")
_LIKELIEST = 5


def predict(
    model: "Model", texts: Sequence[str], images: Sequence[str | Path], labels: Sequence[str], answers: Sequence[str]
) -> list[Prediction]:
    config = model.config.model
    if any(isinstance(given, str | Path) for given in (texts, images, labels, answers)):
        raise UserError("texts, images, labels and answers are lists, also when there is only one")
    if config.translates or (config.causal and config.head == "tokens"):
        raise UserError("this model writes text; use `manyheads generate`")
    if config.image_size and texts:
        raise UserError("this model reads images; give --image FILE")
    if images and not config.image_size:
        raise UserError("this model reads text; give --prompt TEXT or --input FILE")
    if config.head == "contrast" and len(set(labels)) < 2:
        raise UserError("this model chooses among captions; give two or more, each as --label TEXT")
    if labels and config.head != "contrast":
        raise UserError("only a model like CLIP chooses among captions; leave out --label")
    if answers and config.head != "reward":
        raise UserError("only a reward model scores answers; leave out --answer")

    if images:
        labels = list(dict.fromkeys(labels))
        logits = _captions(model, images, labels) if labels else _image_classes(model, images)
        return [_choice(labels or config.labels, row) for logits_BC in logits for row in logits_BC]
    if config.head == "reward":
        return [{"reward": reward} for reward in model.rewards(_rewarded(model, texts, answers))]
    return {"labels": _labels, "tags": _tags, "tokens": _masks, "replaced": _replaced}[config.head](model, texts)


def _choice(names: Sequence[str], logits_C: Tensor) -> Prediction:
    chances = sorted(zip(names, logits_C.float().softmax(0).tolist(), strict=True), key=lambda pair: -pair[1])
    return {"label": chances[0][0], "probabilities": dict(chances)}


def _cut(model: "Model", text: str) -> list[int]:
    """As in training, a text that is too long loses its end."""
    most = min(model.context, model.longest) - len(model.framed([]))
    return model.framed(model.tokenizer.encode(text)[:most])


def _read(model: "Model", texts: list[list[int]], places: Sequence[Sequence[int]]) -> list[Tensor]:
    """`places` count from each text's first token."""
    shifted = [[len(model.prefix) + place for place in some] for some in places]
    return read_tokens(model.network, list(map(model.framed, texts)), shifted)


def _labels(model: "Model", texts: Sequence[str]) -> list[Prediction]:
    config, sequences = model.config.model, [_cut(model, text) for text in texts]
    found = read_tokens(model.network, sequences, [[-1 if config.causal else 0]] * len(texts))
    return [_choice(config.labels, logits[0]) for logits in found]


def _tags(model: "Model", texts: Sequence[str]) -> list[Prediction]:
    tokenizer, names, sentences = model.tokenizer, model.config.model.labels, [text.split() for text in texts]
    pieces = [[tokenizer.encode_word(word, at == 0) for at, word in enumerate(words)] for words in sentences]
    starts = [list(accumulate(map(len, words), initial=0))[:-1] for words in pieces]
    found = _read(model, [list(chain(*words)) for words in pieces], starts)
    return [
        {"words": words, "tags": [names[tag] for tag in logits.argmax(1).tolist()]}
        for words, logits in zip(sentences, found, strict=True)
    ]


def _masks(model: "Model", texts: Sequence[str]) -> list[Prediction]:
    tokenizer, mask, encoded = model.tokenizer, model.tokenizer.mask_id, []
    if mask >= model.config.model.vocab_size:
        raise UserError("this model has no token for a mask")
    for text in texts:
        if len(parts := _MASK.split(text)) < 2:
            raise UserError(f"this model fills in masks, and {text[:40]!r} has none; write [MASK] for each token")
        # A word's token has the space before it, unless tokens are bytes.
        first, *rest = [part if tokenizer.kind == "bytes" else part.rstrip(" ") for part in parts[:-1]] + parts[-1:]
        encoded.append([*tokenizer.encode(first), *chain(*([mask, *tokenizer.encode_sequel(part)] for part in rest))])

    def likeliest(logits_V: Tensor) -> list[dict[str, Any]]:
        chances, ids = logits_V.softmax(0)[: tokenizer.vocab_size].topk(min(_LIKELIEST, tokenizer.vocab_size))
        pairs = zip(ids.tolist(), chances.tolist(), strict=True)
        return [{"token": tokenizer.decode([token]), "probability": chance} for token, chance in pairs]

    places = [[at for at, token in enumerate(ids) if token == mask] for ids in encoded]
    return [{"masks": list(map(likeliest, logits))} for logits in _read(model, encoded, places)]


def _replaced(model: "Model", texts: Sequence[str]) -> list[Prediction]:
    encoded = list(map(model.tokenizer.encode, texts))
    found = _read(model, encoded, [range(len(ids)) for ids in encoded])
    return [
        {"tokens": [model.tokenizer.decode([token]) for token in ids], "replaced": logits[:, 0].sigmoid().tolist()}
        for ids, logits in zip(encoded, found, strict=True)
    ]


def _rewarded(model: "Model", prompts: Sequence[str], answers: Sequence[str]) -> list[list[int]]:
    tokenizer, chat = model.tokenizer, model.config.model.chat
    if not answers and not chat:
        return [model.framed(tokenizer.encode(text)) for text in prompts]
    if len(answers) != len(prompts):
        raise UserError("this model scores an answer to a prompt; give --prompt TEXT and --answer TEXT")
    pairs = zip(prompts, answers, strict=True)
    if not chat:
        return [model.framed(tokenizer.encode(prompt) + tokenizer.encode_sequel(answer)) for prompt, answer in pairs]
    chats = ([{"role": "user", "content": text}, {"role": "assistant", "content": answer}] for text, answer in pairs)
    return [tokenizer.encode_chat(messages, model.prefix) for messages in chats]


def _pixels(model: "Model", paths: Sequence[str | Path]) -> Iterator[tuple[Tensor, Tensor]]:
    """Batches of images, each after the ids that stand for their tokens."""
    config, device = model.config.model, model.network.device
    size = max(1, BATCH_TOKENS[device.type] // config.image_tokens())
    for start in range(0, len(paths), size):
        images = [load_image(path, config.image_size or 0, config.channels) for path in paths[start : start + size]]
        ids_BT = torch.zeros(len(images), config.image_tokens(), dtype=torch.long, device=device)
        yield ids_BT, torch.from_numpy(np.stack(images)).to(device)


@torch.inference_mode()
def _image_classes(model: "Model", paths: Sequence[str | Path]) -> Iterator[Tensor]:
    for ids_BT, images_BCHW in _pixels(model, paths):
        yield model.network(Batch(ids_BT, images_BCHW=images_BCHW))[:, 0].cpu()


@torch.inference_mode()
def _captions(model: "Model", paths: Sequence[str | Path], captions: Sequence[str]) -> Iterator[Tensor]:
    """The two stacks meet only in the head, so all captions go through with one image, and all images with one."""
    network, encoded = model.network, [_cut(model, caption) for caption in captions]

    def read(texts: list[list[int]], ids_BS: Tensor, images_BCHW: Tensor) -> tuple[Tensor, Tensor]:
        inputs_BT, segments_BT = padded(texts, network.device)
        batch = Batch(inputs_BT, segments_BT.sum(1, keepdim=True) - 1, sources_BS=ids_BS, images_BCHW=images_BCHW)
        hidden_BTD, source_BSD = network(batch, range(network.config.blocks + 1))
        rows = max(len(texts), len(ids_BS))
        state = State(hidden_BTD.expand(rows, -1, -1), source_BSD.expand(rows, -1, -1))
        return network(batch, [network.config.blocks + 1], state).unbind(1)

    _, captions_CP = read(encoded, *next(_pixels(model, paths[:1])))
    for images in _pixels(model, paths):
        yield (read(encoded[:1], *images)[0] @ captions_CP.T).cpu()
