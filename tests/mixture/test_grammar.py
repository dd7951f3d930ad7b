import shutil
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mm_datamodule.errors import ConfigError
from mm_datamodule.mixture import Registry, RowSet, resolve_mixture

NAMES = ["a", "b", "llava-video/mc", "v1.5", "图表"]
DATASETS = {name: {"path": f"/data/{number}.jsonl", "subset": "head"} for number, name in enumerate(NAMES)}


def resolve(mixture, mixtures=None, **options):
    return resolve_mixture(mixture, Registry.load({"datasets": DATASETS, "mixtures": mixtures}), **options)


def drawn(shares, size=1000):
    """Every (dataset, row) of an epoch, with how often it comes."""
    rows = Counter()
    for term in (term for share in shares for term in share.terms):
        rows.update(
            {
                (term.dataset.name, row): term.repeats
                for row in term.select(RowSet(size=size, count=size)).array().tolist()
            }
        )
    return rows


def sizes(shares, size=1000):
    return dict(Counter(name for name, _ in drawn(shares, size).elements()))


@pytest.mark.parametrize(
    ("mixture", "expected"),
    [
        ("a+b", {"a": 1000, "b": 1000}),
        (["a*3", "b#10"], {"a": 3000, "b": 100}),
        (" a * 2 + b # 10 \n", {"a": 2000, "b": 100}),
        ("a#0.25*2", {"a": 4}),
        ("a*2#0.25", {"a": 4}),
        ("a#29", {"a": 290}),
        ("a#32.3", {"a": 323}),  # floats would give 322
        ("a#100", {"a": 1000}),
        ("a+a#50", {"a": 1500}),
        ("outer#50*2", {"a": 5000, "b": 200}),
    ],
)
def test_a_mixture_gives_the_rows_that_it_spells(mixture, expected):
    assert sizes(resolve(mixture, {"inner": ["a*2", "b#10"], "outer": "inner*2+a"})) == expected


modifiers = st.lists(
    st.tuples(st.just("*"), st.integers(1, 3)) | st.tuples(st.just("#"), st.integers(1, 100)), max_size=2
)


def expressions(names):
    return st.lists(st.tuples(st.sampled_from(names), modifiers), min_size=1, max_size=3)


def spell(expression, space=""):
    return f"{space}+".join(name + "".join(f"{space}{sign}{n}" for sign, n in marks) for name, marks in expression)


