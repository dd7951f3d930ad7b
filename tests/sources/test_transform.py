"""A dataset's transform, and its lists of prefixes and system prompts."""

import itertools
import os
import pickle
import random
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
import torch

from mm_datamodule.errors import BadSampleError, ConfigError
from mm_datamodule.mixture import Registry
from mm_datamodule.sources import open_source
from tests.row_functions import ask
from tests.rows import chat, write_rows

ROWS = [{"number": number, "word": f"w{number}"} for number in range(200)]


@pytest.fixture
def opened(tmp_path):
    def build(rows=ROWS, **options):
        if not (path := tmp_path / f"{id(rows)}.jsonl").exists() and "dataset" not in options:
            write_rows(path, rows)
        entry = options if "dataset" in options else {"path": str(path), **options}
        return open_source(Registry.load({"rows": entry}).entries["rows"].spec(), tmp_path / "cache")

    return build


def texts(source):
    rows = (row for _, row in source.stream(0, 1))
    return [row and ["".join(message.parts) for message in row.messages] for row in rows]


def test_a_rows_result_depends_on_what_it_says_alone(opened):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(ROWS)

    whole = texts(opened(transform=ask))
    assert [row and row[1] for row in whole] == [None if number % 5 == 4 else f"w{number}" for number in range(200)]
    assert len({row[0] for row in whole if row}) == 9
    assert texts(opened(transform="tests.row_functions.ask", skip=7, limit=50)) == whole[7:57]
    assert texts(opened(transform=ask, dataset=ROWS)) == whole
    assert texts(opened(transform=ask, dataset=Stream(), skip=3)) == whole[3:]
    assert texts(pickle.loads(pickle.dumps(opened(transform=ask)))) == whole
    assert texts(opened(transform=ask, dataset=[row | {"unread": 1} for row in reversed(ROWS)])) == whole[::-1]


@pytest.mark.parametrize("kept", [range(20), range(40, 60), range(80, 100)])
def test_a_transform_that_drops_rows_at_random_keeps_its_share_and_the_same_rows(opened, kept):
    def thin(row, rng):
        return {"text": row["word"]} if int(100 * rng.random()) in kept else None

    whole = texts(opened(transform=thin))
    assert 25 < sum(map(bool, whole)) < 55
    moved = [row | {"unread": 1} for row in reversed(ROWS)]
    assert texts(opened(transform=thin, dataset=moved, ignore=["unread"] * (kept[0] == 40))) == whole[::-1]


def test_rows_that_are_made_of_draws_alone_differ_and_do_not_follow_their_place(opened):
    def invent(row, rng):
        return {"text": str(rng.random())}

    whole = texts(opened(transform=invent))
    assert len({row[0] for row in whole}) == 200
    assert texts(opened(transform=invent, dataset=ROWS[::-1])) == whole[::-1]


def test_columns_and_filters_read_what_the_transform_returns_and_rows_in_memory_stay_as_they_are(opened):
    def edit(row, rng):
        row["words"].append("more")
        return {"q": "?", "a": " ".join(row["words"]), "count": len(row["words"])}

    rows = [{"words": ["one"]}, {"words": ["one", "two"]}]
    source = opened(dataset=rows, transform=edit, columns={"source": "q", "target": "a"}, filters={"count": 3})
    assert texts(source) == texts(source) == [None, ["?", "one two more"]]
    assert rows[0] == {"words": ["one"]}
    with pytest.raises(ConfigError, match="no row has the column 'words'"):
        opened(dataset=rows, transform=edit, columns={"source": "words"})


def test_each_row_gets_one_text_of_a_list_and_the_two_lists_are_drawn_apart(opened):
    rows = [chat("Q", f"A{number}") for number in range(600)]
    source = opened(rows, prefix=["a ", "b ", ""], system_prompt=["x", "y", None])
    drawn = Counter((row[0] if len(row) == 3 else None, row[-2]) for row in texts(source))
    assert drawn.keys() == set(itertools.product(["x", "y", None], ["a Q", "b Q", "Q"]))
    assert min(drawn.values()) > 40
    assert [row[-2] for row in texts(opened(rows, prefix=["a ", "b ", ""], skip=9))] == [
        row[-2] for row in texts(source)[9:]
    ]
    moved = [row | {"id": number} for number, row in enumerate(reversed(rows))]
    assert texts(opened(moved, prefix=["a ", "b ", ""], system_prompt=["x", "y", None])) == texts(source)[::-1]
    assert opened(rows, prefix=["b ", "a ", ""], system_prompt=["x", "y", None]).key != source.key
    assert opened(rows, prefix=["a "]).key == opened(rows, prefix="a ").key


def test_the_images_of_one_class_get_all_the_prompts_wherever_their_folder_lies(opened, tmp_path):
    def prompts(folder):
        (tmp_path / folder).mkdir()
        source = opened(rows, prefix=["a", "b", "c"], media_dir=str(tmp_path / folder))
        return [row.messages[0].parts[-1] for _, row in source.stream(0, 1)]

    rows = [{"image": f"{number}/image.png", "caption": "cat"} for number in range(90)]
    first = prompts("here")
    assert first == prompts("there")
    assert min(map(first.count, "abc")) > 15


MODULE = """
import functools, helpers
TABLE = "FOLDER/table.json"

def unusual():
    return "unusual"

class Asker:
    def __init__(self, rare):
        self.rare = rare

    def __call__(self, row, rng, fallback):
        if row["number"] > 1000:  # no row comes here, so the results show no edit
            return {"text": [self.rare(), unusual(), fallback, open(TABLE).read(), helpers.tidy(row)]}
        return {"question": "?", "answer": row["word"]}

def closing_over(word):
    return lambda: word

transform = functools.partial(Asker(closing_over(helpers.CLOSED)), fallback=helpers.BOUND)
"""
FILES = {
    "rows_code.py": MODULE,
    "helpers.py": "CLOSED, BOUND = {'a', 'b', 'closure'}, 'bound'\ndef tidy(row):\n    return 'helper'\n",
    "table.json": '{"cat": "Katze"}',
}


