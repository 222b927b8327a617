"""An encoder-decoder that has learnt to spell words backwards: searching, scoring, averaging and drawing."""

import itertools
import json

import numpy as np
import pytest
import torch
from networks import random_network
from support import TRANSFORMER, checkpoints, manyheads, need_devices, read_tensors, tiny

from manyheads.checkpoint.average import average_checkpoints
from manyheads.configs import UserError
from manyheads.data import dump, prepare
from manyheads.infer import load
from manyheads.infer.beams import beam_search
from manyheads.infer.decoding import Decoding
from manyheads.infer.maps import attention_maps, draw_maps
from manyheads.launch import evaluate_on_ranks
from manyheads.model import Batch
from manyheads.train import evaluate, train
from manyheads.train.inspection import batch_text


@pytest.fixture(scope="module")
def run(pairs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("translator")
    keys = "model.layers=1 train.steps=300 train.batch=24 optim.clip=1 optim.schedule=wsd model.init=xavier"
    train(tiny(pairs, folder, *TRANSFORMER.split(), *keys.split(), "checkpoint.every=10", "checkpoint.keep=3"))
    return folder


def log_probability(network, source, tokens):
    sources = None if source is None else torch.tensor([source])
    with torch.no_grad():
        logits = network(Batch(torch.tensor([[0, *tokens[:-1]]]), sources_BS=sources))[0, :, :4]
    return float(logits.log_softmax(1)[range(len(tokens)), tokens].sum())


@pytest.mark.parametrize("alpha", [0, 0.6, 4])
@pytest.mark.parametrize("preset", ["transformer", "decoder"])
def test_enough_beams_find_the_best_of_all_sequences(preset, alpha):
    network, limits = random_network(preset=preset).eval(), [4, 2, 3]
    sources = [[1, 2, 3, 0], [7, 0], [9, 9, 0]] if preset == "transformer" else None
    found = beam_search(Decoding(network, 99, sources), torch.zeros(3, 1, dtype=int), limits, 200, alpha, [0], 4)
    for index, limit in enumerate(limits):
        bodies = (body for length in range(limit + 1) for body in itertools.product((1, 2, 3), repeat=length))
        sequences = [[*body, 0][:limit] for body in bodies]
        source = sources and sources[index]
        best = max(sequences, key=lambda ids: log_probability(network, source, ids) / ((5 + len(ids)) / 6) ** alpha)
        assert found[index] == [token for token in best if token]


def test_one_beam_is_greedy_and_a_batch_is_its_sentences_one_by_one(run):
    model, prompts = load(run), ["abc", "e", "", "ddcba", "hello, world", "ab"]
    greedy = [model.generate(prompt, temperature=1, top_k=1) for prompt in prompts]
    assert list(model.generate_each(prompts, temperature=0)) == greedy
    assert list(model.generate_each(prompts)) == [model.generate(prompt, beams=4) for prompt in prompts]
    assert greedy[:3] == ["C B A.", "E.", ""]


def test_bleu_is_sacrebleus_of_what_generate_gives(run, pairs):
    import sacrebleu

    records = list(dump(pairs, "valid"))
    texts = list(load(run).generate_each([record["source"] for record in records]))
    result = evaluate(run)
    assert result["bleu"] == sacrebleu.corpus_bleu(texts, [[record["target"] for record in records]]).score > 60
    assert result["bleu_signature"].startswith("nrefs:1|case:mixed|eff:no|tok:13a|smooth:exp|version:")
    assert result["tokens"] == sum(len(record["target"]) + 1 for record in records)


def test_pairs_that_fit_no_row_are_counted_and_still_translated(run, pairs, caplog):
    result, records = evaluate(run, ["data.seq_len=9", "data.source_len=9"]), list(dump(pairs, "valid"))
    long = sum(len(record["target"]) >= 9 for record in records)
    assert (result["overlong"], result["bleu"]) == (long, evaluate(run)["bleu"])
    assert f"{long} of {len(records)} valid pairs are longer than" in caplog.text


def test_sources_past_the_learned_positions_are_counted_and_a_split_of_only_long_pairs_is_named(pairs, tmp_path):
    train(tiny(pairs, tmp_path, "transformer", "model.position=learned", "data.seq_len=5", "train.steps=1"))
    result = evaluate(tmp_path)
    assert result["pairs"] == 23 > result["overlong"] > 0
    (tmp_path / "long.jsonl").write_text('{"source": "abcde", "target": "E D C B A."}')
    prepare([], tmp_path / "long", valid=[tmp_path / "long.jsonl"], tokenizer="bytes", workers=1)
    with pytest.raises(UserError, match="no validation pair that fits a row"):
        evaluate(tmp_path, {"data.path": tmp_path / "long"})


def test_a_search_leaves_out_tokens_for_which_the_model_has_no_rows():
    network, starts = random_network().eval(), torch.zeros(1, 1, dtype=int)
    sizes = network.config.vocab_size, 10**4
    exact, larger = (beam_search(Decoding(network, 99), starts, [5], 3, 0.6, [0], size) for size in sizes)
    assert exact == larger


def test_a_model_and_data_of_different_kinds_are_refused(pairs, dataset, tmp_path):
    with pytest.raises(UserError, match="need an encoder-decoder"):
        train(tiny(pairs, tmp_path))
    with pytest.raises(UserError, match="holds plain text"):
        train(tiny(dataset, tmp_path, "transformer"))


def test_a_steps_batch_shows_both_sides(run):
    for pair in "<|end of document|>".join(batch_text(run, 3)).split("<|end of document|>"):
        source, target = pair.split("<|target|>")
        assert target == " ".join(source[::-1].upper()) + "."


def test_an_average_is_the_mean_of_the_weights_and_works_as_a_model(run, tmp_path, monkeypatch):
    monkeypatch.setattr("manyheads.checkpoint.average._FILE_ELEMENTS", 9000)
    assert average_checkpoints(checkpoints(run)[-3:], tmp_path / "mean") == [280, 290, 300]
    parts = [read_tensors(folder) for folder in checkpoints(run)[-3:]]
    torch.testing.assert_close(read_tensors(tmp_path / "mean"), {n: sum(p[n] for p in parts) / 3 for n in parts[0]})
    assert load(tmp_path / "mean").generate("abc") == "C B A."
    with pytest.raises(UserError, match="exists"):
        average_checkpoints(checkpoints(run), tmp_path / "mean")


def test_maps_hold_each_attentions_weights_with_their_tokens(run):
    model = load(run)
    encoder, decoder, cross = attention_maps(model, "abc")
    assert [encoder.kind, decoder.kind, cross.kind] == ["encoder", "decoder", "cross"]
    assert (cross.queries, cross.keys) == (["<eos>", *"C B A."], [*"abc", "<eos>"])
    assert cross.weights_HTS.sum(2) == pytest.approx(np.ones((4, 7)), abs=1e-5)
    assert not np.triu(decoder.weights_HTS, 1).any()

    seen, mixer = [], model.network.encoder["0"].mixer
    mixer.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[0][0]))
    attention_maps(model, "abc", target="X")
    q, k = ((seen[0] @ linear.weight.detach().T)[:, 8:16] for linear in (mixer.q, mixer.k))
    assert encoder.weights_HTS[1] == pytest.approx((q @ k.T / 8**0.5).softmax(1).numpy(), abs=1e-5)


