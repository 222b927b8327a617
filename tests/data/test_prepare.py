import fcntl
import json
import logging
import lzma
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
import sentencepiece

from manyheads.configs import UserError
from manyheads.data import describe, finish_parts, holdout, open_corpus, plan_parts, prepare, progress, write_parts

COMMAND = [sys.executable, "-m", "manyheads", "prepare"]
BYTES = {"tokenizer": "bytes", "workers": 1}


@pytest.fixture(scope="module")
def corpus(prose):
    """About 3 MB: several chunks."""
    return prose(300, words=1800)


@pytest.fixture(scope="module")
def sources(tmp_path_factory, corpus, write_jsonl):
    folder = tmp_path_factory.mktemp("sources")
    for number in range(6):
        write_jsonl(folder / f"{number}.jsonl", corpus[50 * number : 50 * (number + 1)])
    return folder


def written_at(folder):
    return {path.name: path.stat().st_mtime_ns for path in folder.glob("train-*.tar")}


@pytest.mark.slow
def test_the_bytes_are_the_same_for_any_workers_and_for_parts_on_several_machines(tmp_path, sources, contents):
    options = {"vocab_size": 600, "shard_tokens": 100_000}
    for workers in 1, 2, 5:
        prepare([sources], tmp_path / f"{workers}", workers=workers, **options)
    assert plan_parts([sources], tmp_path / "array", **options) == 3
    write_parts(tmp_path / "array", 1, 2)
    with pytest.raises(UserError, match=r"train-00000 .* is unfinished"):
        finish_parts(tmp_path / "array")
    write_parts(tmp_path / "array", 0, 2)
    assert finish_parts(tmp_path / "array")["shards"] > 6
    assert contents(tmp_path / "1") == contents(tmp_path / "2") == contents(tmp_path / "5")
    assert contents(tmp_path / "1") == contents(tmp_path / "array")


@pytest.mark.parametrize("remedy", ["fix", "skip", "edit an earlier line too"])
def test_a_bad_record_keeps_finished_shards_and_a_rerun_goes_on(tmp_path, corpus, write_jsonl, contents, remedy):
    source, out, options = tmp_path / "in.jsonl", tmp_path / "out", BYTES | {"shard_tokens": 300_000}
    write_jsonl(source, [*corpus[:280], None, *corpus[280:]])
    with pytest.raises(UserError, match=r"in\.jsonl, line 281: .*null"):
        prepare([source], out, **options)
    with pytest.raises(UserError, match="is unfinished"):
        open_corpus({str(out): 1})
    with pytest.raises(UserError, match="finished shards of a dataset with other inputs or options"):
        prepare([source], out, **options | {"tokenizer": "words"})
    finished = written_at(out)
    assert len(finished) >= 5

    if remedy != "skip":
        write_jsonl(source, corpus if remedy == "fix" else ["new", *corpus[1:]])
    options["skip_bad_records"] = remedy == "skip"
    assert prepare([source], out, **options)["skipped"] == (remedy == "skip")
    assert (finished.items() <= written_at(out).items()) == (remedy in ("fix", "skip"))
    prepare([source], tmp_path / "unbroken", **options)
    assert contents(out) == contents(tmp_path / "unbroken")


def test_a_broken_file_may_be_left_out_but_other_files_make_another_dataset(tmp_path, sources, contents):
    good, out, options = sorted(sources.iterdir()), tmp_path / "out", BYTES | {"shard_tokens": 100_000}
    (tmp_path / "broken.jsonl.gz").write_text("not gzip")
    with pytest.raises(UserError, match=r"cannot read .*broken\.jsonl\.gz"):
        prepare([*good[:4], tmp_path / "broken.jsonl.gz"], out, **options)
    with pytest.raises(UserError, match="other inputs"):
        prepare(good, out, **options)
    first = written_at(out)["train-00000-00000.tar"]
    for folder in out, tmp_path / "unbroken":
        prepare(good[:4], folder, **options)
    assert written_at(out)["train-00000-00000.tar"] == first
    assert contents(out) == contents(tmp_path / "unbroken")


