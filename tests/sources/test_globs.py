import errno
import glob
import os
import tempfile
import threading
from contextlib import chdir, contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem
from hypothesis import given
from hypothesis import strategies as st

from mm_datamodule.errors import DataError
from mm_datamodule.sources.finding.locations import find_files
from mm_datamodule.storage import files
from mm_datamodule.storage.globs import glob_local
from mm_datamodule.storage.listing import glob_remote

NAMES = ["0.tar", "a/0.tar", "a/1.txt", "a/.2.tar", "a/x/0.tar", "a/x/a/0.tar", "ab/0.tar", "b/x/é 1.tar", ".c/0.tar"]
PARTS = ["*", "**", "a", "a*", "?", "x", "[ab]", "[!a]*", "*.tar", "0.tar", "[[]b]", "no"]
LOCAL_PARTS = [*PARTS, ".*", ".", "link", "a**"]
NOBODY = 65534


def patterns(parts):
    """Leave out a final `**`, for which the other globs also give the folder in which it starts."""
    written = st.lists(st.sampled_from(parts), min_size=1, max_size=4).map("/".join)
    return written.filter(lambda pattern: glob.has_magic(pattern) and pattern.split("/")[-1] != "**")


def make(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    return folder


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    return make(tmp_path_factory.mktemp("tree"), [*NAMES, "[b]/0.tar"])


@pytest.fixture(scope="module")
def linked_tree(tmp_path_factory):
    folder = make(tmp_path_factory.mktemp("linked"), [*NAMES, "[b]/0.tar"])
    (folder / "link").symlink_to("a/x")
    (folder / "b/1.tar").symlink_to("../0.tar")
    (folder / "b/gone.tar").symlink_to("nothing")
    return folder


@given(pattern=patterns(LOCAL_PARTS), end=st.sampled_from(["", "/"]), relative=st.booleans())
def test_a_local_glob_finds_what_pythons_does(linked_tree, pattern, end, relative):
    pattern = (pattern if relative else f"{linked_tree}/{pattern}") + end
    with chdir(linked_tree):
        found = set(glob.glob(pattern, recursive=True))  # with two `**`, it repeats a file
        assert glob_local(pattern, bool) == sorted((name, os.path.isdir(name)) for name in found)


@given(pattern=patterns(PARTS))
def test_a_remote_glob_finds_what_that_of_fsspec_does(tree, pattern):
    found = fsspec.filesystem("file").glob(f"{tree}/{pattern}", detail=True)
    expected = sorted((f"file://{name}", info["type"] == "directory") for name, info in found.items())
    assert glob_remote(f"file://{tree}/{pattern}") == expected


def test_a_final_double_star_matches_all_that_is_below(tree):
    found = [name.removeprefix(f"{tree}/a/") for name, _ in glob_local(f"{tree}/a/**", bool)]
    assert found == ["0.tar", "1.txt", "x", "x/0.tar", "x/a", "x/a/0.tar"]


@pytest.mark.parametrize("one_page", [False, True])
@pytest.mark.parametrize(
    ("pattern", "expected"),
    [("*/*.tar", "a/0.tar b/0.tar"), ("**/0.tar", "0.tar a/0.tar a/x/0.tar b/0.tar"), ("*/x/*", "a/x/0.tar")],
)
def test_a_glob_follows_the_links_of_a_web_server(tmp_path, one_page, pattern, expected):
    names = ["0.tar", "a/0.tar", "a/1.txt", "a/x/0.tar", "b/0.tar"]
    if one_page:
        (tmp_path / "index.html").write_text("".join(f'<a href="{name}">file</a>' for name in names))
    else:
        make(tmp_path, names)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        root = f"http://127.0.0.1:{server.server_port}"
        try:
            assert find_files(f"{root}/{pattern}", None) == [f"{root}/{name}" for name in expected.split()]
        finally:
            server.shutdown()


@contextmanager
def as_an_ordinary_user():
    """Root may list any folder."""
    user = os.geteuid()
    os.seteuid(user or NOBODY)
    try:
        yield
    finally:
        os.seteuid(user)


@pytest.mark.parametrize("protocol", ["", "file://"])
@pytest.mark.parametrize("path", ["*/*.jsonl", "**/*.jsonl", "*/0.jsonl", ""])
def test_a_folder_that_may_not_be_read_stops_the_search(protocol, path):
    with tempfile.TemporaryDirectory() as name:  # other users cannot reach pytest's own folders
        folder = make(Path(name), ["a/0.jsonl", "b/0.jsonl"])
        find = partial(find_files, f"{protocol}{folder}/{path}", None)
        assert len(find()) == 2
        folder.chmod(0o755)
        (folder / "a").chmod(0o755)
        (folder / "b").chmod(0)
        with (
            as_an_ordinary_user(),
            pytest.raises(DataError, match=f"{folder}/b .*denied|denied.*{folder}/b"),
        ):
            find()


@pytest.mark.parametrize("link", ["b", "v1.2", "coco.train"])
@pytest.mark.parametrize("path", ["*/*.jsonl", "**/*.jsonl", "*/0.jsonl", "*", ""])
def test_a_link_to_a_disk_that_is_not_mounted_stops_the_search(tmp_path, path, link):
    make(tmp_path, ["a/0.jsonl"])
    (tmp_path / link).symlink_to(tmp_path / "mnt/disk")
    with pytest.raises(DataError, match=f"{tmp_path}/{link} .*a link that leads nowhere"):
        find_files(f"{tmp_path}/{path}", None)


def test_a_remote_link_to_a_folder_is_followed(tmp_path, monkeypatch):
    make(tmp_path, ["a/0.jsonl", "b/0.jsonl"])
    real = LocalFileSystem.ls
    monkeypatch.setattr(
        LocalFileSystem, "ls", lambda *given, detail: [one | {"type": "link"} for one in real(*given, detail=True)]
    )
    assert find_files(f"file://{tmp_path}", None) == [f"file://{tmp_path}/{folder}/0.jsonl" for folder in "ab"]


def fail_to_list_b(monkeypatch, owner, name, times):
    real, failures = getattr(owner, name), iter(range(times))

    def failing(*arguments, **options):
        if str(arguments[-1]).rstrip("/").endswith("/b") and next(failures, None) is not None:
            raise OSError(errno.ESTALE, "Stale file handle")
        return real(*arguments, **options)

    monkeypatch.setattr(owner, name, failing)


@pytest.mark.parametrize("protocol", ["", "file://"])
@pytest.mark.parametrize("path", ["*/*.jsonl", "**/*.jsonl", ""])
def test_a_folder_whose_listing_fails_is_not_taken_for_empty(tmp_path, monkeypatch, protocol, path):
    make(tmp_path, ["a/0.jsonl", "b/0.jsonl"])
    monkeypatch.setattr(files, "RETRY_PAUSES", (0,))
    fail_to_list_b(monkeypatch, os, "scandir", times=2)
    with pytest.raises(DataError, match="Stale file handle"):
        find_files(f"{protocol}{tmp_path}/{path}", None)


def test_a_remote_listing_that_fails_once_is_tried_again(tmp_path, monkeypatch):
    make(tmp_path, ["a/0.jsonl", "b/0.jsonl"])
    monkeypatch.setattr(files, "RETRY_PAUSES", (0,))
    fail_to_list_b(monkeypatch, LocalFileSystem, "ls", times=1)
    found = find_files(f"file://{tmp_path}/*/*.jsonl", None)
    assert found == [f"file://{tmp_path}/{folder}/0.jsonl" for folder in "ab"]
