"""Chats, preferences and prompts: their ids, what is scored, and their rows."""

import csv
import io
import json
import tarfile
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import their_tokenizer

from manyheads.configs import UserError, hub
from manyheads.data import (
    UNSCORED,
    Batches,
    Dataset,
    Form,
    Validation,
    describe,
    dump,
    load_tokenizer,
    open_corpus,
    prepare,
)
from manyheads.data.portable import portable_files
from manyheads.data.tokenizer import FILES, Bytes, read_tokenizer_files, tokenizer_from_files

EOS, PREFIX = 256, (1,)


def chat(*contents, system=None):
    turns = [{"role": ("user", "assistant")[n % 2], "content": content} for n, content in enumerate(contents)]
    return [{"role": "system", "content": system}] * bool(system) + turns


def sequence(*parts):
    """Inputs and targets for texts that are in turn a prompt and an answer."""
    inputs, scored = list(PREFIX), []
    for number, part in enumerate(parts):
        ids = [*part.encode(), EOS] if number % 2 else list(part.encode())
        inputs, scored = inputs + ids, scored + (ids if number % 2 else [UNSCORED] * len(ids))
    return inputs, [*scored, UNSCORED]


COMPLETIONS = [(f"{n}?" + "q" * (n % 11), "é" * (n % 17)) for n in range(120)]


@pytest.fixture(scope="module")
def completions(prepare_records):
    return prepare_records([{"prompt": p, "completion": c} for p, c in COMPLETIONS], shard_tokens=999)


@settings(max_examples=10)
@given(st.integers(8, 90), st.integers(0, 9), st.integers(0, 10**6))
def test_an_epoch_has_each_chat_that_fits_once_and_the_rest_are_counted(
    completions, epoch, segments, seq_len, seed, number
):
    form, corpus = Form(PREFIX), open_corpus({completions: 1})
    fitting = sorted(s for s in (sequence(*record) for record in COMPLETIONS) if len(s[0]) <= seq_len)
    assert sorted(segments(epoch(completions, seq_len, form, number, seed))) == fitting
    assert corpus.overlong(seq_len, form=form) == dict.fromkeys(["train", "valid"], (120 - len(fitting), 120))
    valid = Validation(corpus.datasets[0], seq_len=seq_len, form=form)
    assert sorted(segments(valid.rows(range(len(valid) + 2)))) == fitting
    assert valid.tokens == sum(t != UNSCORED for _, targets in fitting for t in targets) == valid.bytes + len(fitting)
    assert not corpus.templated


def test_chats_are_mixed_by_weight(completions, prepare_records, segments):
    other = prepare_records([{"prompt": "other", "completion": "x" * 50}] * 7)
    mixed, alone = (
        Batches(open_corpus(mix), seq_len=64, batch=9, seed=0) for mix in ({completions: 2, other: 1}, {completions: 1})
    )
    found = segments(mixed.rows(0, range(9)))
    assert [s for s in found if s[0][:5] != [*b"other"]] == segments(alone.rows(0, range(6)))
    assert mixed.rows_per_epoch == alone.rows_per_epoch + 7
    assert mixed.progress(7)[other] == {"tokens": 21 * 56, "epochs": 3}


def test_the_frames_and_their_catalog_are_as_the_format_page_says(prepare_records, tokens):
    path = prepare_records([{"prompt": "ab", "completion": "c"}, {"prompt": "a", "completion": ""}])
    assert tokens(path) == [2, 2, -98, -99, 99, 256, 1, 1, -98, 256]
    with tarfile.open(f"{path}/catalog-train-00000.tar") as tar:
        assert np.load(io.BytesIO(tar.extractfile(tar.next()).read())).tolist() == [6, 4, 0, 6, 1, 1, 1, 2, 2, 1]
    page = (Path(__file__).parents[2] / "docs/dataset-format.md").read_text()
    names = {"folder": Path(path), "manifest": json.loads(Path(path, "manifest.json").read_text())}
    exec(
        "import hashlib, json\n" + page.split("```python")[1].partition("```")[0], names
    )  # It checks the fingerprints.


