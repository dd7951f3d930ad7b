import gzip
import io
import os
import random
import threading
import time
import traceback
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import Mock

import fsspec
import pytest

from benchmarks.servers import web_server
from mm_datamodule.errors import DataError
from mm_datamodule.mixture.spec import DatasetSpec
from mm_datamodule.sources import open_source
from mm_datamodule.storage import files, servers
from mm_datamodule.storage.files import open_binary, write_atomically
from mm_datamodule.types.text import redacted
from tests.sources.rows import answers, tar_bytes

CONTENT = random.Random(0).randbytes(600_000)


class Handler(BaseHTTPRequestHandler):
    """Serves `server.content`, after `server.faults`: a status, "drop", "freeze", or "cut" or "stall" in the body."""

    def do_GET(self):
        fault = self.server.faults.pop(0) if self.server.faults else None
        if fault == "drop":
            return
        if fault == "freeze":
            return self.server.over.wait(60)
        if isinstance(fault, int):
            return self.send_error(fault)
        body = content = gzip.compress(self.server.content) if self.server.packs else self.server.content
        if ranged := self.server.ranges and self.headers["Range"]:
            first, last = map(int, ranged.removeprefix("bytes=").split("-"))
            if first >= len(content):
                return self.send_error(416)
            body = content[first : last + 1]
        self.send_response(206 if ranged else 200)
        if ranged:
            self.send_header("Content-Range", f"bytes {first}-{first + len(body) - 1}/{len(content)}")
        if self.server.packs:
            self.send_header("Content-Encoding", "gzip")
        if self.server.tells_length:
            self.send_header("Content-Length", str(len(body)))
        if self.server.tag:
            self.send_header(self.server.tag, f'"{zlib.crc32(content)}"')
        self.end_headers()
        if self.command == "GET":
            for at in range(0, 10 if fault in ("cut", "stall") else len(body), step := 10 if fault else 2**20):
                self.wfile.write(body[at : at + step])
                time.sleep(0.1 if fault == "trickle" else 0)
        if fault == "stall":
            self.server.over.wait(60)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    pytest.importorskip("aiohttp")
    monkeypatch.setattr(files, "RETRY_PAUSES", (0, 0, 0))
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.faults, server.ranges, server.url = [], True, f"http://127.0.0.1:{server.server_port}/a.bin"
        server.content, server.tag, server.over = CONTENT, None, threading.Event()
        server.packs, server.tells_length = False, True
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.over.set()
        server.shutdown()


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize(("packs", "tells_length"), [(False, True), (True, True), (False, False)])
def test_a_url_reads_and_seeks_like_a_file(server, ranges, packs, tells_length):
    server.ranges, server.packs, server.tells_length = ranges, packs, tells_length
    with open_binary(server.url) as file:
        assert file.read(10) == CONTENT[:10]
        file.seek(-5, os.SEEK_END)
        assert (file.read(99), file.read(1), file.tell()) == (CONTENT[-5:], b"", len(CONTENT))
        file.seek(7)
        assert file.read() == CONTENT[7:]


def test_any_reads_give_what_they_do_in_memory_and_a_pass_takes_few_requests(tmp_path):
    pytest.importorskip("aiohttp")
    draw = random.Random(0)
    (tmp_path / "a").write_bytes(content := draw.randbytes(12 * 2**20))
    with web_server(tmp_path) as traffic, open_binary(f"{traffic.url}/a") as file:
        assert b"".join(iter(lambda: file.read(50_000), b"")) == content
        assert len(served := traffic.take()) <= 7
        assert sum(one.size for one in served) == len(content)
        expected = io.BytesIO(content)
        for _ in range(100):
            place = draw.choice([expected.tell(), expected.tell() + 70_000, 200_000, draw.randrange(len(content))])
            size = draw.choice([0, 1, 100_000, 700_000])
            assert (file.seek(place), file.read(size)) == (expected.seek(place), expected.read(size))


@pytest.mark.parametrize("fault", ["drop", "cut", 503])
def test_a_failed_request_is_tried_again(server, fault):
    server.faults = [fault] * 2
    with open_binary(server.url) as file:
        start = file.read(10)
        server.faults = [fault] * 3
        assert start + file.read() == CONTENT
    assert not server.faults


@pytest.mark.parametrize("fault", ["drop", 503])
def test_a_server_that_stays_down_is_fatal_and_not_a_missing_file(server, fault):
    with open_binary(server.url) as file:
        server.faults = [fault] * 99
        with pytest.raises(DataError, match="in 4 tries"):
            file.read()
    with pytest.raises(DataError, match="in 4 tries"):
        open_binary(server.url)


@pytest.mark.parametrize("fault", ["freeze", "stall"])
def test_a_silent_connection_is_given_up_and_tried_again(server, monkeypatch, fault):
    monkeypatch.setattr(servers, "SILENCE_SECONDS", 0.5)
    start, server.faults = time.monotonic(), [fault]
    with open_binary(server.url) as file:
        server.faults = [fault]
        assert file.read() == CONTENT
    assert not server.faults
    assert time.monotonic() - start < 20


def test_a_slow_connection_is_not_taken_for_a_frozen_one(server, monkeypatch):
    monkeypatch.setattr(servers, "SILENCE_SECONDS", 1)
    monkeypatch.setattr(files, "RETRY_PAUSES", (0,))
    server.content, server.faults = CONTENT[:150], ["trickle", 404]
    with open_binary(server.url) as file:
        assert file.read() == CONTENT[:150]


