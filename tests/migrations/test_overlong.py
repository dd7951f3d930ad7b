"""A checkpoint of a run under the old default, overlong="truncate". tests/releases resumes those with no long row."""

from pathlib import Path

import pytest
import torch

from mm_datamodule.errors import DataError
from tests.lightning_parts import Toy, quiet_trainer
from tests.releases.test_releases import data_for

RELEASE = Path(__file__).parents[1] / "releases" / "0.2.0"


@pytest.mark.parametrize("max_bad_fraction", [0.01, 1])
@pytest.mark.parametrize("name", ["pack", "stream"])
def test_a_run_with_rows_past_max_length_is_told_to_set_the_old_default(tmp_path, name, max_bad_fraction):
    checkpoint = torch.load(RELEASE / f"{name}.ckpt", weights_only=True)
    checkpoint["MultimodalDataModule"]["settings"]["max_length"] = 22
    torch.save(checkpoint, tmp_path / "long.ckpt")
    data = data_for(RELEASE / f"{name}.ckpt", max_length=22, max_bad_fraction=max_bad_fraction)
    with pytest.raises(DataError, match='set overlong="truncate"'):
        quiet_trainer(max_epochs=2).fit(Toy(), datamodule=data, ckpt_path=tmp_path / "long.ckpt", weights_only=True)
