"""Telling training files from test files, by the names in their paths."""

import os
import re
from collections.abc import Collection

from mm_datamodule.errors import ConfigError
from mm_datamodule.sources.containers.captions import media_kind

_SPLITS = ("train", "validation", "valid", "val", "dev", "test", "testing", "eval", "evaluation")


def choose_saved_split(splits: Collection[str], split: str | None, where: str) -> str:
    chosen = split or ("train" if len(splits) > 1 else next(iter(splits)))
    if chosen not in splits:
        raise ConfigError(f"{where} has no split {chosen!r}. Set `split` to one of {sorted(set(splits))}.")
    return chosen


def _names_split(location: str, root: str, split: str) -> bool:
    return bool(re.search(rf"(?<![a-z]){re.escape(split)}(?![a-z])", location.removeprefix(root), re.IGNORECASE))


def _split_paths(files: list[str]) -> list[str]:
    """Return what may name each file's split. For captioned media that is the folder: `train.jpg` shows a train."""
    return list(map(os.path.dirname, files)) if any(map(media_kind, files)) else files


def _splits_named(files: list[str], root: str) -> list[str]:
    names = "\n".join(name.removeprefix(root) for name in files)
    return [split for split in _SPLITS if _names_split(names, "", split)]


def folder_files_of_split(files: list[str], folder: str, split: str | None) -> list[str]:
    """Return a folder's files of one split. A file whose name tells no split may be training data, so it stops that."""
    if split is None:
        _check_one_split(files, folder)
        return files
    chosen = files_of_split(files, folder, split)
    if split == "train" and len(chosen) < len(files):
        for name, path in zip(files, _split_paths(files), strict=True):
            if not any(_names_split(path, folder, known) for known in _SPLITS):
                raise ConfigError(
                    f"{name} names no split, unlike the files beside it, so it is unclear whether to train on it. "
                    "Name the training files in `path`, as a list or with a glob."
                )
    return chosen


def _check_one_split(files: list[str], folder: str) -> None:
    """Refuse a folder with several splits, since reading it whole would mix its test rows into training."""
    files = _split_paths(files)
    splits = _splits_named(files, folder)
    for split in splits:
        if split != "train" and not all(_names_split(name, folder, split) for name in files):
            raise ConfigError(
                f"{folder} holds {split!r} files beside others, and reading them all would mix the splits. Set "
                f"`split` to one of {splits}, or name the files in `path`."
            )


def check_glob_has_one_split(matches: list[str], root: str, pattern: str) -> None:
    splits = _splits_named(_split_paths(matches), root)
    if "train" in splits and len(splits) > 1:
        raise ConfigError(
            f"{pattern} reaches the splits {splits}, and reading them all would mix them. Set `split` to one, or give "
            "`path` a glob for each split that you want."
        )


def files_of_split(files: list[str], root: str, split: str) -> list[str]:
    """Files belong to a split by name. Those that name none are all "train", as they are for Hugging Face."""
    paths = _split_paths(files)
    if chosen := [name for name, path in zip(files, paths, strict=True) if _names_split(path, root, split)]:
        return chosen
    unnamed = len(files) == 1 or not _splits_named(paths, root)
    if unnamed and split in ("train", os.path.basename(root)):
        return files
    raise ConfigError(
        f"no data file under {root} has the split {split!r} in its name. Unset `split`; to choose rows by a column "
        "use `filters`, and by position `skip` and `limit`."
    )