def test_tokens_are_drawn_as_plain_text(run, tmp_path):
    maps = attention_maps(load(run), "a", target="b")
    draw_maps([one._replace(keys=["$\\oops$", "\n<b>"]) for one in maps], tmp_path / "maps.svg", heads=[0])
    assert "$\\oops$" in (tmp_path / "maps.svg").read_text()
    with pytest.raises(UserError, match="no head 4; they are numbered from 0 to 3"):
        draw_maps(maps, tmp_path / "maps.svg", heads=[4])


@pytest.mark.slow
def test_the_commands_average_translate_line_by_line_and_draw(run, tmp_path):
    manyheads("average", run, "--last", 2, "--out", tmp_path / "mean")
    (tmp_path / "in.txt").write_bytes(b"abc\r\n\r\ne\r\n")
    done = manyheads("generate", tmp_path / "mean", "--input", tmp_path / "in.txt", "--beams", 3, "--json")
    assert json.loads(done.stdout) == {"texts": ["C B A.", "", "E."]}
    manyheads("attention", run, "--prompt", "abc", "--out", tmp_path / "maps.png")
    assert (tmp_path / "maps.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_the_scores_do_not_depend_on_the_ranks(run):
    need_devices(2)
    shared, alone = evaluate_on_ranks(run, [], 2), evaluate(run)
    assert shared.pop("bleu_signature") == alone.pop("bleu_signature")
    assert shared == pytest.approx(alone, rel=1e-5)
