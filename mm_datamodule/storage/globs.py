"""Matching a glob one folder at a time.

The globs of Python and fsspec take a folder that they cannot list for an empty one, and so drop its rows unnoticed.
"""

import glob
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from functools import partial
from itertools import takewhile
from typing import Any, TypeAlias

from mm_datamodule.errors import DataError
from mm_datamodule.storage.files import is_url

Info: TypeAlias = dict[str, Any]  # as fsspec describes a file or a folder
Entry: TypeAlias = tuple[str, Info]
Lister: TypeAlias = Callable[[str, str], Iterable[Entry]]  # gives the entries of a folder whose names match a pattern
Warn: TypeAlias = Callable[[str], None]

_FILE, _FOLDER = {"type": "file"}, {"type": "directory"}


def match_glob(pattern: str, list_folder: Lister) -> dict[str, Info]:
    """Return the matches. `list_folder` gets each folder that the pattern reaches, with a slash at its end."""
    parts = pattern.split("/")
    plain = list(takewhile(lambda part: not glob.has_magic(part), parts[:-1]))
    return dict(_walk("".join(f"{part}/" for part in plain), parts[len(plain) :], list_folder))


def glob_local(pattern: str, warn: Warn) -> list[tuple[str, bool]]:
    """Return each match in the order of their names, and whether it is a folder."""
    return sorted((path, info is _FOLDER) for path, info in match_glob(pattern, partial(_list_local, warn)).items())


def glob_by_folders(filesystem: Any, path: str, warn: Warn) -> dict[str, Info]:
    """Return the matches on an fsspec file system. Unlike on a disk, `*` also matches names that start with a dot."""
    return match_glob(path, _RemoteFolders(filesystem, warn))


def _walk(folder: str, parts: Sequence[str], list_folder: Lister) -> Iterator[Entry]:
    part, *rest = parts
    if part == "**":
        yield from _walk(folder, rest or ["*"], list_folder)
        part, rest = "*", list(parts)
    for path, info in list_folder(folder, part):
        if not rest:
            yield path, info
        elif info["type"] == "directory":
            yield from _walk(f"{path}/", rest, list_folder)


def _list_local(warn: Warn, folder: str, pattern: str) -> list[Entry]:
    try:
        if not glob.has_magic(pattern):  # a folder may be open to those who know a name in it, and yet not be listed
            os.lstat(folder + pattern)
            return [(folder + pattern, _kind_of(folder + pattern))]
        with os.scandir(folder or ".") as entries:
            return [
                (folder + one.name, _kind_of(one.path) if one.is_symlink() else _FOLDER if one.is_dir() else _FILE)
                for one in entries
                if fnmatchcase(one.name, pattern) and (pattern.startswith(".") or not one.name.startswith("."))
            ]
    except (FileNotFoundError, NotADirectoryError):
        if _is_dead_link(folder.rstrip("/")):
            warn(_passed_over(folder, "it is a link that leads nowhere"))
    except PermissionError as error:  # no error, since the root of a disk has a `lost+found`
        warn(_passed_over(folder, error.strerror))
    except OSError as error:
        raise DataError(
            f"Could not list {folder or '.'} ({error.strerror}). Check the disk, then start again."
        ) from error
    return []


def _kind_of(path: str) -> Info:
    """A dead link without an extension counts as a folder, such as one on a disk that is not mounted."""
    return _FOLDER if os.path.isdir(path) or (not os.path.splitext(path)[1] and _is_dead_link(path)) else _FILE


def _is_dead_link(path: str) -> bool:
    return os.path.islink(path) and not os.path.exists(path)


class _RemoteFolders:
    """Lists each folder once. A web page may link straight to files in folders that have no page of their own."""

    def __init__(self, filesystem: Any, warn: Warn) -> None:
        self._filesystem, self._warn = filesystem, warn
        self._listed: set[str] = set()
        self._entries: dict[str, dict[str, Info]] = defaultdict(dict)  # by folder, then by name

    def __call__(self, folder: str, pattern: str) -> list[Entry]:
        if folder not in self._listed:
            self._listed.add(folder)
            for info in self._list(folder):
                if (path := info["name"].rstrip("/")).startswith(folder) and path != folder:
                    self._add(folder, path.removeprefix(folder), info)
        return [(folder + name, info) for name, info in self._entries[folder].items() if fnmatchcase(name, pattern)]

    def _add(self, folder: str, below: str, info: Info) -> None:
        name, _, deeper = below.partition("/")
        self._entries[folder][name] = _FOLDER if deeper else info
        if deeper:
            self._add(f"{folder}{name}/", deeper, info)

    def _list(self, folder: str) -> list[Info]:
        path = folder if is_url(folder) or folder == "/" else folder[:-1]  # only a web server's paths are whole URLs
        try:
            return list(self._filesystem.ls(path, detail=True))
        except (FileNotFoundError, NotADirectoryError):
            return []
        except PermissionError as error:
            self._warn(_passed_over(folder, error.strerror or str(error)))
            return []


def _passed_over(folder: str, cause: str | None) -> str:
    return (
        f"The folder {folder.rstrip('/') or '.'} cannot be opened ({cause}), so no file in it is read. "
        "Mend that if it holds data, or else set `path` so that it does not reach this folder."
    )