@pytest.fixture
def key_after(opened, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def key(old="FOLDER", new="FOLDER", **options):
        assert any(old in text for text in FILES.values())
        for name, text in FILES.items():
            (tmp_path / name).write_text(text.replace(old, new).replace("FOLDER", str(tmp_path)))
            monkeypatch.delitem(sys.modules, name.removesuffix(".py"), raising=False)
        return opened(transform="rows_code.transform", **options).key

    return key


def test_the_key_follows_the_source_file_the_bound_values_and_the_version(key_after):
    usual = key_after()
    assert usual is not None
    for old in ["1000", '"unusual"', "Katze", "'closure'", "'bound'"]:
        assert key_after(old, old[:-1] + "9" + old[-1]) != usual, old
    assert key_after("'helper'", "'other'") == usual
    assert len({usual, key_after(version="1"), key_after(version="2")}) == 3


def test_the_key_follows_keep_and_group_by_and_not_exclude(opened, tmp_path):
    (tmp_path / "ids.txt").touch()
    options = [{}, {"exclude": str(tmp_path / "ids.txt")}, {"keep": ["number"]}, {"group_by": "number"}]
    usual, *others = (opened(columns={"text": "word"}, **one).key for one in options)
    assert [key == usual for key in others] == [True, False, False]


def test_a_transform_may_use_a_tokenizer(opened, tiny_model):
    from transformers import AutoTokenizer

    def counting(tokenizer):
        return lambda row, rng: {"text": str(len(tokenizer(row["word"]).input_ids))}

    first, second = (opened(transform=counting(AutoTokenizer.from_pretrained(tiny_model("llava")))) for _ in range(2))
    assert first.key == second.key is not None


@pytest.mark.slow
def test_the_key_is_the_same_in_another_process(key_after, tmp_path):
    key = key_after()
    script = (
        "import sys; from pathlib import Path; from mm_datamodule.mixture.options import parse_dataset;"
        "from mm_datamodule.sources import open_source;"
        "entry = {'path': sys.argv[1], 'transform': 'rows_code.transform'};"
        "print(open_source(parse_dataset('rows', entry, Path()), sys.argv[2]).key)"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONHASHSEED": "7"}
    command = [sys.executable, "-B", "-c", script, *map(str, tmp_path.glob("*.jsonl")), str(tmp_path / "cache")]
    assert subprocess.check_output(command, env=environment, text=True, timeout=120).strip() == key


def test_what_the_code_does_not_show_is_seen_in_the_results_or_leaves_the_index_uncached(opened, monkeypatch, caplog):
    def from_environment(row, rng):
        return {"text": os.getenv("WORD")}

    keys = []
    for word in ("a", "b", "a"):
        monkeypatch.setenv("WORD", word)
        keys.append(opened(transform=from_environment).key)
    assert keys[0] == keys[2] != keys[1]
    assert opened(transform=eval("lambda row, rng: {'text': 'a'}")).key is None
    assert "indexed anew in every run" in caplog.text


@pytest.mark.parametrize(
    "draw",
    [
        itertools.count().__next__,
        lambda: np.random.default_rng().random(),
        lambda: random.random() < 1e-9,
        lambda: np.random.rand() < 1e-9,
        lambda: bool(torch.rand(()) < 1e-9),
    ],
)
def test_a_transform_that_is_not_repeatable_is_named_even_if_it_seldom_differs(opened, draw):
    def fickle(row, rng):
        return {"text": str(draw())}

    with pytest.raises(ConfigError, match=r"transform .*fickle of dataset 'rows' is not repeatable"):
        opened(transform=fickle)


def test_a_transform_may_seed_a_global_generator_from_its_own(opened):
    def seeding(row, rng):
        np.random.seed(rng.getrandbits(32))
        return {"text": str(np.random.rand()), "score": float("nan")}

    assert len({row[0] for row in texts(opened(transform=seeding))}) == 200


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"transform": "clean"}, "function or its dotted path"),
        ({"augment": 3}, "function or its dotted path"),
        ({"transform": "tests.row_functions.absent"}, "cannot import the transform tests.row_functions.absent"),
        ({"augment": lambda image: image}, r"must be a function of \(image, rng\)"),
        ({"transform": lambda row, rng: row.update(text="a")}, "returns None for every row"),
        ({"transform": lambda row, rng: row["word"]}, "must return the row"),
        ({"prefix": []}, "empty list"),
        ({"system_prompt": ["a", 3]}, "must be text"),
    ],
)
def test_mistakes_are_refused_with_the_remedy(opened, options, message):
    with pytest.raises(ConfigError, match=message):
        opened(**options)


def test_a_transforms_own_error_stops_the_run_and_names_the_row_unless_it_calls_the_row_bad(opened):
    def picky(row, rng):
        if row["number"] == 1:
            raise BadSampleError("too odd.")
        return {"text": str(1 / (row["number"] - 2))}

    source = opened(transform=picky)
    with pytest.raises(BadSampleError, match="too odd"):
        source.read(1)
    with pytest.raises(ZeroDivisionError, match="picky, on row 3 of dataset 'rows'"):
        source.read(2)
    with pytest.raises(ConfigError, match="picky cannot be sent to a spawned process"):
        pickle.dumps(source)