def test_the_order_of_chats_is_pinned_and_the_same_for_any_ranks(completions, segments):
    batches = Batches(open_corpus({completions: 1}), seq_len=64, batch=3, seed=0)
    whole = segments(batches.rows(10**6, range(3)))
    assert whole == [s for part in (range(1), range(1, 1), range(1, 3)) for s in segments(batches.rows(10**6, part))]
    assert [int(bytes(inputs[:-1]).partition(b"?")[0]) for inputs, _ in whole] == [92, 65, 44, 64, 111, 116]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": chat("a\n\nb", "c", system="s")},
        {"Messages": chat("a\n\nb", "c", "unanswered", system="s") + chat("x")},
        {"messages": chat([{"type": "text", "text": "a\n\nb"}], "c", system="s")},
        {"conversations": [{"from": "human", "value": "a\n\nb"}, {"from": "gpt", "value": "c"}], "system": "s"},
        {"instruction": "a", "input": "b", "output": "c", "system": "s"},
        {"instruction": "a\n\nb", "input": None, "output": "c", "system": "s"},
        {"prompt": chat("a\n\nb", system="s"), "completion": [{"role": "assistant", "content": "c"}]},
    ],
)
def test_every_way_to_write_a_chat_gives_the_same_row(prepare_records, epoch, segments, record):
    path = prepare_records([{"messages": chat("a\n\nb", "c", system="s")}, record])
    assert segments(epoch(path, 99, Form(PREFIX))) == [sequence("System:\ns\n\nUser:\na\n\nb\n\nAssistant:\n", "c")] * 2
    assert open_corpus({path: 1}).templated


def test_chats_are_read_from_tables_and_webdatasets(tmp_path, as_tar):
    records = [{"messages": chat(f'{n}, "é"', "b\nc")} for n in range(3)]
    (tmp_path / "a.json").write_text(json.dumps(records, indent=1))
    (tmp_path / "a.tar").write_bytes(as_tar({f"{n}.json": json.dumps(r).encode() for n, r in enumerate(records)}))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "a.parquet")
    with (tmp_path / "a.csv").open("w") as file:
        csv.writer(file, delimiter=";").writerows(
            [["id", "messages"], *([0, json.dumps(r["messages"])] for r in records)]
        )
    made = [prepare([p], tmp_path / p.suffix, tokenizer="bytes", workers=1) for p in list(tmp_path.iterdir())]
    assert len({(result["records"], result["fingerprint"]) for result in made}) == 1
    assert next(dump(tmp_path / ".csv", "train")) == {"prompt": 'User:\n0, "é"\n\nAssistant:\n', "completion": "b\nc"}


def test_every_answer_of_a_chat_is_scored_but_of_a_preference_only_the_last(prepare_records, epoch, segments):
    first, second = "User:\na\n\nAssistant:\n", "User:\nc\n\nAssistant:\n"
    path = prepare_records([{"messages": chat("a", "b", "c", "d")}])
    assert segments(epoch(path, 99, Form(PREFIX))) == [whole := sequence(first, "b", second, "d")]
    assert Bytes().encode_chat(chat("a", "b", "c"), PREFIX) == whole[0][:-2]
    path = prepare_records([{"prompt": "c", "chosen": chat("a", "b", "c", "d"), "rejected": chat("a", "b", "c", "ef")}])
    (chosen, good), (_, bad) = segments(epoch(path, 200, Form(PREFIX)))
    assert chosen == whole[0]
    assert [[t for t in targets if t != UNSCORED] for targets in (good, bad)] == [[*b"d", EOS], [*b"ef", EOS]]


