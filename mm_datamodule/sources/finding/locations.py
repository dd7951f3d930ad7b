"""Finding the data files that a dataset's `path` names: a file, a folder, a glob or a brace range."""

import glob
import json
import os
import re
import warnings
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import orjson

from mm_datamodule.errors import ConfigError
from mm_datamodule.sources.containers import CONTAINERS
from mm_datamodule.sources.containers.captions import caption_names, is_caption, media_kind
from mm_datamodule.sources.containers.data_file import extension_of, file_name
from mm_datamodule.sources.containers.media_folder import is_metadata_file
from mm_datamodule.sources.finding.known_folders import Search, search_once
from mm_datamodule.sources.finding.splits import check_one_split, choose_saved_split, files_of_split
from mm_datamodule.storage.files import expand_braces, is_url, open_binary
from mm_datamodule.storage.globs import Warn, glob_local
from mm_datamodule.storage.listing import DescribedUrl, glob_remote, look_up_all

_METADATA = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}
_MAX_DEPTH = 4
# A folder's CSV, text and otherwise compressed files are read only if it has none of these, as they may be mere notes.
_FIRST_CHOICE = re.compile(r".*\.(jsonl|ndjson|json|parquet|pq|arrow|feather|tar|tgz)(\.gz)?", re.DOTALL)
_NOTES = re.compile(r"(readme|licen[sc]e|notice|copying|requirements|citation)\b[^/]*\.txt")


def find_files(paths: str | tuple[str, ...], split: str | None, cache_dir: Path) -> list[str]:
    """Return the files in the order of their rows: as written, and by name within a glob or a folder."""
    files = []
    expanded = [
        (path, [path] if os.path.exists(path) else list(expand_braces(path)))
        for path in ([paths] if isinstance(paths, str) else paths)
    ]
    looked_up = look_up_all([pattern for _, patterns in expanded for pattern in patterns if _is_plain_url(pattern)])
    for path, patterns in expanded:
        named = []
        for pattern in patterns:
            for match, is_folder in _matches(pattern, looked_up):
                if is_folder:
                    files += _files_of_folder(match, split, cache_dir)
                else:
                    named.append(match)
        if named:
            root = os.path.dirname(re.split(r"[*?\[{]", path)[0])
            files += named if split is None else files_of_split(named, root, split)
    if repeated := [name for name, count in Counter(files).items() if count > 1]:
        raise ConfigError(f"`path` reaches {repeated[0]} twice. Name it once, and repeat data with `*` in the mixture.")
    return files


def _matches(pattern: str, looked_up: Iterator[DescribedUrl | None]) -> list[tuple[str, bool]]:
    """Return each match, and whether it is a folder. If it is a plain URL, it is the next one of `looked_up`."""
    if _is_plain_url(pattern):
        if url := next(looked_up):
            return [(url, url.is_folder)]
    elif os.path.exists(pattern):  # a name such as `data[v2].jsonl` is no glob
        return [(pattern, os.path.isdir(pattern))]
    elif _is_glob(pattern):
        passed_over: list[str] = []
        matches = _glob(pattern, passed_over.append)
        _give_warnings(passed_over)
        if matches:
            return matches
    cause = f"no file matches {pattern}" if _is_glob(pattern) else f"{pattern} does not exist"
    raise ConfigError(f"{cause}. Check `path`; in a registry it is relative to the registry's file.")


def _is_glob(pattern: str) -> bool:
    return any(character in pattern for character in ("*" if pattern.startswith("http") else "*?["))


def _is_plain_url(pattern: str) -> bool:
    return is_url(pattern) and not _is_glob(pattern)


def _glob(pattern: str, warn: Warn) -> list[tuple[str, bool]]:
    return (glob_remote if is_url(pattern) else glob_local)(pattern, warn)


def _give_warnings(messages: list[str]) -> None:
    for warning in dict.fromkeys(messages):
        warnings.warn(warning, stacklevel=1)


def _files_of_folder(folder: str, split: str | None, cache_dir: Path) -> list[str]:
    search = partial(_search, folder, split)
    found = search() if is_url(folder) else search_once(folder, split, cache_dir, search)
    _give_warnings(found.warnings)
    return found.files


def _search(folder: str, split: str | None) -> Search:
    search = Search()
    try:
        search.files = _choose_files(folder, split, search)
    except ConfigError:
        _give_warnings(search.warnings)  # a folder that could not be opened may be why no file was found
        raise
    return search


