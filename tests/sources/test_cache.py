import errno
import multiprocessing
import os
import pickle
import subprocess
import sys

import pytest

from mm_datamodule.errors import DataError
from mm_datamodule.sources.containers import data_file, json_rows
from tests.sources.rows import answers, chat, numbered, write_jsonl


@pytest.fixture
def path(tmp_path):
    return write_jsonl(tmp_path / "data/a.jsonl", [chat(answer="a"), chat(answer="bb")])


def edit_keeping_the_size(path):
    write_jsonl(path, [chat(answer="aa"), chat(answer="b")])


def test_a_warm_open_reads_no_data(path, opened, monkeypatch):
    monkeypatch.setattr(data_file, "SETTLE_SECONDS", 0)
    key = opened(path).key
    monkeypatch.setattr(data_file, "_hash_content", None)
    monkeypatch.setattr(json_rows, "_scan", None)
    source = opened(path)
    assert (source.key, answers(source)) == (key, ["a", "bb"])


def test_an_edit_within_one_clock_tick_is_noticed(path, opened, monkeypatch):
    stamp = data_file.stamp_of(str(path))
    monkeypatch.setattr(data_file, "stamp_of", lambda path: stamp)
    before = opened(path)
    assert answers(before) == ["a", "bb"]
    edit_keeping_the_size(path)
    after = opened(path)
    assert after.key != before.key
    assert answers(after) == ["aa", "b"]


def test_an_edit_that_puts_the_modification_time_back_is_noticed(path, opened, monkeypatch):
    monkeypatch.setattr(data_file, "SETTLE_SECONDS", 0)
    status = path.stat()
    opened(path)
    while path.stat().st_ctime_ns == status.st_ctime_ns:
        edit_keeping_the_size(path)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert answers(opened(path)) == ["aa", "b"]


def test_an_edit_during_a_run_stops_it_but_a_touch_does_not(path, opened):
    source = opened(path)
    os.utime(path, (1, 1))
    assert answers(source) == ["a", "bb"]
    assert opened(path).key == source.key
    edit_keeping_the_size(path)
    with pytest.raises(DataError, match="changed while it was in use"):
        source.read(0)


def test_an_edit_during_the_scan_leaves_no_wrong_offsets(path, opened, monkeypatch):
    original, scan = path.read_bytes(), json_rows._scan
    with monkeypatch.context() as patch, pytest.raises(DataError, match="changed"):
        patch.setattr(json_rows, "_scan", lambda file: edit_keeping_the_size(path) or scan(file))
        opened(path)
    path.write_bytes(original)
    assert answers(opened(path)) == ["a", "bb"]


def test_a_full_disk_is_named_and_leaves_the_cache_usable(path, opened, monkeypatch):
    def full(written, place):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(DataError, match=r"No space left.*cache_dir"):
        patch.setattr(os, "replace", full)
        opened(path)
    assert answers(opened(path)) == ["a", "bb"]


def test_a_changed_byte_in_a_large_row_table_is_never_read_as_an_offset(tmp_path, opened):
    (tmp_path / "a.txt").write_text("".join(f"{number}\n" for number in range(40_000)))
    opened(tmp_path / "a.txt")
    with next((tmp_path / "cache").rglob("*.lines.*.arrays")).open("r+b") as table:
        table.seek(24 * 1000)
        table.write(b"\xff")
    source = opened(tmp_path / "a.txt")
    assert source.read(39_999).messages[0].parts == ("39999",)
    with pytest.raises(DataError, match="is damaged"):
        source.read(1000)


def test_nothing_is_written_beside_the_data(path, opened):
    path.parent.chmod(0o555)
    try:
        assert answers(opened(path)) == ["a", "bb"]
        assert list(path.parent.iterdir()) == [path]
    finally:
        path.parent.chmod(0o755)


def test_a_pickled_source_does_not_grow_with_its_rows(tmp_path, opened):
    source = opened(write_jsonl(tmp_path / "a.jsonl", numbered(0, 5000)))
    source.read(0)
    assert len(pickle.dumps(source)) < 4000
    assert pickle.loads(pickle.dumps(source)).read(4999) == source.read(4999)


def test_many_files_need_few_descriptors(tmp_path, opened):
    paths = [write_jsonl(tmp_path / f"{n:03}.jsonl", numbered(n, n + 1)) for n in range(300)]
    before = len(os.listdir("/dev/fd"))
    assert answers(opened(paths)) == [str(n) for n in range(300)]
    assert len(os.listdir("/dev/fd")) <= before + 256


@pytest.mark.slow
def test_processes_open_at_once_after_a_kill_and_share_a_forked_source(tmp_path, opened, monkeypatch):
    path = write_jsonl(tmp_path / "a.jsonl", numbered(0, 2000))
    inherited = opened(write_jsonl(tmp_path / "b.jsonl", numbered(0, 500)))
    inherited.read(0)

    def run(target, count):
        processes = [multiprocessing.get_context("fork").Process(target=target, daemon=True) for _ in range(count)]
        for process in processes:
            process.start()
        for process in processes:
            process.join(60)
        return [process.exitcode for process in processes]

    def die_while_writing():
        monkeypatch.setattr(os, "link", lambda written, place: os._exit(9))
        opened(path)

    def read_both():
        assert answers(opened(path)) == [str(n) for n in range(2000)]
        assert answers(inherited) == [str(n) for n in range(500)]

    assert run(die_while_writing, 1) == [9]
    assert run(read_both, 4) == [0] * 4


@pytest.mark.slow
def test_reading_json_imports_no_heavy_library(path, tmp_path):
    script = (
        "import sys; from mm_datamodule.mixture.spec import DatasetSpec; from mm_datamodule.sources import open_source;"
        "open_source(DatasetSpec(name='a', path=sys.argv[1]), sys.argv[2]).read(0);"
        "print(sorted({'torch', 'datasets', 'PIL'} & set(sys.modules)))"
    )
    output = subprocess.check_output([sys.executable, "-c", script, path, tmp_path / "cache"], text=True, timeout=60)
    assert output == "[]\n"
