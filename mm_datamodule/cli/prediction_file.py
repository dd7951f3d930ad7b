"""The file that `predict` writes."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import orjson
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info

from mm_datamodule.run.ranks import gather
from mm_datamodule.run.split import OpenSplit
from mm_datamodule.storage.files import write_atomically
from mm_datamodule.trainer.running_data import open_splits
from mm_datamodule.types.json_lines import json_line


class PredictionFile(Callback):
    """Each rank writes its answers as they come, so that a crash loses none. At the end they are put into one file."""

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        folder = Path(trainer.log_dir or trainer.default_root_dir)
        folder.mkdir(parents=True, exist_ok=True)
        self._own = folder / f"predictions-{trainer.global_rank}.jsonl"
        self._own.write_bytes(b"")

    def on_predict_batch_end(self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any) -> None:
        with self._own.open("ab") as file:
            file.writelines(map(json_line, outputs))

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        split, path = open_splits(pl_module)["predict"], self._own.with_name("predictions.jsonl")
        # The nodes need not share a disk. Processes with one data-parallel rank have the same rows.
        written = dict(reversed(gather((split.ranks.rank, self._own.read_bytes()))))
        if trainer.is_global_zero:
            lines = [orjson.loads(line) for rank in sorted(written) for line in written[rank].splitlines()]
            known = [line for line in lines if isinstance(line, dict)]  # a subclass may return anything
            if len(known) == len(lines):
                lines.sort(key=_order_of(split))
            with write_atomically(path) as file:
                file.writelines(map(json_line, lines))
            failed, cut_off = (sum(bool(line.get(name)) for line in known) for name in ("error", "cut_off"))
            rank_zero_info(
                f"Wrote the predictions to {path}. Rows that failed: {failed:,}. "
                f"Answers that max_new_tokens cut off: {cut_off:,}."
            )
        trainer.strategy.barrier()
        self._own.unlink()


def _order_of(split: OpenSplit) -> Callable[[dict[str, Any]], tuple[int, int, str, int]]:
    """Where each row is a file, as with captions, the files of a folder come in the order of their names."""
    datasets = {one.name: place for place, one in enumerate(split.datasets)}
    files = {(one.name, file): place for one in split.datasets for place, file in enumerate(one.source.file_names)}

    def order(line: dict[str, Any]) -> tuple[int, int, str, int]:
        dataset, file = line.get("dataset", ""), line.get("file", "")
        return datasets.get(dataset, 0), files.get((dataset, file), 0), file, line.get("row", 0)

    return order
