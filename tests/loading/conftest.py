import pytest

from mm_datamodule import MultimodalDataModule
from tests.rows import write_rows


@pytest.fixture
def lenient_data(tiny_model, tmp_path):
    """`lenient_data(rows, **settings)` is a DataModule that skips any number of bad rows."""

    def build(rows, family="qwen2_vl", **settings):
        usual = {"max_length": 256, "num_workers": 0, "max_bad_fraction": 1}
        if isinstance(rows, list):
            rows = write_rows(tmp_path / f"{len(list(tmp_path.glob('*.jsonl')))}.jsonl", rows)
        return MultimodalDataModule(tiny_model(family), mixture=rows, **usual | settings)

    return build
