"""Finding remote files with few requests, and keeping what the server said of each so that nobody asks again."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Self

from mm_datamodule.storage.background import map_at_once
from mm_datamodule.storage.files import ask_server, remote_info
from mm_datamodule.storage.globs import Info, glob_by_folders
from mm_datamodule.storage.s3_listing import describe_keys, glob_s3
from mm_datamodule.storage.servers import Mark, forget_listings, is_s3, mark_of

# Their own globs take a whole tree from one listing, and raise if that fails.
_LISTED_AS_A_WHOLE = ("gs://", "gcs://", "az://", "abfs://", "abfss://", "hf://")


class DescribedUrl(str):
    """A URL that its server has just described."""

    is_folder: bool
    version: tuple[int | None, Mark | None]  # the file's size and mark

    @classmethod
    def of(cls, url: str, info: Mapping[str, Any]) -> Self:
        described = cls(url)
        described.is_folder, described.version = info["type"] == "directory", (info["size"], mark_of(info))
        return described


def look_up(url: str) -> DescribedUrl:
    return DescribedUrl.of(url, remote_info(url))


def look_up_all(urls: Sequence[str]) -> Iterator[DescribedUrl | None]:
    """Describe each URL in turn, with None for one that does not exist. What no listing tells is asked for at once."""
    listed = _listed(urls)
    asked = map_at_once(_look_up_if_there, (url for url in urls if url not in listed))
    return (listed[url] if url in listed else next(asked) for url in urls)


def glob_remote(pattern: str) -> list[tuple[str, bool]]:
    """Return each match in the order of their names, and whether it is a folder."""

    def search(filesystem: Any, path: str) -> list[tuple[str, bool]]:
        matches = []
        if is_s3(pattern):
            found = glob_s3(filesystem, path)
        elif pattern.startswith(_LISTED_AS_A_WHOLE):
            forget_listings(pattern, filesystem)
            found = filesystem.glob(path, detail=True)
        else:
            found = glob_by_folders(filesystem, path)
        for name, info in found.items():
            url = filesystem.unstrip_protocol(name)
            # Other protocols may list a file without its version, or spell that otherwise than they do in a read.
            matches.append((DescribedUrl.of(url, info) if is_s3(url) else url, info["type"] == "directory"))
        return sorted(matches)

    try:
        return ask_server(pattern, search)
    except FileNotFoundError:
        return []


def _look_up_if_there(url: str) -> DescribedUrl | None:
    try:
        return look_up(url)
    except FileNotFoundError:
        return None


def _listed(urls: Sequence[str]) -> dict[str, DescribedUrl]:
    keys: dict[str, set[str]] = defaultdict(set)  # by the bucket's URL
    for url in filter(is_s3, urls):
        scheme, _, path = url.partition("://")
        bucket, _, key = path.partition("/")
        if key:
            keys[f"{scheme}://{bucket}"].add(key)
    return {
        f"{bucket}/{key}": DescribedUrl.of(f"{bucket}/{key}", info)
        for bucket, names in keys.items()
        for key, info in ask_server(f"{bucket}/{min(names)}", partial(_list, sorted(names))).items()
    }


def _list(keys: list[str], filesystem: Any, path: str) -> dict[str, Info]:
    return describe_keys(filesystem, filesystem.split_path(path)[0], keys)
