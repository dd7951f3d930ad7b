"""`hf://`, through the real client and a server on loopback that answers as the Hub does."""

import json
import threading
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import fsspec
import pytest
from huggingface_hub import HfFileSystem

from mm_datamodule.errors import DataError
from mm_datamodule.mixture.spec import DatasetSpec
from mm_datamodule.sources import open_source
from mm_datamodule.storage.files import open_binary
from tests.sources.rows import answers, tar_bytes

REPOSITORY = "hf://datasets/me/set"


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        files, path = self.server.files, unquote(urlsplit(self.path).path)
        if self.server.refuses:
            return self.answer(401)
        if path.startswith("/bytes/"):
            content = files[path.removeprefix("/bytes/")]
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            self.server.sent += len(body := content[first : last + 1])
            return self.answer(206, body, {"Content-Range": f"bytes {first}-{first + len(body) - 1}/{len(content)}"})
        if "/resolve/main/" in path:
            if (name := path.partition("/resolve/main/")[2]) not in files:
                return self.answer(404, headers={"X-Error-Code": "EntryNotFound"})
            version = f'"{zlib.crc32(files[name])}"'
            return self.answer(302, headers={"Location": f"/bytes/{name}", "X-Linked-Etag": version})
        if "/tree/main" not in path:
            return self.answer(200, b'{"id": "me/set"}')
        entries = [{"type": "file", "path": name, "size": len(files[name]), "oid": "0"} for name in files]
        if path.endswith("/tree/main"):
            folder = {"type": "directory", "path": "data", "oid": "0"}
            entries = [folder, *(entries if "recursive=true" in self.path.lower() else [])]
        return self.answer(200, json.dumps(entries).encode())

    def answer(self, status, body=b"", headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def shard(words):
    return tar_bytes((f"{number}.txt", word.encode()) for number, word in enumerate(words))


@pytest.fixture
def hub(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.refuses, server.sent = {"data/0.tar": shard("ab")}, False, 0
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        options = {"endpoint": f"http://127.0.0.1:{server.server_port}", "token": False}
        monkeypatch.setitem(fsspec.config.conf, "hf", options)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        yield server
        server.shutdown()
        HfFileSystem.clear_instance_cache()


@pytest.mark.parametrize("path", ["", "/data", "/data/*.tar"])
def test_an_overwritten_file_stops_the_run_and_the_next_one_sees_the_files_as_they_are(hub, tmp_path, path):
    spec = DatasetSpec(name="a", path=REPOSITORY + path)
    source = open_source(spec, tmp_path)
    assert answers(source) == ["a", "b"]
    hub.files |= {"data/0.tar": shard("yz"), "data/1.tar": shard("c")}
    with pytest.raises(DataError, match="changed while it was in use"):
        source.read(1)
    assert answers(open_source(spec, tmp_path)) == ["y", "z", "c"]


def test_a_read_fetches_little_more_than_it_asks_for(hub):
    hub.files["data/a.mp4"] = bytes(2**23) + b"end"
    with open_binary(f"{REPOSITORY}/data/a.mp4") as file:
        file.seek(2**23)
        assert file.read() == b"end"
    assert hub.sent < 2**19


@pytest.mark.parametrize("has_read_before", [False, True])
def test_a_refusal_is_not_taken_for_a_missing_file(hub, has_read_before):
    if has_read_before:
        with pytest.raises(FileNotFoundError):
            open_binary(f"{REPOSITORY}/data/absent.jpg")
    hub.refuses = True
    with pytest.raises(DataError, match="Check the credentials"):
        open_binary(f"{REPOSITORY}/data/0.tar")
