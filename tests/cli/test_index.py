import gzip
from pathlib import Path

import pyarrow as pa
import pytest
import yaml
from pyarrow import parquet

from mm_datamodule import MultimodalDataModule
from mm_datamodule.index.measure import OpenDataset
from mm_datamodule.sources.containers import data_file
from tests.rows import numbered_rows, write_numbered
from tests.run.support import like_large_data


def files_in(folder):
    return {path for path in Path(folder).rglob("*") if path.is_file()}


def test_it_says_where_the_cache_is_and_a_run_then_measures_nothing(command, monkeypatch, tmp_path):
    status, out, _ = command("index -c run.yaml")
    assert status == 0
    assert "rows.jsonl: 60 rows, indexed." in out
    assert f"in {len(files_in('cache'))} files, in {tmp_path / 'cache'}" in out
    monkeypatch.setattr(OpenDataset, "measure", lambda *_: pytest.fail("it was measured again"))
    assert command("inspect -c run.yaml --no-sharing-estimate").status == 0


@pytest.mark.parametrize("shards", [(0, 1, 2), (3, 1, 2)])
def test_the_last_shard_completes_the_index_however_they_are_counted(command, tmp_path, shards):
    write_numbered(tmp_path / "rows.jsonl", range(600), longest=5)
    said = [command(f"index -c run.yaml --processes 1 --shard {shard}/3").out for shard in shards]
    assert ["indexed." in out for out in said] == [False, False, True]
    assert "has 2 of 3 chunks" in said[1]
    assert command("inspect -c run.yaml --json").json["epoch"]["samples"] == 600


def test_the_last_shard_leaves_a_run_with_a_schedule_nothing_to_write(command, monkeypatch, tmp_path):
    like_large_data(monkeypatch)
    monkeypatch.setattr(data_file, "SETTLE_SECONDS", 0)
    write_numbered(tmp_path / "later.jsonl", range(100, 400), longest=5)
    settings = dict(mixture="rows.jsonl", max_length=32, val_fraction=0.1, global_batch_size=2, num_workers=0)
    settings["mixture_schedule"] = [{"step": 3, "mixture": "rows.jsonl#50+later.jsonl"}]
    Path("run.yaml").write_text(yaml.safe_dump({"data": settings}))
    said = [command(f"index -c run.yaml --processes 1 --shard {shard}/2").out for shard in (0, 1)]
    assert "later.jsonl: 300 rows, indexed." in said[1]
    before, data = files_in("cache"), MultimodalDataModule(**settings)
    data.prepare_data()
    assert list(data.train_dataloader()) and list(data.val_dataloader())
    assert files_in("cache") == before and any(path.name.startswith("groups-") for path in before)


def test_clear_removes_all_that_was_written_and_nothing_else(command, monkeypatch):
    monkeypatch.setattr(data_file, "SETTLE_SECONDS", 0)  # so that digests are noted too
    Path("rows.jsonl.gz").write_bytes(gzip.compress(Path("rows.jsonl").read_bytes() + b"broken\n"))
    parquet.write_table(pa.Table.from_pylist(numbered_rows(range(3))), "rows.parquet")
    for name in ("index/notes.txt", "index/mine/index.npz", "reports/train-1.jsonl", "sources-1/a.copy", "index.npz"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("mine")
    before = files_in(".")
    settings = "-c run.yaml --data.cache_dir . --data.mixture rows.jsonl.gz+rows.parquet --data.max_bad_fraction 1"
    assert command(f"inspect {settings}").status == 0
    written = files_in(".") - before
    assert {path.parts[0] for path in written} == {"index", "reports", "sources-2"}
    assert f"in {len(written)} files" in command(f"index --clear {settings}").out
    assert files_in(".") == before


def test_clear_needs_no_config_and_no_cache(command):
    assert "0 files" in command("index --clear").out
    command("index -c run.yaml")
    assert command("index --clear").status == 0
    assert not list(Path("cache").iterdir())


def test_a_stream_needs_no_index(command):
    assert "needs no index" in command("index -c run.yaml --data.batching stream").out