def test_kept_plus_skipped_equals_read(tmp_path, prepare_all, texts, caplog):
    (tmp_path / "a.jsonl").write_bytes(b'{"text": "a"}\nnope\n{"text": ""}\n{"text": "\xff"}\n\n{"text": "b"}')
    (tmp_path / "b.csv").write_text("id,text\n1,c\n2,d,e\n")
    (tmp_path / "c.txt").write_bytes(b"\xff")
    out = prepare_all(tmp_path, skip_bad_records=True)
    assert texts(out) == ["a", "", "b", "c"]
    assert describe(out)["skipped"] == 4
    assert "a.jsonl, line 2" in caplog.text and "skipped 4 bad records" in caplog.text


def test_a_mistake_that_wrote_no_shard_leaves_the_folder_free_for_the_right_command(tmp_path):
    source, out = tmp_path / "in.jsonl", tmp_path / "out"
    source.write_text('{"body": "text"}\n')
    with pytest.raises(UserError, match="the fields are 'body'"):
        prepare([source], out, **BYTES)
    with pytest.raises(UserError, match="no text: all 1 records were bad"):
        prepare([source], out, skip_bad_records=True, **BYTES)
    assert prepare([source], out, text_key="body", workers=1)["documents"] == 1
    assert not (out / "vocabulary.json").exists()


def test_a_finished_dataset_is_left_alone_and_never_overwritten(tmp_path, write_jsonl, prose, contents):
    source, out = write_jsonl(tmp_path / "in.jsonl", prose(20)), tmp_path / "out"
    result = prepare([source], out, **BYTES)
    before = contents(out), written_at(out)
    assert prepare([source], out, tokenizer="bytes", workers=2) == result == describe(out)
    with pytest.raises(UserError, match="other inputs or options"):
        prepare([source], out, tokenizer="words")
    write_jsonl(source, prose(21))
    with pytest.raises(UserError, match="inputs have changed"):
        prepare([source], out, **BYTES)
    assert (contents(out), written_at(out)) == before
    with pytest.raises(UserError, match="already holds other files"):
        prepare([source], tmp_path, **BYTES)


def test_a_second_command_does_not_disturb_one_that_is_writing(tmp_path, sources):
    plan_parts([sources], tmp_path, **BYTES)
    with (tmp_path / "unfinished.manyheads" / "train-00000.held").open("ab") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        for action in lambda: prepare([sources], tmp_path, **BYTES), lambda: write_parts(tmp_path):
            with pytest.raises(UserError, match="another `manyheads prepare` is writing"):
                action()


@pytest.mark.parametrize("count", [2, 3, 30, 1000])
def test_whole_documents_are_held_out(tmp_path, write_jsonl, prose, texts, count):
    documents, out = prose(count), tmp_path / "out"
    result = prepare([write_jsonl(tmp_path / "in.jsonl", documents)], out, **BYTES, shard_tokens=50_000)
    train, valid = texts(out), texts(out, "valid")
    assert valid and train == [text for text in documents if text not in valid]
    assert (result["documents"], result["valid_documents"]) == (len(train), count - len(train))
    assert result["valid_bytes"] == len("".join(valid).encode()) == result["valid_tokens"] - len(valid)
    assert result["bytes"] == len("".join(train).encode()) == result["tokens"] - len(train)
    if count == 1000:
        assert 15 <= len(valid) <= 25 and documents.index(valid[-1]) > 900


