"""Training without a model: each step as the ids of its rows, read off the batches."""

import json
import warnings
from collections import Counter
from itertools import islice

from mm_datamodule import MultimodalDataModule
from mm_datamodule.datamodule import imagined_run
from mm_datamodule.run.state import make_state, restore
from tests.rows import FIRST_ID, ids_in

DATASETS = {"a": range(120), "b": range(200, 270), "c": range(300, 345), "d": range(400, 407)}


def like_large_data(monkeypatch):
    for name, value in {
        "planning.epochs.LEAST_WINDOW": 50,
        "planning.epochs.MOST_WINDOW": 50,
        "planning.planner._DRAWS_AT_A_TIME": 20,
        "planning.groups._BLOCK": 16,
        "index.filtered._BLOCK_ROWS": 32,
        "index.derived.FEWEST_STORED_ROWS": 0,
        "run.row_list._BLOCK": 32,
    }.items():
        monkeypatch.setattr(f"mm_datamodule.{name}", value)


class Training:
    """A plain loop, which goes on from `state` if there is one. `said` has what that warned of."""

    def __init__(self, settings, state=None, **changes):
        self.settings = settings | changes
        self.data = MultimodalDataModule(**self.settings, group_micro_batches=True)
        self._open()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            if state:
                self._load(json.loads(json.dumps(state)))
        self.said = [str(one.message) for one in caught if one.category is UserWarning]
        self._pass, self._done = None, self.state["step"] if state else 0

    def _open(self):
        self.loader = self.data.train_dataloader()

    def _load(self, state):
        self.loader.load_state_dict(state)

    def _rows(self, batch, number):
        return ids_in(batch)

    def _steps(self):
        while True:
            length = len(self.loader)
            for batch in self.loader:
                assert len(self.loader) == length
                number, self._done = self._done, (self._done + 1) % length
                yield self._rows(batch, number), not self._done
            assert not self._done

    def _next(self):
        self._pass = self._pass or self._steps()
        return self._pass

    def steps(self, count):
        return [ids for ids, _ in islice(self._next(), count)]

    def rest_of_epoch(self):
        steps = []
        for ids, is_last in self._next():
            steps.append(ids)
            if is_last:
                return steps

    @property
    def state(self):
        return self.loader.state_dict()

    def close(self):
        """A pass over pairs that is left open would go on checking every optimizer's steps."""
        self._pass.close()

    def changed(self, **changes):
        return type(self)(self.settings, self.state, on_changed_data="continue", **changes)


class Chatting(Training):
    """For rows that carry no id. A step is its samples' datasets and rows, as `batch_info` names them."""

    def _rows(self, batch, number):
        return [(sample.dataset, sample.index) for sample in self.data.batch_info(number).samples]


class Planning(Training):
    """It reads the ids off the plan and loads no row, which is many times faster."""

    def _open(self):
        self.run = imagined_run(self.data)
        self.run.split("train")

    def _load(self, state):
        restore(self.run, state)

    def _steps(self):
        position, train, per_step = (
            self.run.position,
            self.run.split("train"),
            self.run.split("train").micro_batches_per_step,
        )
        tokens = [
            [one.source.read(row).fields["input_ids"] for row in range(len(one.source))] for one in train.datasets
        ]
        ids = [[max(own) - FIRST_ID for own in rows] for rows in tokens]
        while True:
            length = train.steps_in(position.epoch)
            for steps in train.plans.steps(position.epoch, position.step):
                for number in range(len(steps)):
                    samples = steps.samples_of(number * per_step, per_step)
                    position.complete_step(position.epoch, position.step, last=position.step + 1 == length)
                    yield (
                        [ids[dataset][row] for dataset, row in samples[["dataset", "row"]].tolist()],
                        not position.step,
                    )

    @property
    def state(self):
        return make_state(self.run)


def times(steps, rows):
    """How often each of these rows came."""
    counts = Counter(row for ids in steps for row in ids)
    return [counts[row] for row in (DATASETS[rows] if isinstance(rows, str) else rows)]


def assert_in_turn(steps, name):
    """After every step, no row has come twice more often than another."""
    counts = dict.fromkeys(DATASETS[name], 0)
    for number, ids in enumerate(steps):
        for row in ids:
            if row in counts:
                counts[row] += 1
        assert max(counts.values()) - min(counts.values()) <= 1, (name, number)
