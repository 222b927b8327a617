"""The commands, as a user types them."""

import json
import os
import pty
import re
import subprocess
from contextlib import suppress

import pytest
from support import COMMAND, SHARED_DATA, checkpoints, manyheads, read_metrics, tiny, tiny_arguments

from manyheads.data import dump
from manyheads.train import train


def result(*arguments, **options):
    return json.loads(manyheads(*arguments, "--json", **options).stdout)


@pytest.fixture(scope="module")
def run(dataset, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    train(tiny(dataset, folder))
    return folder


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train decoder model.layerz=2", "did you mean model.layers"),
        ("train decoder model.width=100 model.heads=3", "cannot be divided"),
        ("train decoder data.path=nowhere", "nowhere"),
        ("train decoder", "data.path is not set"),
        ("train decodr", "did you mean decoder"),
        ("train decoder data.path=x model.mixer=nolab:Mine", "no module nolab"),
        ("train gpt2 parallel.tensor=2 --ranks 3", "nearest layouts"),
        ("train decoder data.path=x run.dir=s3://bucket/run", "is a URL"),
        ("train ~nobody-here/x.yaml", "neither a config file nor a preset"),
        ("eval nowhere", "nowhere does not exist"),
        ("generate nowhere --prompt a", "nowhere does not exist"),
        ("generate nowhere", "--prompt TEXT or --input FILE"),
        ("inspect nowhere", "nowhere"),
    ],
)
def test_a_mistake_is_told_briefly_before_torch_loads_or_anything_is_written(tmp_path, command, message):
    done = manyheads(*command.split(), status=2, cwd=tmp_path, env={**os.environ, "PYTHONPROFILEIMPORTTIME": "1"})
    lines = [line for line in done.stderr.splitlines() if not line.startswith("import time:")]
    assert message in "\n".join(lines)
    assert len(lines) <= 5
    assert not re.search(r"\| +torch$", done.stderr, re.MULTILINE)
    assert not list(tmp_path.iterdir())


def test_a_dry_run_lays_out_any_number_of_ranks(tmp_path):
    plan = result("train", "llama-70b", "--dry-run", "--ranks", 512, cwd=tmp_path)
    assert (plan["parameters"], plan["layout"]["data"], plan["config"]["model"]["layers"]) == (70_553_706_496, 16, 80)
    assert [stage["layers"] for stage in plan["stages"]][::3] == [
        ["embedding", "blocks 0-19"],
        ["blocks 61-79", "head"],
    ]
    assert sum(8 * stage["parameters_per_rank"] for stage in plan["stages"]) == pytest.approx(70.55e9, rel=1e-3)
    assert "blocks 0-19" in manyheads("train", "llama-70b", "--dry-run", "--ranks", 512, cwd=tmp_path).stdout
    assert not list(tmp_path.iterdir())


def test_inspect_describes_runs_and_checkpoints(run):
    described = result("inspect", run, "--verify")
    assert (described["state"], described["step"], described["tokens"]) == ("finished", 10, 1050)
    assert described["checkpoints"] == ["step-00000006", "step-00000010"]
    assert result("inspect", checkpoints(run)[0])["kept_as"] == "before decay"


def test_inspect_prints_a_steps_batch(run, dataset):
    corpus = "".join(record["text"] + "|" for record in dump(dataset, "train"))
    texts = [text.replace("<|end of document|>", "|") for text in result("inspect", run, "--step", 3)["texts"]]
    assert [len(text) for text in texts] == [15] * 7
    assert sum(text in corpus for text in texts) >= 6


@pytest.mark.slow
def test_eval_and_generate_read_a_run(run, tmp_path):
    assert result("eval", run)["loss"] == pytest.approx(read_metrics(run)[-1]["valid_loss"])
    (tmp_path / "prompts.txt").write_bytes(b"\xef\xbb\xbfthe cat\r\n\r\na dog\r\nthe cat")
    texts = result("generate", run, "--input", tmp_path / "prompts.txt", "--max-tokens", 8, "--temperature", 0)["texts"]
    assert len(texts) == 3
    assert texts[0] == texts[2] != ""


@pytest.mark.slow
def test_a_log_file_gets_plain_lines_and_no_chatter(dataset, tmp_path):
    keys = "parallel.tensor=2", "parallel.zero=3", "log.seconds=1e-9"
    done = manyheads(
        "train", *tiny_arguments(dataset, tmp_path, *keys), "--json", env={**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    )
    assert json.loads(done.stdout)["step"] == 10
    lines = done.stderr.splitlines()
    assert all(re.fullmatch(r"step \d+/10  loss [\d.]+  [\d,]+ tokens/s.*", line) for line in lines[-10:]), lines
    assert not re.search(r"(?i)warn|deepspeed|megatron|gloo\]|\x1b", done.stderr), done.stderr
    assert (tmp_path / "logs" / "rank-1.log").read_text() == ""


@pytest.mark.slow
def test_a_terminal_gets_a_live_line(dataset, tmp_path):
    ours, theirs = pty.openpty()
    arguments = [*COMMAND, "train", *tiny_arguments(dataset, tmp_path, "train.steps=60"), "--ranks=1"]
    with subprocess.Popen(arguments, stderr=theirs, env={**os.environ, "TERM": "xterm"}) as process:
        os.close(theirs)
        shown = b""
        with suppress(OSError):
            while chunk := os.read(ours, 4096):
                shown += chunk
    os.close(ours)
    assert process.returncode == 0
    assert re.search(rb"\r\x1b\[2Kstep \d+/60  loss [\d.]+  [\d,]+ tokens/s  [\d:]+ left", shown)


@pytest.mark.slow
def test_the_demo_needs_no_data_and_ends_with_a_sample(tmp_path):
    done = manyheads("train", "train.steps=20", "train.batch=8", "eval.tokens=2k", "--ranks=1", cwd=tmp_path)
    assert "\ndef parse(self, " in done.stdout
    assert "manyheads generate runs/demo" in done.stderr
    rows = read_metrics(tmp_path / "runs" / "demo")
    assert rows[-1]["valid_loss"] < rows[0]["loss"] - 1
    assert rows[0].keys() >= {"step", "tokens", "loss", "grad_norm", "lr", "seconds", "tokens_per_s"}


@pytest.mark.slow
@pytest.mark.skipif(not SHARED_DATA.exists(), reason="needs ../shared/data")
def test_a_decoder_learns_english_from_novels(tmp_path):
    novels = SHARED_DATA / "novels"
    inputs = novels / "train-00.jsonl.xz", "--valid", novels / "valid.jsonl.xz"
    manyheads("prepare", *inputs, "--vocab-size", 1024, "--out", tmp_path / "novels")
    keys = "model.layers=2 model.width=64 data.seq_len=64 train.batch=16 train.steps=300 eval.tokens=30k"
    trained = result("train", "decoder", "data.path=novels", *keys.split(), "--ranks=1", cwd=tmp_path)
    # Token frequencies alone give about 2.9 bits per byte.
    assert trained["valid_bits_per_byte"] < 2.4

    (tmp_path / "prompts.txt").write_text("It was\n" * 5)
    texts = result(
        "generate", "runs/decoder", "--input", "prompts.txt", "--max-tokens", 60, "--top-k", 10, cwd=tmp_path
    )["texts"]
    known = set(re.findall("[a-z]+", " ".join(record["text"] for record in dump(tmp_path / "novels", "valid")).lower()))
    words = re.findall("[a-z]+", " ".join(texts).lower())
    assert len(set(words)) > 30
    assert sum(word in known for word in words) > 0.8 * len(words)
