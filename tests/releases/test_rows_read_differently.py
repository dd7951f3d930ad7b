"""Checkpoints of 0.1.0 on rows that are now read differently. Under the old reading, the rows that were left come."""

import json
from collections import Counter

import pytest
import yaml

from mm_datamodule import MultimodalDataModule
from mm_datamodule.errors import ConfigError, DataError
from tests import rows
from tests.encoding.oracle import data_of
from tests.lightning_parts import quiet_trainer
from tests.media_files import write_image
from tests.releases import corrected_rows, unended_answers, unknown_types
from tests.releases.corrected_rows import Recorder
from tests.tiny.processors import processor_for

OLD_READINGS = {"times": {"ignore": ["timestamps"]}, "manifest": {"ignore": ["duration", "offset"]}}


def resumed(data, checkpoint):
    module = Recorder()
    quiet_trainer(max_epochs=1).fit(module, datamodule=data, ckpt_path=checkpoint, weights_only=True)
    return module.steps


def assert_same_rows(steps, expected_file):
    def tokens(steps):
        return [
            Counter(token for step in steps.values() for token in step[name].split())
            for name in ("input_ids", "labels")
        ]

    assert steps and tokens(steps) == tokens(json.loads(expected_file.read_text()))


def rows_data(run, options, **changes):
    registry = yaml.safe_load((corrected_rows.FOLDER / "datasets.yaml").read_text())["datasets"]
    registry = {name: entry | options for name, entry in registry.items()}
    settings = yaml.safe_load((corrected_rows.FOLDER / "runs.yaml").read_text())[run] | changes
    return MultimodalDataModule(registry=registry, num_workers=0, **settings)


@pytest.mark.parametrize("run", OLD_READINGS)
def test_ignore_gives_the_old_reading_of_an_items_settings(run, monkeypatch):
    monkeypatch.chdir(corrected_rows.FOLDER)
    steps = resumed(rows_data(run, OLD_READINGS[run]), f"saved/{run}.ckpt")
    assert_same_rows(steps, corrected_rows.FOLDER / "saved" / f"{run}.json")


def test_a_position_that_cannot_be_recovered_is_named_with_the_ways_on(monkeypatch):
    monkeypatch.chdir(unended_answers.FOLDER)
    with pytest.raises(DataError, match=r'read differently(?s:.*)upgrading\.md(?s:.*)"restart"'):
        resumed(unended_answers.data("pack"), "pack.ckpt")


@pytest.mark.parametrize("batching", unended_answers.BATCHINGS)
def test_end_token_none_gives_the_old_reading_of_answers(batching, monkeypatch):
    monkeypatch.chdir(unended_answers.FOLDER)
    steps = resumed(unended_answers.data(batching, end_token="none"), f"{batching}.ckpt")
    assert_same_rows(steps, unended_answers.FOLDER / f"{batching}.json")


@pytest.mark.parametrize("run", unknown_types.RUNS)
def test_the_generic_family_gives_the_old_reading_of_a_type_that_had_none(run, monkeypatch):
    monkeypatch.chdir(unknown_types.FOLDER)
    steps = resumed(unknown_types.data(run, family="auto" if run == "plain" else "generic"), f"{run}.ckpt")
    assert_same_rows(steps, unknown_types.FOLDER / f"{run}.json")


def test_a_type_that_the_trial_refuses_trains_under_the_setting_that_the_error_names(tmp_path):
    write_image(tmp_path / "a.png", 40, 30)
    chats, processor = [rows.chat("<image>what", "that") | {"images": ["a.png"]}], processor_for("chameleon")
    with pytest.raises(ConfigError, match='set family="generic"'):
        data_of(tmp_path, processor, chats, 2048, {"batching": "pad"}).train_dataloader()
    [batch] = data_of(tmp_path, processor, chats, 2048, {"batching": "pad", "family": "generic"}).train_dataloader()
    assert len(batch["pixel_values"]) == 1
