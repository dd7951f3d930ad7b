"""Registries in the forms that VILA and LLaMA-Factory keep."""

import json

import numpy as np
import pytest

from mm_datamodule.errors import ConfigError
from mm_datamodule.mixture import DatasetSpec, Registry, RowSet, resolve_mixture

LLAVA = {"_target_": "llava.data.LLaVADataset", "data_path": "/data/a.json"}


def test_vilas_two_files_load_as_they_are(write):
    datasets = write("""
        ---
        dummy:
            _target_: llava.data.DummyDataset
            num_instances: 10
        clips/open-v1.5:
            _target_: llava.data.LLaVADataset
            data_path: /data/clips.json
            media_dir: /data/clips
            is_video: true
            system_prompt: Be exact.
            comments: from last spring
    """)
    mixtures = write("sliced: [clips/open-v1.5@30]\nsft:\n  - clips/open-v1.5*2\n", "mixtures.yaml")
    registry = Registry.load([datasets, mixtures])
    (term,) = resolve_mixture("sft#20", registry)[0].terms
    assert term.dataset == DatasetSpec(
        name="clips/open-v1.5",
        path="/data/clips.json",
        media_dir="/data/clips",
        system_prompt="Be exact.",
        subset="head",
    )
    assert (term.repeats, term.select(RowSet(size=10, count=10)).array().tolist()) == (2, [0, 1])
    with pytest.raises(ConfigError, match="name@tag"):
        resolve_mixture("sliced", registry)


def test_vila_datasets_lists_files_and_later_ones_win(write, spec_of, tmp_path, monkeypatch):
    write(json.dumps({"a": LLAVA, "b": LLAVA}), "first.yaml")
    second = write(json.dumps({"a": LLAVA | {"data_path": "/new.json"}}), "second.yaml")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("VILA_DATASETS", f"~/first, {second},")
    assert (spec_of(None).path, spec_of(None, "b").path) == ("/new.json", "/data/a.json")
    assert not Registry.load({}).entries
    monkeypatch.setenv("VILA_DATASETS", "~/third")
    with pytest.raises(ConfigError, match=f"VILA_DATASETS.*{tmp_path}/third.yaml"):
        Registry.load(None)


def test_vilas_paths_start_at_the_working_directory_or_else_at_the_registry(write, spec_of, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    registry = write(json.dumps({"a": LLAVA | {"data_path": "a.json"}}), "conf/r.yaml")
    assert spec_of(registry).path == f"{tmp_path}/conf/a.json"
    write("[]", "a.json")
    assert spec_of(registry).path == f"{tmp_path}/a.json"


def test_vilas_hub_paths_become_fsspec_urls(spec_of):
    assert spec_of({"a": LLAVA | {"data_path": "hf-datasets://o/n/a.json"}}).path == "hf://datasets/o/n/a.json"


def test_an_entry_may_be_named_like_a_section(spec_of):
    assert spec_of({"datasets": LLAVA}, "datasets").path == "/data/a.json"


@pytest.fixture
def dataset_info(write):
    return lambda **entry: write(json.dumps({"a": entry, "unused": {"script_url": "x"}}), "dataset_info.json")


def test_llama_factorys_columns_and_tags_are_translated(dataset_info, spec_of, tmp_path):
    registry = dataset_info(
        file_name="sub/a.json",
        formatting="ShareGPT",
        columns={"messages": "dialog", "images": "photos"},
        tags={"role_tag": "who", "content_tag": "says", "user_tag": "Q", "assistant_tag": "A", "observation_tag": "O"},
    )
    assert spec_of(registry) == DatasetSpec(
        name="a",
        path=f"{tmp_path}/sub/a.json",
        media_dir=str(tmp_path),
        columns={"messages": "dialog", "images": "photos"},
        message_keys={"role": "who", "content": "says"},
        roles={"Q": "user", "A": "assistant", "O": "tool"},
    )


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"prompt": "p", "query": "q", "response": "r"}, {"source": "p", "input": "q", "target": "r"}),
        ({"prompt": "p", "query": "", "response": "r", "history": "h"}, {"source": "p", "target": "r", "history": "h"}),
        ({"prompt": "content"}, {"text": "content"}),
    ],
)
def test_llama_factorys_alpaca_columns_are_translated(dataset_info, spec_of, theirs, ours):
    assert spec_of(dataset_info(file_name="a.json", columns=theirs)).columns == ours


def test_llama_factorys_subset_is_a_hub_configuration(dataset_info, spec_of):
    spec = spec_of(dataset_info(hf_hub_url="o/n", ms_hub_url="m/n", subset="en"))
    assert (spec.hub, spec.hub_config, spec.split, spec.subset) == ("o/n", "en", "train", "random")


def test_num_samples_thins_at_random_or_repeats_evenly(dataset_info):
    def rows(count):
        registry = Registry.load(dataset_info(file_name="a.json", num_samples=count))
        return resolve_mixture("a", registry)[0].terms[0].select(RowSet(size=100, count=100)).array()

    assert len(set(rows(10))) == 10 and rows(10).max() > 50
    assert np.bincount(np.bincount(rows(230))).tolist() == [0, 0, 70, 30]


@pytest.mark.parametrize(
    ("entry", "named"),
    [
        (LLAVA | {"_target_": "llava.data.DummyDataset"}, "llava.data.DummyDataset"),
        (LLAVA | {"system_prompt": []}, "system_prompt"),
        (LLAVA | {"no_system_prompt": True}, "no_system_prompt"),
        (LLAVA | {"data_path": "${oc.env:DATA}/a.json"}, "interpolation"),
        (LLAVA | {"data_path": None}, "data_path"),
        (LLAVA | {"max_tiles": 3}, "max_tiles"),
        ({"file_name": "a", "ranking": "maybe"}, "ranking"),
        ({"file_name": "a", "formatting": "chatml"}, "chatml"),
        ({"file_name": "a", "tags": {"role": "who"}}, "role_tag"),
        ({"file_name": "a", "num_samples": float("nan")}, "num_samples must be a whole number"),
        ({"ms_hub_url": "o/n"}, "ms_hub_url"),
        ({"script_url": "x"}, "script_url"),
        ({"hf_hub_url": "o/n", "folder": "python"}, "folder"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(write, spec_of, entry, named):
    with pytest.raises(ConfigError, match=f"dataset 'a': .*{named}"):
        spec_of(write(json.dumps({"a": entry}), "r.json"))
