"""What the bundled modules ask of the Trainer's DataModule. With any other data, these functions return nothing."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from lightning.pytorch import LightningModule

from mm_datamodule.batching.batch_info import BatchInfo
from mm_datamodule.loading.loader import LoaderFactory
from mm_datamodule.run.settings import Split
from mm_datamodule.run.split import OpenSplit
from mm_datamodule.types.sample import IGNORED


def loaders_of(module: LightningModule) -> LoaderFactory | None:
    trainer = module._trainer
    data: Any = getattr(trainer, "datamodule", None)
    owner, loaders = getattr(data, "_latest", None) or (None, None)
    return loaders if owner is trainer and isinstance(loaders, LoaderFactory) else None


def info_of(module: LightningModule, split: Split, batch_idx: int) -> BatchInfo | None:
    """Return the batch's info, or None if it came from another loader, such as one that a subclass has made."""
    if loaders := loaders_of(module):
        with suppress(LookupError):
            return loaders.batch_info(batch_idx, split)
    return None


def has_gained_labels(module: LightningModule, batch: Any, info: BatchInfo) -> bool:
    """Tell whether a user's hook has added labels.

    Counting labels makes the host wait for the device, so they are counted only if the user has overridden a hook.
    """
    if not (has_own_batch_hooks(module) and isinstance(batch, Mapping)):
        return False
    return int((batch["labels"][..., 1:] != IGNORED).sum()) > info.label_tokens


def has_own_batch_hooks(module: LightningModule) -> bool:
    """Tell whether the user has overridden a method of the module or of its DataModule that gets the batch."""
    data = module.trainer.datamodule  # type: ignore[attr-defined]
    hooks = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer", "on_train_batch_start")
    steps = ("training_step", "validation_step", "test_step")
    methods = [getattr(type(owner), name, None) for owner in (module, data) for name in (*hooks, *steps)]
    return any(one and one.__module__.partition(".")[0] not in ("lightning", "mm_datamodule") for one in methods)


def open_splits(module: LightningModule) -> Mapping[Split, OpenSplit]:
    loaders = loaders_of(module)
    return loaders.run.splits if loaders else {}


def dataset_names(module: LightningModule, split: Split) -> list[str]:
    opened = open_splits(module).get(split)
    return [dataset.name for dataset in opened.datasets] if opened else []