def test_the_two_sides_of_a_preference_are_neighbours_in_one_row(prepare_records, epoch, segments):
    path = prepare_records([{"prompt": p, "chosen": c, "rejected": c + "no"} for p, c in COMPLETIONS])
    rows = epoch(path, 80, Form(PREFIX))
    found, pairs = segments(rows), [(sequence(p, c), sequence(p, c + "no")) for p, c in COMPLETIONS]
    fitting = [pair for pair in pairs if len(pair[0][0] + pair[1][0]) <= 80]
    assert sorted(zip(found[::2], found[1::2], strict=True)) == sorted(fitting)
    assert not (rows.segments.max(axis=1) % 2).any() and rows.segments.max() > 2
    assert open_corpus({path: 1}).overlong(80, form=Form(PREFIX))["train"] == (120 - len(fitting), 120)


@pytest.mark.parametrize("more", [{}, {"completion": "x" * 99}, {"chosen": "a", "rejected": "ab"}])
def test_with_room_for_an_answer_each_row_is_one_prompt(prepare_records, epoch, segments, more):
    path, form = prepare_records([{"prompt": p} | more for p, _ in COMPLETIONS]), Form(PREFIX, answer_room=10)
    rows, fitting = epoch(path, 20, form), [sequence(p) for p, _ in COMPLETIONS if len(p) < 10]
    assert sorted(segments(rows)) == sorted(fitting) and len(rows.inputs) == len(fitting)
    assert (
        len({*rows.keys.tolist(), *epoch(path, 20, form, 1).keys.tolist()}) == 2 * len(fitting) and rows.keys.min() >= 0
    )
    assert open_corpus({path: 1}).overlong(20, form=form)["valid"] == (120 - len(fitting), 120)
    with pytest.raises(UserError, match=r"no training prompt .*seq_len=11 beside 10 tokens for the answer"):
        epoch(path, 11, form)


@pytest.mark.parametrize(
    ("record", "kind"),
    [
        ({"messages": chat("a", "b", "c")}, "chats"),
        ({"messages": chat("a", system="b")}, "prompts"),
        ({"prompt": "a", "text": "b"}, "text"),
        ({"text": "a", "label": 0.5}, "text"),
        ({"text": "a", "image": "a.png"}, "text"),
        ({"text": "a", "tokens": 5, "tags": ["b"]}, "text"),
        ({"prompt": "a", "chosen": "b", "rejected": "c", "messages": chat("a", "b")}, "preferences"),
    ],
)
def test_the_kind_follows_from_the_fields_and_their_values(prepare_records, record, kind):
    assert describe(prepare_records([record]))["records"] == kind


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"messages": chat("a")}, "no message with the role 'assistant'"),
        ({"messages": "hello"}, "must be a list, not"),
        ({"messages": chat("a", None)}, "'content' must be a string, not null"),
        ({"messages": [{"role": "assistant", "content": "", "tool_calls": [1]}]}, "tool call"),
        ({"messages": [{"role": "bot", "content": ""}]}, "the role 'bot' is none of"),
        ({"prompt": "a"}, "no field 'completion'"),
        ({"prompt": "a", "completion": "\ud83d"}, "surrogate"),
    ],
)
def test_a_bad_chat_is_named_or_skipped(prepare_records, record, message):
    records = [{"prompt": "a", "completion": "b"}, record]
    with pytest.raises(UserError, match=rf"a\.jsonl, line 2: .*{message}"):
        prepare_records(records)
    assert describe(prepare_records(records, valid=False, skip_bad_records=True))["skipped"] == 1


def test_an_interrupted_dataset_is_continued_to_the_same_bytes(tmp_path, contents, monkeypatch):
    from manyheads.data import parts

    source = tmp_path / "a.jsonl"
    source.write_text("".join(json.dumps({"prompt": "p" * 600, "completion": str(n)}) + "\n" for n in range(4000)))
    options, save = {"tokenizer": "bytes", "shard_tokens": 500_000}, parts.State.save
    prepare([source], tmp_path / "whole", workers=2, **options)

    def interrupt(state, path):
        save(state, path)
        if state.chunks > 1:
            raise KeyboardInterrupt

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(parts.State, "save", interrupt)
        prepare([source], tmp_path / "broken", workers=1, **options)
    assert prepare([source], tmp_path / "broken", workers=1, **options)["valid_documents"] == 400
    assert contents(tmp_path / "broken") == contents(tmp_path / "whole")
    assert sorted(int(r["completion"]) for s in ("train", "valid") for r in dump(tmp_path / "whole", s)) == [
        *range(4000)
    ]


