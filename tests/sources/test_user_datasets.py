import random
import sys

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from mm_datamodule.errors import BadSampleError, ConfigError
from tests.sources.rows import answers, chat, numbered

MODULE = """
class Lines:
    def __init__(self, paths, tokenizer, ending="", **others):
        self.lines = [tokenizer(line) + ending for path in paths for line in open(path).read().split()]
        self.others = others

    def __len__(self):
        return len(self.lines)

    def __getitem__(self, row):
        return {"text": self.lines[row] + "".join(self.others)}

class Folder(Lines):
    def __init__(self, folder):
        super().__init__(sorted(__import__("glob").glob(folder + "/*.txt")), str)
"""


@pytest.fixture
def lines(tmp_path, monkeypatch, opened):
    (tmp_path / "my_data.py").write_text(MODULE)
    (tmp_path / "lines.txt").write_text("a b")
    monkeypatch.syspath_prepend(tmp_path)

    def source(tokenizer=str.upper, **more):
        init_args = {"paths": [str(tmp_path / "lines.txt")], **more}
        return opened(class_path="my_data.Lines", init_args=init_args, tokenizer=tokenizer, processor=object())

    yield source
    sys.modules.pop("my_data", None)


def test_a_class_gets_only_what_its_constructor_names(lines):
    assert answers(lines(ending="!")) == ["A!", "B!"]


def test_the_key_covers_the_code_the_arguments_and_the_files_that_they_name(tmp_path, lines):
    keys = [lines().key, lines(ending="!").key]
    assert lines().key == keys[0]
    (tmp_path / "lines.txt").write_text("a c")
    keys.append(lines().key)
    (tmp_path / "my_data.py").write_text(MODULE + "# edited")
    keys.append(lines().key)
    assert len(set(keys) - {None}) == 4
    assert lines(transform=object()).key is None


def test_the_key_changes_when_a_class_finds_more_rows_or_others(tmp_path, lines, opened):
    def key():
        return opened(class_path="my_data.Folder", init_args={"folder": str(tmp_path)}).key

    keys = [key()]
    assert key() == keys[0]
    for more in ("a b", "a b a b", "a b a c"):
        (tmp_path / "more.txt").write_text(more)
        keys.append(key())
    assert len(set(keys) - {None}) == 4


def test_a_class_that_cannot_be_built_says_why(lines, opened):
    with pytest.raises(ConfigError, match=r"'tokenizer'.*name a model"):
        lines(tokenizer=None)
    with pytest.raises(ConfigError, match=r"cannot import class_path 'my_data\.Typo'"):
        opened(class_path="my_data.Typo")


class Mixed(Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, row):
        return [lambda: chat(), lambda: {"input_ids": torch.arange(3)}, lambda: None, lambda: {}["bug"]][row]()


def test_an_object_yields_rows_or_samples_and_its_bugs_are_not_skipped(opened):
    source = opened(dataset=Mixed())
    assert (len(source), source.key, source.iterable, source.locate(1)) == (4, None, False, ("Mixed", 2))
    assert source.read(0).messages[1].parts == ("A",)
    assert source.read(1).fields["input_ids"].tolist() == [0, 1, 2]
    with pytest.raises(BadSampleError, match="null"):
        source.read(2)
    with pytest.raises(KeyError):
        list(source.stream(0, 1))


class Naive(IterableDataset):
    def __len__(self):
        return 23

    def __iter__(self):
        return iter(numbered(0, 23))


class SelfSharding(IterableDataset):
    def __iter__(self):
        info = get_worker_info()
        yield from numbered(0, 23)[info.id :: info.num_workers] if info else numbered(0, 23)


class Shuffling(IterableDataset):
    def __iter__(self):
        rows = numbered(0, 23)
        while rows:
            yield rows.pop((random.randrange(99) + np.random.randint(99) + int(torch.randint(99, ()))) % len(rows))


class RankOfTwo(IterableDataset):
    def __init__(self, source, rank):
        self.source, self.rank = source, rank

    def __iter__(self):
        for _, row in self.source.stream(self.rank * 2 + get_worker_info().id, 4):
            random.random()  # what runs between two rows must not disturb the order
            assert get_worker_info() is not None
            yield int(row.messages[1].parts[0])


@pytest.mark.slow
@pytest.mark.parametrize("dataset", [Naive, SelfSharding, Shuffling])
def test_ranks_and_workers_together_see_each_row_once(opened, dataset):
    source = opened(dataset=dataset())
    loaders = [DataLoader(RankOfTwo(source, rank), batch_size=None, num_workers=2, timeout=60) for rank in (0, 1)]
    assert sorted(row for loader in loaders for row in loader) == list(range(23))


def test_the_seed_orders_a_shuffling_stream_and_the_callers_random_state_is_kept(opened):
    source, state = opened(dataset=Shuffling()), random.getstate()
    first, again, other = (list(source.stream(0, 1, seed=seed)) for seed in (0, 0, 1))
    assert first == again != other
    assert random.getstate() == state


def test_skip_and_limit_apply_to_the_whole_stream(opened):
    source = opened(dataset=Naive(), skip=3, limit=5)
    assert [(row, parsed.messages[1].parts[0]) for row, parsed in source.stream(1, 2)] == [(1, "4"), (3, "6")]
    with pytest.raises(ConfigError, match='batching="stream"'):
        len(source)


def test_a_generator_is_refused_since_a_second_epoch_would_be_empty(opened):
    with pytest.raises(ConfigError, match="every epoch"):
        opened(dataset=(row for row in numbered(0, 3)))


def test_a_misspelt_keep_stops_an_iterable_in_every_shard(opened):
    class Rows(IterableDataset):
        def __iter__(self):
            return iter([chat(), chat(ticket=7)])

    assert [row.columns for _, row in opened(dataset=Rows(), keep=("ticket",)).stream(0, 2)] == [{"ticket": None}]
    with pytest.raises(ConfigError, match="'tiket'"):
        list(opened(dataset=Rows(), keep=("tiket",)).stream(1, 2))