def written_out(expression, mixtures, size):
    """The grammar done the slow way: one list of rows for each time that a dataset is reached."""
    lists = []
    for name, marks in expression:
        inner = written_out(mixtures[name], mixtures, size) if name in mixtures else [[(name, r) for r in range(size)]]
        for sign, n in sorted(marks, key=lambda mark: mark[0] == "*"):
            inner = inner * n if sign == "*" else [rows[: len(rows) * n // 100] for rows in inner]
        lists += inner
    return lists


@given(expressions(NAMES), expressions([*NAMES, "m"]), expressions([*NAMES, "m", "n"]), st.sampled_from(["", " "]))
def test_nested_mixtures_equal_lists_written_out(m, n, top, space):
    mixtures = {"m": spell(m, space), "n": [spell([part], space) for part in n]}
    expected = Counter(row for rows in written_out(top, {"m": m, "n": n}, 37) for row in rows)
    shares = resolve(spell(top, space), mixtures)
    assert drawn(shares, 37) == expected
    assert shares == resolve(spell(top[::-1]), mixtures)


@given(st.text("ab+*#@.,-/ 0125%{}[]~:\0", max_size=12) | st.text(max_size=8))
def test_any_text_resolves_or_gets_a_config_error(text):
    try:
        shares = resolve(text)
    except ConfigError as error:
        assert str(error).endswith((".", "?"))
    else:
        assert shares and all(term.repeats >= 1 for share in shares for term in share.terms)


@pytest.mark.parametrize(
    ("mixture", "message"),
    [
        ("llava_video/mc", "Did you mean 'llava-video/mc'"),
        ("A", "Did you mean 'a'"),
        ("zzz", "Choose from: a, b"),
        ("", "name is missing"),
        ("a+", "name is missing"),
        ("*2", "name is missing"),
        ([], "empty"),
        ("a*0", "whole number of at least 1, not 0"),
        ("a*1.5", r"a\+a#50"),
        ("a*-1", "not -1"),
        ("a#0", "above 0 and up to 100"),
        ("a#150", "not 150"),
        ("a#10%", "'#10%' after the name 'a'"),
        ("a*", r"'\*' after the name"),
        ("a,b", r"Join names with `\+`"),
        ("a@0.5_gqa", "name@tag"),
        ("gone.jsonl", "no file matches /.*gone.jsonl"),
        (None, "not None"),
        ([{"a": 1}], "as one mapping"),
        ({}, "weight above 0"),
        ({"a": 0}, "weight above 0"),
        ({"a": -1}, "weight of 'a'"),
        ({"a": float("nan")}, "weight of 'a'"),
        ({"a": True}, "weight of 'a'"),
        ({"a": "70%"}, "'70%'"),
        ({"a": 1, "zzz": 0}, "named 'zzz'"),
        ({"a+b": 1, "b + a": 2}, "two weights"),
    ],
)
def test_a_wrong_mixture_is_refused_with_its_cause(mixture, message):
    with pytest.raises(ConfigError, match=message):
        resolve(mixture)


def test_a_cycle_is_named_without_the_way_into_it():
    with pytest.raises(ConfigError, match="cycle, y -> z -> y"):
        resolve("x", {"x": ["a", "y"], "y": "z*2", "z": ["b", "y#10"]})


def test_a_mistake_in_a_named_mixture_names_that_mixture():
    with pytest.raises(ConfigError, match=r"mixture 'y': No dataset or mixture is named 'v15'. Did you mean 'v1.5'"):
        resolve("x", {"x": "y", "y": "v15"})


def test_mixtures_that_share_mixtures_are_expanded_once():
    ladder = {"m0": "a"} | {f"m{n}": f"m{n - 1}+m{n - 1}" for n in range(1, 41)}
    assert resolve("m40", ladder)[0].terms[0].repeats == 2**40


def test_a_mapping_gives_one_share_a_key():
    shares = resolve({"v1.5": "1e-1", "b#10 + a*2": 0.7, "m": 2, "图表": 0}, {"m": "b"})
    assert [(share.name, share.weight, sizes([share])) for share in shares] == [
        ("a*2+b#10", 0.7, {"a": 2000, "b": 100}),
        ("m", 2, {"b": 1000}),
        ("v1.5", 0.1, {"v1.5": 1000}),
    ]


@pytest.mark.parametrize("mixture", ["v1.5+a+b+a", {"v1.5": 1, "a": 1, "b": 1}])
def test_the_written_order_is_kept_on_request(mixture):
    assert [share.name for share in resolve(mixture, written_order=True)] == ["v1.5", "a", "b"]


def test_a_name_may_hold_the_grammars_signs():
    registry = Registry.load({"datasets": {"c": "/c", "c++": "/cpp", "c#": "/cs", "top#1": "/top"}})
    assert sizes(resolve_mixture("c++*2+c#+top#1#10+c", registry)) == {"c": 1000, "c++": 2000, "c#": 1000, "top#1": 100}


@pytest.fixture
def touch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def touch(name):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
        return str(tmp_path / name)

    return touch


@pytest.mark.parametrize("name", ["train.jsonl", "x+y.json", "c++/run #1", "set#10", "me@home/d[1].jsonl", "é é*2.tar"])
def test_a_file_is_a_mixture_whatever_its_name(touch, name):
    path = touch(name)
    for written in (name, path, Path(name), [name]):
        (share,) = resolve(written)
        assert (share.name, share.terms[0].dataset.path) == (Path(name).name, path)
    assert sizes(resolve(f"a+{name}#10*2+b")) == {"a": 1000, "b": 1000, Path(name).name: 200}


@pytest.mark.parametrize(
    "pattern", ["c++/*.tar", "c++/s-{0000..0001}.tar", "c++/{t,s-{0000,0001}}.tar", "c++/s-*", "**/*.tar", "c++"]
)
def test_a_pattern_or_folder_is_a_mixture(touch, tmp_path, pattern):
    touch("c++/s-0000.tar")
    (term,) = resolve(f"{pattern}*2")[0].terms
    assert (term.dataset.path, term.repeats) == (f"{tmp_path}/{pattern}", 2)


def test_urls_are_mixtures_and_are_not_fetched():
    shares = resolve("memory://x/c++/*.tar#10+a+memory://x/t.jsonl*2+https://data.invalid/v.json?signature=p+q/r")
    assert {share.terms[0].dataset.path: sizes([share]) for share in shares} == {
        "memory://x/c++/*.tar": {"*.tar": 100},
        "/data/0.jsonl": {"a": 1000},
        "memory://x/t.jsonl": {"t.jsonl": 2000},
        "https://data.invalid/v.json?signature=p+q/r": {"v.json": 1000},
    }


def test_a_registry_name_goes_before_a_file(touch):
    touch("a")
    touch("a_2")
    assert resolve("a*2")[0].terms[0].dataset.path == "/data/0.jsonl"


def test_dots_in_a_path_do_not_swallow_the_term_before(touch):
    touch("sub/x.jsonl")
    touch("y.jsonl")
    assert sizes(resolve("a+sub/../y.jsonl")) == {"a": 1000, "y.jsonl": 1000}


@pytest.mark.parametrize("form", [list, lambda paths: dict.fromkeys(paths, 1)])
def test_moving_files_renames_nothing_and_namesakes_stay_apart(touch, tmp_path, form):
    files = ["x/train.jsonl", "y/train.jsonl", "y/other.jsonl"]
    for name in files:
        touch(f"here/{name}")
    shutil.copytree("here", "far/away")
    for root in ("here", "far/away"):
        shares = resolve(form([f"{root}/{name}" for name in files]))
        assert [share.name for share in shares] == ["other.jsonl", "x/train.jsonl", "y/train.jsonl"]
        assert shares[1].terms[0].dataset.path == f"{tmp_path}/{root}/x/train.jsonl"