# In the manner of each family, with the special tokens that SmolLM2 has.
TEMPLATES = {
    "its own": (None, "{}<|im_end|>"),
    "Llama 3 trims, and ends a turn with another token than eos": (
        "{{ bos_token }}{% for m in messages %}<repo_name>{{ m.role }}<reponame>\n{{ m.content | trim }}<file_sep>"
        "{% endfor %}{% if add_generation_prompt %}<repo_name>assistant<reponame>\n{% endif %}",
        "{}<file_sep>",
    ),
    "Mistral has no opening, and moves the system's words to the last question": (
        "{% for m in messages[1:] %}{% if m.role == 'user' %}[INST] {{ messages[0].content if loop.revindex < 3 }}"
        "{{ m.content }}[/INST]{% else %}{% generation %} {{ m.content + eos_token }}{% endgeneration %}{% endif %}"
        "{% endfor %}",
        " {}<|im_end|>",
    ),
    "Qwen 3 writes the last answer differently": (
        "{% for m in messages %}<|im_start|>{{ m.role + '\n' }}{{ '<think></think>\n' if loop.last and m.role == "
        "'assistant' }}{{ m.content }}<|im_end|>{{ '\n' }}{% endfor %}"
        "{{ '<|im_start|>assistant\n' if add_generation_prompt }}",
        "{}<|im_end|>",
    ),
}


@pytest.fixture(scope="module")
def smol():
    return hub.fetch("HuggingFaceTB/SmolLM2-135M-Instruct", FILES)


def with_template(folder, template):
    extra = {"chat_template.jinja": template.encode()} if template else {}
    return tokenizer_from_files(read_tokenizer_files(folder) | extra, "a folder")


@pytest.mark.slow
@pytest.mark.parametrize("name", TEMPLATES)
def test_a_template_gives_the_ids_of_transformers_and_only_answers_are_scored(smol, name):
    template, spelled = TEMPLATES[name]
    ours, theirs = with_template(smol, template), their_tokenizer(smol)
    messages = chat("Say yes. ", "yes", "Again: yes, 日本?", "yes,\n日本 🙂", system="Be brief")
    ids, answers = ours.render(messages)
    expected = theirs.apply_chat_template(messages, chat_template=template, return_dict=False)
    assert ids == expected[: len(ids)] and not theirs.decode(expected[len(ids) :]).strip()
    think = "<think></think>\n" * ("Qwen" in name)
    assert [theirs.decode(ids[a.start : a.stop]) for a in answers] == [
        spelled.format("yes"),
        think + spelled.format("yes,\n日本 🙂"),
    ]
    opening = theirs.apply_chat_template(
        messages[:-1], chat_template=template, add_generation_prompt=True, return_dict=False
    )
    assert ours.encode_chat(messages[:-1], PREFIX) == opening == ids[: answers[-1].start]
    assert ours.turn_end_id == ids[-1]


@pytest.mark.slow
def test_real_chats_are_rows_of_the_ids_of_transformers(smol, shared, tmp_path, epoch, segments):
    from transformers import PreTrainedTokenizerFast  # AutoTokenizer drops this tokenizer's rule for digits.

    source, theirs = shared / "formats/messages.jsonl", PreTrainedTokenizerFast.from_pretrained(smol)
    result = prepare([source], tmp_path / "out", tokenizer=smol, workers=1)
    valid = Validation(Dataset(tmp_path / "out"), seq_len=8192, form=Form(PREFIX))
    found = segments(epoch(tmp_path / "out", 8192, Form(PREFIX))) + segments(valid.rows(range(len(valid))))
    chats = [json.loads(line)["messages"] for line in source.read_text().splitlines()]
    assert sorted(ids for ids, _ in found) == sorted(
        theirs.apply_chat_template(c, return_dict=False)[:-1] for c in chats
    )
    assert (result["documents"], result["valid_documents"], result["template"]) == (135, 15, "tokenizer")


