import io
import json
import multiprocessing
import pickle
import threading
import time
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from benchmarks.servers import s3_server
from mm_datamodule.errors import ConfigError, DataError
from mm_datamodule.storage import files, servers
from mm_datamodule.storage.listing import glob_remote
from tests.sources.rows import answers, chat, numbered, tar_bytes

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server():
    pytest.importorskip("s3fs")
    pytest.importorskip("moto.server")
    with s3_server() as client_and_traffic:
        yield client_and_traffic


@pytest.fixture
def s3(server):
    """A client of moto's server on loopback, with a bucket named `data`."""
    return server[0]


@pytest.fixture
def asked(server):
    """`asked()` counts the requests of each method since the last call."""
    return lambda: Counter(one.method for one in server[1].take())


def test_rows_and_their_media_are_read_and_an_edit_is_noticed(s3, opened):
    s3.pipe({"data/set/a.jsonl": json.dumps(chat(image="é 1.jpg")).encode(), "data/set/é 1.jpg": b"pixels"})
    source = opened("s3://data/set/a.jsonl")
    with files.open_binary(source.read(0).media[0].source) as image:
        assert image.read() == b"pixels"
    assert source.locate(0) == ("s3://data/set/a.jsonl", 1)
    assert opened("s3://data/set").key == source.key
    s3.pipe("data/set/a.jsonl", json.dumps(chat(answer="B", image="é 1.jpg")).encode())
    assert answers(opened("s3://data/set/*.jsonl")) == ["B"]


def test_parquet_is_read(s3, opened):
    content = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(numbered(0, 3)), content)
    s3.pipe("data/table/0.parquet", content.getvalue())
    assert answers(opened("s3://data/table/")) == ["0", "1", "2"]


def test_shards_are_read_where_they_lie_also_after_a_fork(s3, opened, tmp_path):
    s3.pipe({f"data/shards/{n}.tar": tar_bytes([("a.jpg", bytes(10**5)), ("a.txt", b"%d" % n)]) for n in range(2)})
    source = pickle.loads(pickle.dumps(opened("s3://data/shards/{0..1}.tar")))

    def check():
        assert answers(source) == ["0", "1"]

    check()
    assert sum(path.stat().st_size for path in (tmp_path / "cache").rglob("*") if path.is_file()) < 1000
    worker = multiprocessing.get_context("fork").Process(target=check, daemon=True)
    worker.start()
    worker.join(60)
    assert worker.exitcode == 0


def test_what_is_missing_is_named(s3, opened):
    for path in ("s3://data/none.jsonl", "s3://data/none/*.jsonl", "s3://no-bucket/a.jsonl"):
        with pytest.raises(ConfigError, match=r"does not exist|no file matches"):
            opened(path)
    with pytest.raises(FileNotFoundError):
        files.open_binary("s3://data/none.jpg")


def test_a_connection_that_drops_is_tried_again(s3, monkeypatch):
    from werkzeug.serving import WSGIRequestHandler

    s3.pipe("data/flaky.bin", b"content")
    serve, drops = WSGIRequestHandler.run_wsgi, [1, 1]

    def dropping(handler):
        if handler.command == "GET" and drops and drops.pop():
            handler.wfile.write(b"HTTP/1.1 206 Partial Content\r\nContent-Length: 7\r\n\r\ncon")
            handler.close_connection = True
        else:
            serve(handler)

    monkeypatch.setattr(WSGIRequestHandler, "run_wsgi", dropping)
    monkeypatch.setattr(files, "RETRY_PAUSES", (0, 0))
    with files.open_binary("s3://data/flaky.bin") as file:
        assert file.read() == b"content"
    assert not drops


@pytest.mark.parametrize("words", ["zyxwvutsrqponm", "z"])
def test_a_shard_that_is_overwritten_during_a_run_stops_it(s3, opened, words):
    s3.pipe("data/moving.tar", tar_bytes((f"{word}.txt", word.encode()) for word in "abcdefghijklmn"))
    source = opened("s3://data/moving.tar")
    assert answers(source) == list("abcdefghijklmn")
    s3.pipe("data/moving.tar", tar_bytes((f"{word}.txt", word.encode()) for word in words))
    with pytest.raises(DataError, match=r"moving\.tar was changed while it was in use"):
        source.read(13)


@pytest.mark.parametrize("sent", [b"", b"HTTP/1.1 206 Partial Content\r\nContent-Length: 7\r\n\r\ncon"])
def test_a_frozen_connection_costs_one_time_out_a_try(s3, monkeypatch, sent):
    from werkzeug.serving import WSGIRequestHandler

    s3.pipe("data/frozen.bin", b"content")
    requests, over = [], threading.Event()

    def frozen(handler):
        requests.append(handler.command)
        handler.wfile.write(sent)
        over.wait(60)
        handler.close_connection = True

    monkeypatch.setattr(files, "RETRY_PAUSES", (0,))
    monkeypatch.setattr(servers, "SILENCE_SECONDS", 0.5)
    monkeypatch.setattr(WSGIRequestHandler, "run_wsgi", frozen)
    start = time.monotonic()
    with pytest.raises(DataError, match="in 2 tries"):
        files.open_binary("s3://data/frozen.bin")
    over.set()
    assert requests == ["GET", "GET"]
    assert time.monotonic() - start < 20