def test_any_other_protocol_has_a_deadline(monkeypatch):
    monkeypatch.setattr(servers, "DEADLINE_SECONDS", 0.01)
    monkeypatch.setattr(files, "_GIVE_UP_SECONDS", 0)
    over = threading.Event()
    with pytest.raises(DataError, match=r"in 2 tries \(TimeoutError"):
        files.ask_server("memory://a", lambda filesystem, path: over.wait(60))
    over.set()


def shard(words):
    return tar_bytes((f"{number}.txt", word.encode()) for number, word in enumerate(words))


@pytest.mark.parametrize("tag", ["ETag", "Last-Modified", None])
@pytest.mark.parametrize("words", ["zyxwvutsrqponm", "z"])
def test_an_overwritten_shard_is_never_read_at_the_old_offsets(server, tmp_path, tag, words):
    server.content, server.tag = shard("abcdefghijklmn"), tag
    spec = DatasetSpec(name="a", path=server.url.replace(".bin", ".tar"))
    source = open_source(spec, tmp_path)
    assert answers(source) == list("abcdefghijklmn")
    server.content = shard(words)
    if tag is None:  # nothing would tell of a change, so a copy is read
        assert answers(source) == list("abcdefghijklmn")
    else:
        with pytest.raises(DataError, match="changed while it was in use"):
            source.read(13)
    assert answers(open_source(spec, tmp_path)) == list(words)


def test_an_open_file_of_any_protocol_stops_once_it_is_overwritten(tmp_path):
    memory = fsspec.filesystem("memory")
    memory.pipe(f"{tmp_path}/a", CONTENT)
    with open_binary(f"memory://{tmp_path}/a") as file:
        assert file.read(10) == CONTENT[:10]
        memory.pipe(f"{tmp_path}/a", CONTENT[::-1])
        with pytest.raises(DataError, match="changed while it was in use"):
            file.read()
    memory.rm(f"{tmp_path}/a")


@pytest.mark.parametrize(("status", "error"), [(404, FileNotFoundError), (410, FileNotFoundError), (403, DataError)])
def test_a_final_answer_is_not_asked_for_again(server, status, error):
    server.faults = [status]
    with pytest.raises(error, match=r"a\.bin"):
        open_binary(server.url)


def test_a_programming_error_is_raised_at_once(monkeypatch):
    monkeypatch.setattr(files, "RETRY_PAUSES", (0, 0, 0))
    calls = []
    with pytest.raises(AttributeError, match="no_such_method"):
        files.ask_server("memory://a", lambda filesystem, path: calls.append(path) or filesystem.no_such_method())
    assert len(calls) == 1


def test_a_missing_extra_says_what_to_install(monkeypatch):
    def not_installed(url, **options):
        raise ImportError("Install s3fs to access S3")

    monkeypatch.setattr("fsspec.core.url_to_fs", not_installed)
    with pytest.raises(DataError, match=r"mm-datamodule\[s3\]"):
        open_binary("s3://bucket/a.jpg")


def test_a_failed_write_keeps_the_old_file_and_leaves_nothing_else(tmp_path):
    path = tmp_path / "new" / "file"
    with write_atomically(path) as file:
        file.write(b"old")
        assert not path.exists()
    with pytest.raises(KeyboardInterrupt), write_atomically(path) as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert [(each, each.read_bytes()) for each in path.parent.iterdir()] == [(path, b"old")]


def test_a_failure_shows_no_secret_even_in_its_traceback(server):
    url = server.url.replace("://", "://me:SECRET@") + "?sig=SECRET"
    for status in (403, 404, 503):
        server.faults = [status] * 9
        with pytest.raises((DataError, FileNotFoundError), match=r"a\.bin") as caught:
            open_binary(url)
        assert "SECRET" not in "".join(traceback.format_exception(caught.value))


def test_a_renewed_signature_is_the_same_data(server, tmp_path):
    server.content, server.tag, url = shard("ab"), "ETag", server.url.replace(".bin", ".tar")
    signed = [url.replace("://", f"://me:{secret}@") + f"?Signature=a/{secret}" for secret in ("one", "two")]
    first, second = (open_source(DatasetSpec(name="a", path=path), tmp_path) for path in signed)
    assert (first.key, first.locate(1), answers(second)) == (second.key, (url, 2), ["a", "b"])


def test_a_url_from_a_saved_config_is_not_asked_for(server):
    with pytest.raises(DataError, match="Give the whole URL"):
        open_binary(redacted(f"{server.url}?revision=first"))


def test_requests_go_through_the_proxy_that_the_environment_names(server, tmp_path, monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", server.url.removesuffix("/a.bin"))
    with web_server(tmp_path) as origin, open_binary(f"{origin.url}/only-the-proxy-has-this") as file:
        assert (file.read(), origin.take()) == (CONTENT, [])


class GcsError(Exception):
    code = 401


@pytest.mark.parametrize("error", [OSError("Forbidden: b/bucket/o/a\nNo access."), GcsError("Anonymous caller, 401")])
def test_a_refusal_as_gcsfs_raises_it_is_not_asked_for_again(error):
    request = Mock(side_effect=error)
    with pytest.raises(DataError, match="Check the credentials"):
        files.ask_server("memory://a", request)
    assert request.call_count == 1