def _choose_files(folder: str, split: str | None, search: Search) -> list[str]:
    """Return the data files nearest to the top. If they are of the first choice, no folder below them is listed."""
    folder = folder.rstrip("/")
    levels: list[list[str]] = []
    for depth in range(1, _MAX_DEPTH + 1):
        entries = _glob(glob.escape(folder) + "/*" * depth, search.warnings.append)
        files = [name for name, is_folder in entries if not is_folder]
        search.entries += len(entries)
        search.depends_on += [name for name, is_folder in entries if is_folder or os.path.basename(name) in _METADATA]
        if f"{folder}/dataset_dict.json" in files:
            splits = _read_json(f"{folder}/dataset_dict.json")["splits"]
            return _choose_files(f"{folder}/{choose_saved_split(splits, split, folder)}", None, search)
        if {f"{folder}/state.json", f"{folder}/dataset_info.json"} <= set(files):
            state = _read_json(f"{folder}/state.json")
            choose_saved_split([state.get("_split") or "train", os.path.basename(folder), "train"], split, folder)
            return [f"{folder}/{entry['filename']}" for entry in state["_data_files"]]
        levels.append([name for name in files if not _is_metadata(name)])
        if chosen := [name for name in levels[-1] if _FIRST_CHOICE.fullmatch(file_name(name))]:
            _check_media_beside(chosen, levels[-1], search)
            break
    else:
        chosen = _second_choice(levels, folder, search.warnings.append)
    if len({CONTAINERS[extension_of(name)] for name in filter(_holds_rows, chosen)}) > 1:
        extensions = sorted({extension_of(name) for name in chosen})
        raise ConfigError(
            f"{folder} holds {' and '.join(extensions)} files. Choose with a glob, such as *{extensions[-1]}."
        )
    search.depends_on += chosen
    _warn_of_unread([name for level in levels for name in level], chosen, search)
    if split is None:
        check_one_split(chosen, folder)
    return chosen if split is None else files_of_split(chosen, folder, split)


def _second_choice(levels: list[list[str]], folder: str, warn: Warn) -> list[str]:
    """Choose among a folder's files, given by depth: tables, or else media with captions, or else plain text."""
    for files in levels:
        if tables := list(filter(_holds_rows, files)):
            return list(filter(is_metadata_file, tables)) or tables
    files = [name for level in levels for name in level]
    if media := list(filter(media_kind, files)):
        everything = [name for name, is_folder in _glob(glob.escape(folder) + "/**/*", warn) if not is_folder]
        captions = {name for name in everything if is_caption(name) and not _is_metadata(name)}
        if any(name in captions for each in media for name in caption_names(each)):
            return [name for name in everything if name in captions or (media_kind(name) and not _is_metadata(name))]
        raise ConfigError(
            f"{folder} holds no data file for its media. Add a metadata.csv or metadata.jsonl with a file_name column, "
            "or put a .txt caption of the same name beside each file."
        )
    if texts := [name for name in files if extension_of(name) == ".txt"]:
        return texts
    raise ConfigError(f"{folder} holds no data file. These are read: {', '.join(CONTAINERS)}.")


def _check_media_beside(chosen: list[str], files: list[str], search: Search) -> None:
    """Catch a JSON file for each media file, as img2dataset writes them. Read as rows, these would have no media."""
    media = {os.path.splitext(name)[0]: name for name in filter(media_kind, files)}
    if not all(name.removesuffix(".json") in media for name in chosen):
        return
    item = media[chosen[0].removesuffix(".json")]
    name, folder = os.path.basename(item), os.path.dirname(item)
    with open_binary(chosen[0]) as file:
        content = file.read()
    if name.encode(errors="replace") in content or json.dumps(name)[1:-1].encode() in content:
        return
    cause = f"{chosen[0]} does not name {name} beside it, so as a row it would be without that file."
    remedy = (
        f"pack the folder as a tar file, which is read as WebDataset. For the JSON files alone, use {folder}/*.json."
    )
    if set(files).isdisjoint(caption_names(item)):
        search.warnings.append(f"{cause} To read them together, {remedy}")
    else:
        captions = f"For the media with their captions, set `path` to {folder}/*{os.path.splitext(name)[1]}."
        raise ConfigError(f"{cause} {captions} To read the JSON too, {remedy}")


def _warn_of_unread(files: list[str], chosen: list[str], search: Search) -> None:
    """Warn of data files that are passed over, unless they are the compressed form of one that is read."""
    read = set(chosen)
    if unread := [name for name in filter(_holds_rows, files) if read.isdisjoint([name, os.path.splitext(name)[0]])]:
        search.warnings.append(f"{chosen[0]} is read, but {unread[0]} is not. To choose, name the files in `path`.")


def _holds_rows(location: str) -> bool:
    return extension_of(location) in CONTAINERS and extension_of(location) != ".txt"


def _is_metadata(location: str) -> bool:
    name = os.path.basename(location)
    return name in _METADATA or name.startswith(".") or bool(_NOTES.fullmatch(name.lower()))


def _read_json(location: str) -> Any:
    with open_binary(location) as file:
        return orjson.loads(file.read())
