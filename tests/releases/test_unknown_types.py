"""Runs of release 0.1.0 on types that now have a family go on exactly, if need be under the setting that is named."""

import json

import pytest

from mm_datamodule.errors import ConfigError
from tests import rows
from tests.encoding.oracle import data_of
from tests.lightning_parts import quiet_trainer
from tests.media_files import write_image
from tests.releases.corrected_rows import Recorder
from tests.releases.unknown_types import FOLDER, RUNS, data
from tests.tiny.processors import processor_for


def resumed(run, **settings):
    module = Recorder()
    quiet_trainer(max_epochs=1).fit(
        module, datamodule=data(run, **settings), ckpt_path=f"{run}.ckpt", weights_only=True
    )
    return module.steps


@pytest.mark.parametrize("run", RUNS)
def test_a_run_from_before_its_family_goes_on_exactly(run, monkeypatch):
    monkeypatch.chdir(FOLDER)
    expected = json.loads((FOLDER / f"{run}.json").read_text())
    assert len(expected) == 5
    for step in expected.values():
        step["media"] = pytest.approx(step["media"], abs=1e-6)
    assert resumed(run, family="auto" if run == "plain" else "generic") == expected


def test_a_type_that_the_trial_refuses_trains_under_the_setting_that_the_error_names(tmp_path):
    write_image(tmp_path / "a.png", 40, 30)
    chats, processor = [rows.chat("<image>what", "that") | {"images": ["a.png"]}], processor_for("chameleon")
    with pytest.raises(ConfigError, match='set family="generic"'):
        data_of(tmp_path, processor, chats, 2048, {"batching": "pad"}).train_dataloader()
    [batch] = data_of(tmp_path, processor, chats, 2048, {"batching": "pad", "family": "generic"}).train_dataloader()
    assert len(batch["pixel_values"]) == 1