def test_bad_credentials_are_fatal(s3, monkeypatch):
    from moto import settings

    s3.pipe("data/secret.bin", b"content")
    monkeypatch.setattr(settings, "INITIAL_NO_AUTH_ACTION_COUNT", 0)
    with pytest.raises(DataError, match="Check the credentials"):
        files.open_binary("s3://data/secret.bin")


@pytest.fixture(scope="module")
def many_shards(server):
    server[0].pipe({f"data/many/{n:02}.tar": tar_bytes([("a.txt", b"%d" % n)]) for n in range(30)})
    return [str(n) for n in range(30)]


@pytest.mark.parametrize("path", ["{00..29}.tar", "*.tar", ""])
def test_shards_are_known_from_the_listing_and_each_is_read_once(many_shards, opened, asked, path):
    asked()
    opened(f"s3://data/many/{path}")
    first, source, later = asked(), opened(f"s3://data/many/{path}"), asked()
    assert first == later + Counter(GET=30)
    assert later == ({"LIST": 1} if path else {"HEAD": 1, "LIST": 2})  # two requests tell that it is a folder
    assert answers(source) == many_shards


def test_a_listing_goes_on_over_pages_and_gaps(many_shards, s3, opened, asked, monkeypatch):
    monkeypatch.setenv("MOTO_S3_DEFAULT_MAX_KEYS", "10")
    asked()
    source = opened("s3://data/many/{{20..29},{00..09}}.tar")
    assert asked() == {"LIST": 2, "GET": 20}
    assert answers(source) == many_shards[20:] + many_shards[:10]
    with pytest.raises(ConfigError, match=r"many/30\.tar does not exist"):
        opened("s3://data/many/{00..31}.tar")


def refuse(monkeypatch, words):
    """Deny the requests whose URL has these words, and return a list that gets each of them."""
    from werkzeug.serving import WSGIRequestHandler

    serve, refused = WSGIRequestHandler.run_wsgi, []

    def refusing(handler):
        if words not in handler.path:
            return serve(handler)
        refused.append(handler.path)
        body = b"<Error><Code>AccessDenied</Code><Message>no</Message></Error>"
        handler.wfile.write(b"HTTP/1.1 403 Forbidden\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))

    monkeypatch.setattr(WSGIRequestHandler, "run_wsgi", refusing)
    return refused


def test_shards_that_may_be_read_but_not_listed_are_the_same_shards(many_shards, opened, monkeypatch):
    listed, refused = opened("s3://data/many/{00..09}.tar"), refuse(monkeypatch, "list-type")
    assert opened("s3://data/many/{00..09}.tar").key == listed.key
    assert len(refused) == 1


@pytest.fixture(scope="module")
def tree(server):
    names = ["a/0.tar", "a/1.txt", "a/.2.tar", "a/x/0.tar", "ab/0.tar", "b/x/é 1.tar", "[b]/0.tar", "0.tar"]
    server[0].pipe({f"data/tree/{name}": b"" for name in names})
    server[0].call_s3("put_object", Bucket="data", Key="tree/a/")  # as the console makes a folder


@pytest.mark.parametrize("pattern", ["*", "a/*", "*/*.tar", "a*/?.t[a]r", "*/x/*", "[[]b]/*", "**/*.tar", "no/*"])
def test_a_glob_finds_what_that_of_s3fs_does(tree, s3, monkeypatch, pattern):
    s3.invalidate_cache()
    found = s3.glob(f"data/tree/{pattern}", detail=True)
    expected = sorted((f"s3://{name}", info["type"] == "directory") for name, info in found.items())
    monkeypatch.setenv("MOTO_S3_DEFAULT_MAX_KEYS", "3")
    assert glob_remote(f"s3://data/tree/{pattern}") == expected


def test_a_folder_whose_listing_fails_is_not_taken_for_empty(tree, monkeypatch):
    refuse(monkeypatch, "prefix=tree%2Fab%2F")
    with pytest.raises(DataError, match="refused"):
        glob_remote("s3://data/tree/*/*.tar")


@pytest.mark.parametrize("content", [b"", b"pixels"])
def test_a_small_file_takes_one_request(s3, asked, content):
    s3.pipe("data/small.jpg", content)
    asked()
    with files.open_binary("s3://data/small.jpg") as file:
        assert file.read() == content
    assert asked() == {"GET": 1} or not content
