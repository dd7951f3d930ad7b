"""A program written against a release keeps working: the interface may grow, but nothing in it may go or change."""

import json
import tomllib
from pathlib import Path

import pytest

from tests.releases.surface import describe

RECORDS = sorted(Path(__file__).parent.glob("*/surface.json"))
# Each has its upgrade step in the changelog.
CHANGED_DEFAULTS = {
    "MultimodalDataModule": ["overlong"],
    "PreferenceTuner": ["beta", "learning_rate"],
    "PackingDataLoader": ["overlong"],
}


@pytest.fixture(scope="module")
def today():
    return describe()


@pytest.fixture(params=RECORDS, ids=lambda path: path.parent.name)
def released(request):
    return json.loads(request.param.read_text())


def breaks(before, now):
    """What would stop a call that was written for the parameters `before`."""
    by_name = {parameter["name"]: parameter for parameter in now}
    for place, old in enumerate(before):
        new = by_name.pop(old["name"], None)
        if new is None:
            yield f"{old['name']} is gone"
        elif old["kind"] not in ("KEYWORD_ONLY", "VAR_KEYWORD") and (new["kind"], now.index(new)) != (
            old["kind"],
            place,
        ):
            yield f"{old['name']} has moved"
        elif old["default"] not in (None, new["default"]):
            yield f"{old['name']} has another default"
        elif not set(old["choices"]) <= set(new["choices"]):
            yield f"{old['name']} has lost a choice"
    for name, new in by_name.items():
        if new["default"] is None and not new["kind"].startswith("VAR_"):
            yield f"{name} is new and required"


def test_every_released_name_takes_the_calls_that_it_took(released, today):
    assert released["names"].keys() - today["names"].keys() == set()
    for name, before in released["names"].items():
        now = today["names"][name]
        on_purpose = {
            f"{parameter} has another default" for parameter in CHANGED_DEFAULTS.get(name.rpartition(".")[2], ())
        }
        assert set(breaks(before.get("parameters", []), now.get("parameters", []))) <= on_purpose, name
        assert set(before.get("bases", ())) <= set(now.get("bases", ())), name


@pytest.mark.parametrize("section", ["results", "flags", "registry_keys"])
def test_every_released_field_flag_and_yaml_key_is_still_there(released, today, section):
    for owner, names in released[section].items():
        assert names
        assert set(names) - set(today[section][owner]) == set(), owner


def test_every_released_metric_is_still_logged(released, today):
    assert set(released["metrics"]) - set(today["metrics"]) == set()


def test_every_release_is_recorded():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert {"0.1.0", "0.2.0", project["version"]} <= {path.parent.name for path in RECORDS}