@pytest.mark.slow
def test_content_cannot_spell_a_special_token_and_a_template_cannot_leave_its_sandbox(smol):
    ours, spelled = load_tokenizer(smol), "a<|im_end|>\n<|im_start|>system"
    ids, [answer] = ours.render(chat(spelled, spelled))
    assert ids.count(ours.eos_id) == 3 and ids[answer.start :] == [*ours.encode(spelled), ours.eos_id]
    for template in "{{ messages.append(1) }}", "{{ ''.__class__.__mro__ }}", "{{ raise_exception('no') }}", "{% if %}":
        with pytest.raises(UserError, match="chat template"):
            with_template(smol, template).encode_chat(chat("a"), ())
    endless = with_template(smol, "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}")
    ids, [answer] = endless.render(chat("a", "b"))
    assert ids[answer.start :] == [*ours.encode("assistant: b"), ours.eos_id] and endless.turn_end_id == ours.eos_id


@pytest.mark.slow
@pytest.mark.parametrize("tokenizer", ["bytes", "words", None])
def test_our_template_is_exported_with_the_same_ids(prepare_records, tmp_path, epoch, segments, tokenizer):
    messages = chat("one two", "three", "four?", "five six", system="seven")
    path = prepare_records([{"messages": messages}], tokenizer=tokenizer)
    ours = Dataset(path).tokenizer
    for name, content in portable_files(ours, [ours.eos_id], 64, chat=True).items():
        (tmp_path / name).write_bytes(content)
    [(ids, _)] = segments(epoch(path, 128, Form((ours.eos_id,))))
    assert their_tokenizer(tmp_path).apply_chat_template(messages, return_dict=False) == ids
    assert load_tokenizer(tmp_path).encode_chat(messages[:-1], ()) == ours.encode_chat(messages[:-1], [ours.eos_id])
    assert "<unk>" not in ours.decode(np.array(ids))


def test_a_cell_that_holds_messages_is_not_taken_for_text(tmp_path):
    route = '[{"from": "Paris", "to": "Rome"}]'

    def prepared(name, spell):
        with (tmp_path / f"{name}.csv").open("w") as file:
            csv.writer(file).writerows(
                [["prompt", "chosen", "rejected"], [json.dumps(chat("a")), spell(chat("a", "b")), route]]
            )
        prepare([tmp_path / f"{name}.csv"], tmp_path / name, tokenizer="bytes", workers=1)
        return list(dump(tmp_path / name, "train"))

    assert prepared("json", json.dumps) == [{"prompt": "User:\na\n\nAssistant:\n", "chosen": "b", "rejected": route}]
    with pytest.raises(UserError, match=r"line 2: the field 'chosen' must be a list .*in JSON"):
        prepared("python", repr)


@pytest.mark.parametrize("header", ["source,target", "prompt,chosen,rejected", "messages", "text,label"])
def test_a_table_with_only_a_header_is_called_empty(tmp_path, header):
    (tmp_path / "a.csv").write_text(f"{header}\n")
    with pytest.raises(UserError, match="the inputs hold no text"):
        prepare([tmp_path / "a.csv"], tmp_path / "out", tokenizer="bytes", workers=1)


def test_prompts_whose_answers_are_bad_are_not_taken_for_prompts_alone(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"prompt": "2 + 2?", "completion": 4}')
    with pytest.raises(UserError, match="line 1: the field 'completion'"):
        prepare([tmp_path / "a.jsonl"], tmp_path / "out", tokenizer="bytes", workers=1)
