"""The file of each row's loss, and the unfinished one from which an interrupted pass goes on.

The unfinished file's first line says which weights and data it is of. Then it has a line for each sample, since the
samples of one row may come at different times.
"""

from array import array
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from mm_datamodule.batching.batch_info import SampleInfo
from mm_datamodule.planning.arrays import Ints
from mm_datamodule.storage.files import write_atomically
from mm_datamodule.types.json_lines import json_line

_FIELDS = ("offset", "dataset", "index", "part", "labels", "loss")


class ScoreFile:
    """Only numbers are held in memory, so that the rows may be many."""

    def __init__(self, path: Path, key: str, datasets: Iterable[str]) -> None:
        self.path, self._unfinished = path, path.with_name(f"{path.name}.unfinished")
        self._datasets = {name: number for number, name in enumerate(datasets)}
        self._values = array("d")  # `_FIELDS` for each sample
        path.parent.mkdir(parents=True, exist_ok=True)
        self._unfinished.touch()
        with self._unfinished.open("r+b") as file:
            heading = json_line({"of": key})
            if file.readline() != heading:
                file.seek(0)
                file.truncate()
                file.write(heading)
            self._end = len(heading)  # of the last whole line
            for line in file:
                if line.endswith(b"\n"):  # a killed process may leave half a line
                    self._note(line)
            file.truncate(self._end)

    def add(self, scored: Iterable[tuple[SampleInfo, float]]) -> None:
        """Append samples, each with its summed loss."""
        with self._unfinished.open("ab") as file:
            for sample, loss in scored:
                line: dict[str, Any] = {
                    "id": sample.id,
                    "dataset": sample.dataset,
                    "file": sample.file,
                    "row": sample.row,
                }
                is_rejected = sample.preferred is False  # a pair is scored by its chosen side
                line |= {"labels": 0, "loss": 0.0} if is_rejected else {"labels": sample.label_tokens, "loss": loss}
                line |= {"columns": dict(sample.columns)} if sample.columns else {}
                file.write(written := json_line(line | {"index": sample.index, "part": sample.part}))
                self._note(written)

    def rows_scored(self, dataset: str) -> Ints:
        """Return the row of each of a dataset's samples that has been scored."""
        samples = self._samples()
        rows: Ints = samples["index"][samples["dataset"] == self._datasets[dataset]].astype(np.int64)
        return rows

    def finish(self) -> int:
        """Write a line for each row, from the highest loss down, and return their number."""
        samples = self._samples()
        dataset_changes, row_changes = (np.diff(samples[name], prepend=-1) != 0 for name in ("dataset", "index"))
        starts = np.flatnonzero(dataset_changes | row_changes)
        labels = np.add.reduceat(samples["labels"], starts)
        losses = np.add.reduceat(samples["loss"], starts) / labels
        with self._unfinished.open("rb") as lines, write_atomically(self.path) as output:
            for place in np.argsort(-np.nan_to_num(losses, nan=np.inf), kind="stable"):
                lines.seek(int(samples["offset"][starts[place]]))
                line = orjson.loads(lines.readline())
                del line["index"], line["part"]
                output.write(json_line(line | {"labels": int(labels[place]), "loss": round(float(losses[place]), 6)}))
        self._unfinished.unlink()
        return len(starts)

    def _note(self, written: bytes) -> None:
        line: dict[str, Any] = orjson.loads(written)
        line |= {"offset": self._end, "dataset": self._datasets[line["dataset"]]}
        self._values.extend(np.nan if line[name] is None else line[name] for name in _FIELDS)
        self._end += len(written)

    def _samples(self) -> np.ndarray:
        """Return each sample once, in the rows' order. A row that was half done is scored again as a whole."""
        samples = np.array(self._values).view([(name, np.float64) for name in _FIELDS])
        keys = np.stack([samples[name] for name in ("dataset", "index", "part")], 1)
        found: np.ndarray = samples[np.unique(keys, axis=0, return_index=True)[1]]
        return found
