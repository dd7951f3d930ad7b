"""Below a stated limit, reading a mixture costs no more than its size; past it, the refusal is quick."""

import cProfile
import pstats
from pathlib import Path

import pytest
from braceexpand import braceexpand
from hypothesis import given
from hypothesis import strategies as st

from mm_datamodule.cli.config_files import check_config_files
from mm_datamodule.errors import ConfigError
from mm_datamodule.mixture import Registry, resolve_mixture
from mm_datamodule.storage.files import count_expansions

pytestmark = pytest.mark.timeout(60)


def calls_to_resolve(mixture):
    """Calls are counted, since seconds depend on the machine."""
    with cProfile.Profile() as profile:
        shares = resolve_mixture(mixture, Registry())
    return len(shares), pstats.Stats(profile).total_calls


@pytest.mark.parametrize(
    ("written", "name"),
    [(list, "a.jsonl"), ("+".join, "a.jsonl*2"), ("+".join, "*.jsonl"), (lambda x: dict.fromkeys(x, 1), "a.jsonl")],
)
def test_the_work_grows_as_the_number_of_paths(tmp_path, monkeypatch, written, name):
    monkeypatch.chdir(tmp_path)
    for number in range(600):
        Path(str(number)).mkdir()
        Path(f"{number}/a.jsonl").touch()
    few, many = (calls_to_resolve(written([f"{n}/{name}" for n in range(count)])) for count in (200, 600))
    assert (few[0], many[0]) == (200, 600)
    assert many[1] < 3.5 * few[1]


def test_ranges_joined_by_plus_are_not_multiplied_together(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "abcdefghi":
        Path(f"{name}000.tar").touch()
    assert len(resolve_mixture("+".join(f"{name}{{000..999}}.tar" for name in "abcdefghi"), Registry())) == 9
    with pytest.raises(ConfigError, match="over 1,000,000 names"):
        resolve_mixture("a{0..99999999999}.tar", Registry())


@given(
    st.recursive(
        st.sampled_from(["a", "{1..3}", "{08..12}", "{5..-5..3}", "{a..c}", "{x}"]),
        lambda inner: st.lists(inner, min_size=2, max_size=3).flatmap(
            lambda parts: st.sampled_from(["".join(parts), "{" + ",".join(parts) + "}"])
        ),
        max_leaves=5,
    )
)
def test_braces_are_counted_as_they_expand(pattern):
    assert count_expansions(pattern) == len(list(braceexpand(pattern)))


@pytest.mark.parametrize("form", ["[{}]", "{{<<: [{}]}}"])
def test_nested_anchors_are_refused_in_a_registry_and_in_a_config(write, form):
    lines = [f"k{n}: &k{n} " + form.format(", ".join([f"*k{n - 1}"] * 9)) for n in range(1, 30)]
    path = write("\n".join(["k0: &k0 {path: a}", *lines]))
    for read in (Registry.load, lambda path: check_config_files(["fit", "--config", str(path)])):
        with pytest.raises(ConfigError, match=r"aliases that stand for more than 1,000,000 values.* line \d"):
            read(path)


@pytest.mark.parametrize(
    ("step", "depth", "message"),
    [("m{0}#50+m{0}#60", 40, "over 100,000 datasets"), ("m{0}*1000", 40, "repeats 'm0'"), ("m{0}", 2000, "100 deep")],
)
def test_nested_mixtures_have_limits(step, depth, message):
    mixtures = {f"m{n + 1}": step.format(n) for n in range(depth)}
    with pytest.raises(ConfigError, match=message):
        resolve_mixture(f"m{depth}", Registry.load({"datasets": {"m0": "/a.jsonl"}, "mixtures": mixtures}))
