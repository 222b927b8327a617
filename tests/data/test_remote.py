import base64
import json
import os
import random
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import fsspec
import numpy as np
import pytest

from manyheads.configs import Failure, UserError
from manyheads.data import Batches, Dataset, Validation, describe, open_corpus, prepare, remote


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        server, path = self.server, self.server.folder / self.path.lstrip("/")
        if server.login and self.headers["Authorization"] != f"Basic {base64.b64encode(server.login).decode()}":
            return self.send_error(401)
        if server.redirect and "?" not in self.path:
            self.send_response(302)
            self.send_header("Location", f"{self.path}?{server.redirect}")
            self.send_header("Content-Length", "0")
            return self.end_headers()
        if server.status or not path.is_file():
            return self.send_error(server.status or 404)
        data, status = path.read_bytes(), 200
        if server.ranges and "Range" in self.headers:
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            if first >= len(data):
                return self.send_error(416)
            data, status = data[first : last + 1], 206
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        if self.command == "GET":
            if server.random.random() < server.drops:
                data, self.close_connection = data[: len(data) // 2], True
                server.dropped += 1
            server.sent.append(len(data) if path.suffix == ".tar" else 0)
            self.wfile.write(data)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 128
    status, ranges, drops, dropped = None, True, 0.0, 0
    login = redirect = None


@pytest.fixture
def server(counting, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(remote, "PAUSES", [0.0] * len(remote.PAUSES))
    with Server(("127.0.0.1", 0), Handler) as server:
        server.folder = Path(counting(150_000, valid=1000, shard_tokens=50_000, out=tmp_path / "served"))
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.random, server.sent = random.Random(0), []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def run(tmp_path):
    """The batches and validation rows of a short run."""

    def rows(path, steps=4, seq_len=256, cache_gib=1.0):
        corpus = open_corpus({str(path): 1}, cache_dir=str(tmp_path / "cache"), cache_gib=cache_gib)
        batches = Batches(corpus, seq_len=seq_len, batch=16, seed=0)
        valid = Validation(corpus.datasets[0], seq_len=seq_len).rows(range(4))
        return np.concatenate([*(batches.rows(step, range(16))[:2] for step in range(steps)), valid[:2]], axis=1)

    return rows


@pytest.mark.parametrize("keys", [("source", "target"), ("prompt", "completion")])
def test_records_from_a_server_are_those_from_the_disk(server, tmp_path, keys):
    records = [dict(zip(keys, (f"{n}" * (n % 7), f"{n}" * (n % 5)), strict=True)) for n in range(500)]
    (source := tmp_path / "a.json").write_text(json.dumps(records))
    prepare([source], server.folder / keys[0], tokenizer="bytes", workers=1)
    far, near = (
        Batches(open_corpus({f"{root}/{keys[0]}": 1}, cache_dir=str(tmp_path / "cache")), seq_len=32, batch=4, seed=0)
        for root in (server.url, server.folder)
    )
    assert all(map(np.array_equal, far.rows(9, range(4)), near.rows(9, range(4))))


def test_a_server_that_drops_connections_part_way_gives_the_same_batches_as_the_disk(server, run):
    server.drops = 0.3
    assert np.array_equal(run(server.url), run(server.folder))
    assert server.dropped > 20
    assert describe(server.url, verify=True) | {"path": 0} == describe(server.folder, verify=True) | {"path": 0}


@pytest.mark.slow
def test_training_from_such_a_server_gives_the_same_run_as_from_disk(server, dataset, tmp_path):
    from support import assert_same_run, manyheads, tiny_arguments

    server.folder, server.drops = dataset, 0.3
    manyheads("train", *tiny_arguments(server.url, tmp_path / "remote", f"data.cache_dir={tmp_path}/cache"))
    manyheads("train", *tiny_arguments(dataset, tmp_path / "local"))
    assert server.dropped > 20
    assert_same_run(tmp_path / "remote", tmp_path / "local", tolerance=1e-6)


def test_only_the_ranges_in_use_are_fetched_and_a_node_fetches_them_once(server, run):
    trained = run(server.url)[0].size * 4
    assert trained * 0.9 < sum(server.sent) < trained * 1.2
    server.sent.clear()
    run(server.url)
    assert sum(server.sent) == 0


def test_a_cache_that_is_small_or_damaged_stays_bounded_and_changes_nothing(server, run, tmp_path):
    expected, cache = run(server.folder), tmp_path / "cache" / "shards.cache"
    for _ in range(2):
        assert np.array_equal(run(server.url, cache_gib=2**-15), expected)
        assert 0 < cache.stat().st_size <= 2**15
        cache.write_bytes(random.Random(0).randbytes(2**16))


def test_a_server_that_ignores_ranges_sends_each_shard_once(server, run):
    server.ranges = False
    assert np.array_equal(run(server.url), run(server.folder))
    assert sum(server.sent) == sum(path.stat().st_size for path in server.folder.glob("*.tar"))


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("problem", ["is missing", "is truncated", "was altered"])
def test_a_damaged_remote_shard_is_named(server, run, problem, ranges):
    server.ranges, shard = ranges, server.folder / "train-00001.tar"
    data = shard.read_bytes()
    shard.unlink()
    if problem != "is missing":
        shard.write_bytes(data[:100_000] if problem == "is truncated" else data.replace(b"\0\0", b"\0\1"))
    with pytest.raises(UserError, match=f"{server.url}/train-00001.tar {problem}"):
        run(server.url)


def test_an_outage_that_lasts_is_a_failure_but_not_the_users_mistake(server, tmp_path):
    batches = Batches(open_corpus({server.url: 1}, cache_dir=str(tmp_path)), seq_len=8, batch=1, seed=0)
    server.status = 503
    with pytest.raises(Failure, match=r"could not read .*train-0000\d\.tar.*503") as failure:
        batches.rows(0, range(1))
    assert failure.value.status == 1


def test_a_wrong_or_forbidden_url_is_the_users_mistake(server):
    with pytest.raises(UserError, match="is not a prepared dataset"):
        open_corpus({f"{server.url}/typo": 1})
    server.status = 403
    with pytest.raises(UserError, match="was denied"):
        open_corpus({server.url: 1})
    with pytest.raises(UserError, match="nosuch"):
        open_corpus({"nosuch://bucket/data": 1})


def test_any_fsspec_file_system_serves_a_dataset(counting, run):
    folder = counting(150_000, valid=1000, shard_tokens=50_000)
    memory = fsspec.filesystem("memory")
    memory.put(f"{folder}/", "/manyheads-test", recursive=True)
    try:
        for url in "memory://manyheads-test", f"file://{folder}":
            assert np.array_equal(run(url), run(folder))
    finally:
        memory.rm("/manyheads-test", recursive=True)


@pytest.mark.parametrize(
    "url", ["http://me:hunter2@{}", "http://hunter2@{}", "http://{}/?sig=hunter2", "ftp://me:hunter2@{}"]
)
def test_a_url_with_a_secret_is_refused_without_being_shown(server, url):
    with pytest.raises(UserError, match="netrc") as refusal:
        open_corpus({url.format(server.url.removeprefix("http://")): 1})
    assert "hunter2" not in str(refusal.value)


def test_a_login_comes_from_netrc(server, run, tmp_path, monkeypatch):
    server.login = b"me:hunter2"
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login me password hunter2\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    assert np.array_equal(run(server.url), run(server.folder))


def test_the_signature_of_a_redirect_is_left_out_of_errors(server):
    server.redirect, server.status = "sig=hunter2", 503
    with pytest.raises(Failure, match="503") as failure:
        open_corpus({server.url: 1})
    assert "hunter2" not in str(failure.value)


def test_a_cache_that_another_user_made_is_refused(server, run, tmp_path, monkeypatch):
    run(server.url)
    other = os.getuid() + 1
    monkeypatch.setattr(os, "getuid", lambda: other)
    with pytest.raises(UserError, match="belongs to another user"):
        run(server.url)


def test_a_tiny_cache_does_not_pass_one_range_off_as_another(server, tmp_path):
    tokens = Dataset(server.url, cache_dir=str(tmp_path), cache_gib=2**-18).splits["train"]
    for start in range(0, 2000, 100):
        for at in start, start + 32_768:  # Their checksums lie exactly one cache apart.
            assert tokens.read([(at, 2)]).tolist() == [at + 1, at + 2]