def test_the_validation_split_is_capped_and_spread_over_all_parts(tmp_path, sources, corpus, texts, monkeypatch):
    monkeypatch.setattr(holdout, "CAP", 45_000)
    result = prepare([sources], tmp_path, **BYTES, shard_tokens=100_000)
    assert 0 < result["valid_tokens"] <= 45_000 < 0.02 * result["tokens"]
    assert {corpus.index(text) // 100 for text in texts(tmp_path, "valid")} == {0, 1, 2}


@pytest.mark.parametrize("line", ["A line of a book, naïve as it is.\r\n", "天下大势"])
def test_a_single_file_has_its_tail_held_out(tmp_path, texts, line):
    text, out = line * (5_000_000 // len(line.encode())), tmp_path / "out"
    (tmp_path / "book.txt").write_bytes(text.encode())
    result = prepare([tmp_path / "book.txt"], out, **BYTES, shard_tokens=2_460_000)
    [head], [tail] = texts(out), texts(out, "valid")
    assert head + tail == text and 0.019 < len(tail) / len(text) < 0.021
    assert head.endswith("\n") or "\n" not in text
    assert (result["documents"], result["bytes"]) == (1, len(head.encode()))
    assert len(list(out.glob("*.tar"))) == result["shards"] == 3


def test_a_file_given_to_valid_is_not_trained_on_though_its_folder_is(tmp_path, write_jsonl, texts):
    write_jsonl(tmp_path / "in" / "train.jsonl", ["a", "b"])
    prepare([tmp_path / "in"], tmp_path / "out", valid=[write_jsonl(tmp_path / "in" / "dev.jsonl", ["c"])], **BYTES)
    assert (texts(tmp_path / "out"), texts(tmp_path / "out", "valid")) == (["a", "b"], ["c"])


def test_progress_is_logged_as_plain_lines(tmp_path, sources, caplog, monkeypatch):
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0)
    with caplog.at_level(logging.INFO, "manyheads"):
        prepare([sources], tmp_path, **BYTES)
    assert len([line for line in caplog.messages if line.startswith("tokenizing: ") and "MB/s" in line]) >= 4


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_a_killed_command_leaves_no_worker_and_continues_to_the_same_bytes(
    tmp_path, corpus, write_jsonl, contents, stop
):
    source, out = write_jsonl(tmp_path / "in.jsonl", corpus * 10), tmp_path / "out"
    arguments = [*COMMAND, source, "--tokenizer", "words", "--shard-tokens", "200000", "--workers", "2", "--out"]
    process = psutil.Popen([*arguments, out], stderr=subprocess.PIPE, text=True)
    while not (out / "unfinished.manyheads" / "train-00000.progress").exists():
        assert process.poll() is None
        time.sleep(0.005)
    workers = process.children()
    process.send_signal(stop)
    assert "Traceback" not in process.communicate()[1]
    deadline = time.monotonic() + 10
    while any(worker.is_running() and worker.status() != psutil.STATUS_ZOMBIE for worker in workers):
        assert time.monotonic() < deadline
    assert len(workers) == 2 and not (out / "manifest.json").exists()

    first = (out / "train-00000-00000.tar").stat().st_mtime_ns
    for folder in out, tmp_path / "unbroken":
        subprocess.run([*arguments, folder], check=True)
    assert (out / "train-00000-00000.tar").stat().st_mtime_ns == first
    assert contents(out) == contents(tmp_path / "unbroken")


@pytest.mark.slow
def test_the_command_prints_one_json_object_and_runs_in_stages(tmp_path, sources, contents):
    def run(*arguments, status=0):
        done = subprocess.run([*COMMAND, *arguments, "--json"], capture_output=True, text=True, cwd=tmp_path)
        assert done.returncode == status and "Traceback" not in done.stderr
        return done.stderr if status else json.loads(done.stdout)

    assert run(sources, "--out", "shared", "--tokenizer-only", "--vocab-size", "700")["vocab_size"] == 700
    request = f"{sources}{os.sep}*.jsonl", "--tokenizer", "shared", "--shard-tokens", "100000", "--out"
    whole = run(*request, "whole")
    assert whole["documents"] + whole["valid_documents"] == 300 and whole["vocab_size"] == 700
    assert run(*request, "staged", "--plan")["parts"] == 3
    for task in "1/2", "0/2":
        run("--out", "staged", "--task", task)
    assert run("--out", "staged", "--finish") == whole | {"path": "staged"}
    assert contents(tmp_path / "staged") == contents(tmp_path / "whole")
    assert "typo.txt does not exist" in run("typo.txt", "--out", "other", status=2)


@pytest.mark.slow
def test_the_novels_come_back_exactly_with_the_ids_of_whole_books(shared, tmp_path, texts, tokens):
    def books(*paths):
        return [json.loads(line)["text"] for path in paths for line in lzma.open(path)]

    valid = shared / "novels" / "valid.jsonl.xz"
    result = prepare([shared / "novels"], tmp_path, valid=[valid])
    assert (result["documents"], result["bytes"], result["vocab_size"]) == (118, 81_626_794, 8192)
    assert texts(tmp_path) == books(*sorted((shared / "novels").glob("train-*")))
    library = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model"), add_eos=True)
    assert tokens(tmp_path, "valid") == [number for book in books(valid) for number in library.Encode(book)]
