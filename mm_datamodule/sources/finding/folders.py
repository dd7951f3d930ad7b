"""Choosing the data files of a folder: all of them, at any depth. Where that is unclear, the user has to choose."""

import glob
import json
import os
import re
from pathlib import Path
from typing import Any

import orjson

from mm_datamodule.errors import ConfigError
from mm_datamodule.sources.containers import CONTAINERS
from mm_datamodule.sources.containers.captions import caption_names, is_caption, media_kind
from mm_datamodule.sources.containers.data_file import extension_of, file_name, without_compression
from mm_datamodule.sources.containers.media_folder import is_metadata_file
from mm_datamodule.sources.finding.splits import choose_saved_split, folder_files_of_split
from mm_datamodule.storage.files import is_url, open_binary
from mm_datamodule.storage.globs import glob_local
from mm_datamodule.storage.listing import glob_remote

_NO_DATA = re.compile(
    r"(dataset_infos?|dataset_dict|state)\.json|cache-[0-9a-f]{16}\w*\.arrow"  # of Hugging Face's datasets
    r"|((readme|licen[sc]e|requirements)\b.*|notice|copying|citation|changelog|classes|(md5|sha\d+|check)sums?)\.txt"
    r"|.*\.(idx|index|crc|md5|sha\d*|sig|asc|lock|bak|orig|dvc|md|log|py)"  # as in train.jsonl.md5
)


def find_matches(pattern: str, cache_dir: Path | None) -> list[tuple[str, bool]]:
    """Return each match of a glob in the order of their names, and whether it is a folder."""
    if is_url(pattern):
        return glob_remote(pattern)
    matches, cache = glob_local(pattern, _names_a_file), f"{cache_dir}/"
    if cache_dir is None or pattern.startswith(cache):  # the user keeps data in it
        return matches
    return [match for match in matches if not f"{match[0]}/".startswith(cache)]


def files_of_folder(folder: str, split: str | None, cache_dir: Path | None) -> list[str]:
    folder = folder.rstrip("/")
    matches = find_matches(glob.escape(folder) + "/**", cache_dir)
    files = [name for name, is_folder in matches if not is_folder and name.find("/.", len(folder)) < 0]
    media = list(filter(media_kind, files))
    others = [name for name in files if not media_kind(name)]
    if f"{folder}/dataset_dict.json" in others:
        splits = _read_json(f"{folder}/dataset_dict.json")["splits"]
        return files_of_folder(f"{folder}/{choose_saved_split(splits, split, folder)}", None, cache_dir)
    if f"{folder}/state.json" in others and f"{folder}/dataset_info.json" in others:
        state = _read_json(f"{folder}/state.json")
        choose_saved_split([state.get("_split") or "train", os.path.basename(folder), "train"], split, folder)
        return [f"{folder}/{entry['filename']}" for entry in state["_data_files"]]
    data = list(filter(_may_hold_rows, others))
    if media and all(map(is_caption, data)):
        _check_captions_exist(media, data, folder)
        return folder_files_of_split(sorted(media + data), folder, split)
    if not data:
        raise ConfigError(f"{folder} holds no data file. These are read: {', '.join(CONTAINERS)}.")
    _check_json_beside_media(data, media, folder)
    data = folder_files_of_split(data, folder, split)
    _check_one_kind(data, folder)
    return data


def _names_a_file(name: str) -> bool:
    return bool(media_kind(name)) or is_caption(name) or extension_of(name) in CONTAINERS


def _may_hold_rows(location: str) -> bool:
    """This includes `a.jsonl.lz4` and `a.parquet.part`, so that they are refused and not passed over."""
    name = file_name(location)
    inner = os.path.splitext(name)[0]
    return not _NO_DATA.fullmatch(name) and (_names_a_file(name) or extension_of(inner) in CONTAINERS)


def _check_captions_exist(media: list[str], texts: list[str], folder: str) -> None:
    captions = set(texts)
    if not any(name in captions for each in media for name in caption_names(each)):
        raise ConfigError(
            f"{folder} holds no data file for its media. Add a metadata.csv or metadata.jsonl with a file_name column, "
            "or put a .txt caption of the same name beside each file."
        )


def _check_json_beside_media(data: list[str], media: list[str], folder: str) -> None:
    """Catch a JSON file for each media file, as img2dataset writes them. Read as rows, these would have no media."""
    stems = {name.removesuffix(".json") for name in data if name.endswith(".json")}
    if not stems or not (item := next((name for name in media if name.rpartition(".")[0] in stems), None)):
        return
    stem, extension = os.path.splitext(item)
    name = os.path.basename(item)
    with open_binary(f"{stem}.json") as file:
        content = file.read()
    if name.encode(errors="replace") not in content and json.dumps(name)[1:-1].encode() not in content:
        raise ConfigError(
            f"{stem}.json does not name {name} beside it, so as a row it would be without that file. To read them "
            f"together, pack the folder as a tar file, which is read as WebDataset. For media with .txt captions, set "
            f"`path` to {folder}/**/*{extension}. Otherwise name the data files in `path`."
        )


def _check_one_kind(data: list[str], folder: str) -> None:
    """Files of another kind may be more rows, a copy of the same rows, or mere notes. Only the user knows which."""
    by_plain_name: dict[str, str] = {}
    for name in data:
        if (twin := by_plain_name.setdefault(without_compression(name), name)) != name:
            raise ConfigError(f"{twin} and {name} may hold the same rows. Remove one, or name the files in `path`.")
    examples = list({_kind(name): name for name in data}.values())
    if len(examples) > 1:
        table = next((name for name in examples if not is_caption(name)), examples[0])
        raise ConfigError(
            f"{folder} holds data files of several kinds, such as {examples[0]} and {examples[1]}. Name those to read "
            f"in `path`, as a list or with a glob such as {folder}/**/*{extension_of(table)}*."
        )


def _kind(location: str) -> object:
    extension = extension_of(location)
    return CONTAINERS.get(extension), is_metadata_file(location) and extension != ".json"


def _read_json(location: str) -> Any:
    with open_binary(location) as file:
        return orjson.loads(file.read())
