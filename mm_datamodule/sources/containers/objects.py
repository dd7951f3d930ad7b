"""Datasets that are Python objects: a user's own, and Hugging Face's."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from mm_datamodule.errors import ConfigError, DataError
from mm_datamodule.mixture.spec import DatasetSpec
from mm_datamodule.sources.containers.arrow import row_of
from mm_datamodule.sources.containers.base import Container
from mm_datamodule.sources.containers.data_file import DataFile
from mm_datamodule.storage.digests import digest
from mm_datamodule.types.budgets import Limits


class ObjectRows(Container):
    """A map-style dataset. What its code raises is not caught: only it knows whether the data is at fault."""

    def __init__(self, dataset: Any, name: str) -> None:
        self.name = name
        self._dataset = dataset
        self._count = len(dataset)

    def __len__(self) -> int:
        return self._count

    def read(self, row: int) -> Any:
        return self._dataset[row]


class HuggingFaceRows(ObjectRows):
    """A Hugging Face dataset read as Arrow, so that media stay bytes and are not decoded just to be counted."""

    def __init__(self, dataset: Any, name: str, limits: Limits) -> None:
        super().__init__(dataset.with_format("arrow"), name)
        self._limits = limits

    def read(self, row: int) -> Any:
        return row_of(self._dataset[row], self._limits)


def _is_hugging_face(dataset: Any, *class_names: str) -> bool:
    library = sys.modules.get("datasets")  # whoever has such an object has imported it
    return isinstance(dataset, tuple(getattr(library, name) for name in class_names if hasattr(library, name)))


def choose_split(dataset: Any, split: str | None) -> Any:
    if not _is_hugging_face(dataset, "DatasetDict", "IterableDatasetDict"):
        if split not in (None, "train", str(getattr(dataset, "split", None))):
            raise ConfigError(f"a {type(dataset).__name__} has no split {split!r} to choose. Unset `split`.")
        return dataset
    chosen = split or ("train" if len(dataset) != 1 else next(iter(dataset)))
    if chosen not in dataset:
        raise ConfigError(f"there is no split {chosen!r}. Set `split` to one of {sorted(map(str, dataset))}.")
    return dataset[chosen]


def rows_of_object(dataset: Any, name: str, limits: Limits) -> Container:
    if _is_hugging_face(dataset, "Dataset") and dataset.format["type"] != "custom":  # custom: the user's transform
        return HuggingFaceRows(dataset, name, limits)
    return ObjectRows(dataset, name)


def without_decoding(dataset: Any) -> Iterable[Any]:
    """Keep a Hugging Face stream from decoding the media of the rows that a shard passes over."""
    decodes = _is_hugging_face(dataset, "IterableDataset") and dataset.features
    rows: Iterable[Any] = dataset.decode(False) if decodes else dataset
    return rows


def open_hub(spec: DatasetSpec, cache_dir: Path) -> tuple[Container, str | None]:
    """Load a dataset by name with the `datasets` library, and return it with a digest of its content."""
    try:
        from datasets import load_dataset
    except ImportError as error:
        raise ConfigError("reading a dataset by name needs `pip install 'mm-datamodule[datasets]'`.") from error
    try:
        dataset = load_dataset(spec.hub, spec.hub_config, split=spec.split or "train")
    except (OSError, ValueError) as error:
        raise DataError(f"Cannot load {spec.hub!r}: {error} Check `hub`, `hub_config` and `split`.") from error
    files = [DataFile.identify(entry["filename"], cache_dir).digest for entry in dataset.cache_files]
    return HuggingFaceRows(dataset, str(spec.hub), spec.limits), digest(repr((files, spec.split))) if files else None


def hub_folders() -> tuple[str, ...]:
    """Return where `datasets` keeps the media files that it has downloaded or unpacked."""
    from datasets import config
    from huggingface_hub.constants import HF_HUB_CACHE

    folders = HF_HUB_CACHE, config.HF_DATASETS_CACHE, config.DOWNLOADED_DATASETS_PATH, config.EXTRACTED_DATASETS_PATH
    return tuple(resolve(folder) for folder in map(str, folders) for resolve in (os.path.abspath, os.path.realpath))
