from dataclasses import replace

import numpy as np
import pytest

from benchmarks import large_index, synthetic_index
from mm_datamodule import MultimodalDataModule
from mm_datamodule.datamodule import imagined_run
from mm_datamodule.errors import DataError
from mm_datamodule.index.build import chunks_of, load_index
from mm_datamodule.index.cache import IndexFolder
from mm_datamodule.index.measure import OpenDataset
from mm_datamodule.mixture.spec import DatasetSpec


@pytest.mark.parametrize("options", [{}, {"workload": "vlm", "by_length": True, "bad_every": 7}])
def test_the_benchmarks_synthetic_index_is_the_one_that_measuring_gives(tmp_path, monkeypatch, options):
    registry = {"a": synthetic_index.dataset(60, **options)}
    module = MultimodalDataModule(
        registry=registry, mixture="a", max_length=4096, overlong="truncate", num_workers=0, max_bad_fraction=0.2
    )
    synthetic_index.write_index(module)
    [dataset] = synthetic_index.open_datasets(module)
    measured = dataset.measure(range(60))
    monkeypatch.setattr(OpenDataset, "measure", lambda *_: pytest.fail("it was measured"))
    written = load_index(dataset, tmp_path / "cache")
    assert (written.digests.tokens, dict(written.causes)) == (measured.digests.tokens, dict(measured.causes))
    assert len(list(loader := module.train_dataloader())) == len(loader) > 1


def test_a_billion_rows_are_few_chunks_that_cover_each_row_once():
    chunks = list(chunks_of(10**9 + 7).values())
    assert len(chunks) <= 8192
    assert [0, *(chunk.stop for chunk in chunks)] == [*(chunk.start for chunk in chunks), 10**9 + 7]


def test_more_rows_or_samples_than_an_index_can_number_are_refused(tmp_path):
    module = MultimodalDataModule(registry={"a": synthetic_index.dataset(1)}, mixture="a", max_length=4096)
    spec = DatasetSpec(name="a", **synthetic_index.dataset(2**31))
    dataset = imagined_run(module).configured.open_dataset(spec, "train")
    with pytest.raises(DataError, match=r"has 2,147,483,648 rows.*several datasets"):
        load_index(dataset, tmp_path / "cache")
    half = replace(dataset.measure([]), samples=np.broadcast_to(np.int32(0), (2**30, 3)))
    with pytest.raises(DataError, match=r"has 2,147,483,648 samples.*several datasets"):
        IndexFolder(dataset, tmp_path / "cache").save("index", lambda: [half, half])


@pytest.mark.slow
def test_the_benchmark_of_a_large_index_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(large_index, "SETTLE_SECONDS", 0)
    large_index.main(["--rows", "2000", "--scratch", str(tmp_path)])
    assert capsys.readouterr().out.count("open again") == 5
