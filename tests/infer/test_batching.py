"""Many prompts at once, against whole forward passes without a cache."""

import random

import pytest
import torch

from manyheads.configs import UserError
from manyheads.data.tokenizer import Bytes
from manyheads.infer import Sampling, batching, products
from manyheads.infer.streaming import pieces_of_text
from manyheads.model import Batch

GREEDY, CONTEXT = Sampling(0), 24
DECODERS = [
    "decoder model.kv_heads=2",
    "decoder model.position=alibi model.kv_heads=2",
    "decoder model.position=sinusoidal",
    "decoder model.position=t5 model.kv_heads=1",
    "decoder model.position=xl",
    "decoder model.window=5",
    "decoder model.position=alibi model.window=4",
    "decoder model.mixer=linear",
    "decoder model.mixer=mylab:RunningMean",
    "decoder model.ffn=mylab:SquaredRelu model.position=sinusoidal",
    "gpt2",
    "mamba",
    "rwkv",
    "jamba model.attention_every=2,1",
]


@pytest.fixture(autouse=True)
def _few_rows(monkeypatch):
    monkeypatch.setitem(batching._MOST_ROWS, "cpu", 3)


def random_prompts(count, longest=30):
    rng = random.Random(0)
    prompts = [rng.choices(range(1, 50), k=rng.randint(1, longest)) for _ in range(count)]
    return prompts, [rng.randint(0, 16) for _ in prompts]


@torch.no_grad()
def greedy(model, ids, limit, context=CONTEXT, source=None):
    seen, new = ids[-context:], []
    while len(new) < limit and not {model.tokenizer.eos_id, *model.ends} & {*new}:
        batch = Batch(torch.tensor([seen]), sources_BS=source and torch.tensor([source]))
        new.append(int(model.network(batch)[0, -1].argmax()))
        seen = [*seen, new[-1]][-(context if len(seen) < context else context // 2) :]
    return new


@pytest.mark.parametrize("settings", DECODERS)
def test_greedy_tokens_are_those_of_whole_passes_over_one_prompt(random_model, settings):
    model, (prompts, limits) = random_model(settings, ends=[7]), random_prompts(10)
    context = 999 if settings in ("mamba", "rwkv") else CONTEXT
    expected = [greedy(model, ids, limit, context) for ids, limit in zip(prompts, limits, strict=True)]
    assert list(model.continue_all(prompts, limits, GREEDY, range(10))) == expected


@pytest.mark.parametrize("settings", ["transformer", "t5", "bart model.decoder_start=3"])
def test_an_encoder_decoder_writes_for_each_source_as_if_it_were_alone(random_model, settings):
    model, (sources, limits) = random_model(settings), random_prompts(8, 20)
    model.prefix = [5] * settings.startswith("bart")
    start = [model.config.model.decoder_start or 0, *model.prefix]
    expected = [greedy(model, start, limit, source=ids) for ids, limit in zip(sources, limits, strict=True)]
    assert list(model.continue_all(sources, limits, GREEDY, range(8))) == expected
    text = " ".join(str(token) for token in greedy(model, start, 9, source=[*model.prefix, 8, 9, 0]) if token)
    assert model.generate("8 9", 9, temperature=0) == text


@pytest.mark.parametrize("sampling", [Sampling(1, None, 1), Sampling(2, 20, 0.6)])
def test_a_sample_depends_only_on_its_own_seed(random_model, sampling):
    model, (prompts, _), seeds = random_model("decoder"), random_prompts(7), range(2**63 - 7, 2**63)
    alone = [next(model.continue_all([ids], 12, sampling, [seed])) for ids, seed in zip(prompts, seeds, strict=True)]
    assert list(model.continue_all(prompts, 12, sampling, seeds)) == alone
    assert list(model.continue_all(prompts, 12, sampling, range(7))) != alone


def test_results_come_before_the_queue_is_read_and_keys_are_allocated_once(random_model):
    model, passes, rooms = random_model("decoder"), [], set()

    def watch(mixer, arguments, _):
        passes.append(len(arguments[0]))
        if (cache := arguments[1].cache).room[0]:
            rooms.add(cache._pairs[mixer][1].data_ptr())

    model.network.blocks["0"].mixer.register_forward_hook(watch)
    results = model.continue_all(random_prompts(40, 12)[0], 6, GREEDY, range(40))
    assert next(results) and len(passes) < 9
    assert len(list(results)) == 39 and max(passes) == 3 and len(rooms) == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_hooks_act_and_new_weights_are_used(random_model, dtype, monkeypatch):
    monkeypatch.setattr(products, "_LEAST_ELEMENTS", 1)
    monkeypatch.setattr(products, "_USES", 12)
    model, prompts, found = random_model("gpt2", dtype=dtype), [[1, 2, 3], [4]], []
    down = model.network.blocks["1"].ffn.down
    for change in lambda: None, lambda: down.weight.data.neg_(), lambda: down.register_forward_hook(lambda *x: -x[2]):
        change()
        found.append(list(model.continue_all(prompts, 14, GREEDY, [0, 1])))
        assert dtype != torch.float32 or found[-1] == [greedy(model, ids, 14) for ids in prompts]
    assert found[0] != found[1] != found[2] and "forward" not in vars(down)


def test_text_streams_in_whole_characters_as_it_is_written(random_model):
    pieces = pieces_of_text(Bytes().decode, [*b"a"], iter("é €b".encode() + b"\xc3"))
    assert list(pieces) == ["é", " ", "€", "b", "\ufffd"]
    model, passes = random_model("decoder"), []
    model.network.register_forward_hook(lambda *_: passes.append(1))
    stream = model.stream("4 5", 9, temperature=0)
    first = next(stream)
    assert len(passes) == 1
    assert first + "".join(stream) == "".join(f" {token}" for token in greedy(model, [0, 4, 5], 9))


def test_a_chat_goes_through_the_template_and_ends_with_the_turn(random_model, monkeypatch):
    model = random_model("decoder model.chat=true data.seq_len=64", Bytes())
    expected = greedy(model, [256, *b"System:\nBe brief\n\nUser:\nHi\n\nAssistant:\n"], 8, 64)
    monkeypatch.setattr(Bytes, "turn_end_id", expected[5])
    answer = bytes(expected[: expected.index(expected[5])]).decode(errors="replace")
    assert model.generate("Hi", 8, temperature=0, system="Be brief") == answer != ""
    assert model.generate("Hi", 3, temperature=0, chat=False) == Bytes().decode(greedy(model, [256, *b"Hi"], 3))


def test_top_k_or_top_p_makes_an_encoder_decoder_sample(random_model):
    model = random_model("transformer")
    for narrowing in {"top_k": 40}, {"top_p": 0.99}:
        texts = [model.generate("3 4", 8, seed=seed, **narrowing) for seed in range(3)]
        assert texts == [model.generate("3 4", 8, seed=seed, temperature=0.8, **narrowing) for seed in range(3)]
        assert len(set(texts)) > 1
        with pytest.raises(UserError, match="does not sample"):
            model.generate("3 4", beams=2, **narrowing)
