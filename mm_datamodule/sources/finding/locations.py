"""Finding the data files that a dataset's `path` names: a file, a folder, a glob or a brace range."""

import os
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from mm_datamodule.errors import ConfigError
from mm_datamodule.sources.finding.folders import files_of_folder, find_matches
from mm_datamodule.sources.finding.splits import check_glob_has_one_split, files_of_split
from mm_datamodule.storage.files import expand_braces, is_url, split_query
from mm_datamodule.storage.listing import DescribedUrl, look_up_all
from mm_datamodule.storage.servers import WEB


def find_files(paths: str | tuple[str, ...], split: str | None, cache_dir: Path | None = None) -> list[str]:
    """Return the files in the order of their rows: as written, and by name within a glob or a folder.

    If the cache lies among them, its files are left out.
    """
    files = []
    expanded = [
        (path, [path] if os.path.exists(path) else list(expand_braces(path)))
        for path in ([paths] if isinstance(paths, str) else paths)
    ]
    looked_up = look_up_all([pattern for _, patterns in expanded for pattern in patterns if _is_plain_url(pattern)])
    for path, patterns in expanded:
        named, root = [], os.path.dirname(re.split(r"[*?\[{]", path)[0])
        for pattern in patterns:
            matches = _matches(pattern, looked_up, cache_dir)
            if split is None and len(matches) > 1:
                check_glob_has_one_split([match for match, _ in matches], root, pattern)
            for match, is_folder in matches:
                if is_folder:
                    files += files_of_folder(match, split, cache_dir)
                else:
                    named.append(match)
        if named:
            files += named if split is None else files_of_split(named, root, split)
    _check_none_twice(files)
    return files


def _check_none_twice(files: list[str]) -> None:
    """A link such as `latest` may lead to a folder that is also reached by its own name."""
    real_folder = cache(lambda folder: folder if is_url(folder) else os.path.realpath(folder))
    seen: dict[tuple[str, str], str] = {}
    for file in files:
        folder, _, name = file.rpartition("/")
        if (place := (real_folder(folder), name)) in seen:
            also = f", also as {file}" if file != seen[place] else ""
            raise ConfigError(
                f"`path` reaches {seen[place]} twice{also}. Name it once, and repeat data with `*` in the mixture."
            )
        seen[place] = file


def _matches(pattern: str, looked_up: Iterator[DescribedUrl | None], cache_dir: Path | None) -> list[tuple[str, bool]]:
    """Return each match, and whether it is a folder. If it is a plain URL, it is the next one of `looked_up`."""
    if _is_plain_url(pattern):
        if url := next(looked_up):
            return [(url, url.is_folder)]
    elif os.path.exists(pattern):  # a name such as `data[v2].jsonl` is no glob
        return [(pattern, os.path.isdir(pattern))]
    elif _is_glob(pattern) and (matches := find_matches(pattern, cache_dir)):
        return matches
    cause = f"no file matches {pattern}" if _is_glob(pattern) else f"{pattern} does not exist"
    raise ConfigError(f"{cause}. Check `path`; in a registry it is relative to the registry's file.")


def _is_glob(pattern: str) -> bool:
    return any(mark in split_query(pattern)[0] for mark in ("*" if pattern.startswith(WEB) else "*?["))


def _is_plain_url(pattern: str) -> bool:
    return is_url(pattern) and not _is_glob(pattern)
