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
from pathlib import Path
from typing import Any, TypeAlias

from mm_datamodule.errors import DataError
from mm_datamodule.storage.files import is_url

Info: TypeAlias = dict[str, Any]  # as fsspec describes a file or a folder
Entry: TypeAlias = tuple[str, Info]
Lister: TypeAlias = Callable[[str, str], Iterable[Entry]]  # gives the entries of a folder whose names match a pattern

_FILE, _FOLDER = {"type": "file"}, {"type": "directory"}
_LOOP = {"type": "directory"}  # a link to a folder above it
_OF_THE_DISK = "lost+found"  # which only root may list


def match_glob(pattern: str, list_folder: Lister) -> dict[str, Info]:
    """Return the matches. `list_folder` gets each folder that the pattern reaches, with a slash at its end."""
    parts = pattern.split("/")
    plain = list(takewhile(lambda part: not glob.has_magic(part), parts[:-1]))
    return dict(_walk("".join(f"{part}/" for part in plain), parts[len(plain) :], list_folder))


def glob_local(pattern: str, names_a_file: Callable[[str], bool]) -> list[tuple[str, bool]]:
    """Return each match in the order of their names, and whether it is a folder.

    Unless `names_a_file`, a dead link counts as a folder that cannot be listed, as on a disk that is not mounted.
    """
    found = match_glob(pattern, partial(_list_local, names_a_file))
    return [(path, found[path] is not _FILE) for path in sorted(found)]


def glob_by_folders(filesystem: Any, path: str) -> dict[str, Info]:
    """Return the matches on an fsspec file system. Unlike on a disk, `*` also matches names that start with a dot."""
    return match_glob(path, _RemoteFolders(filesystem))


def _walk(folder: str, parts: Sequence[str], list_folder: Lister) -> Iterator[Entry]:
    part, *rest = parts
    if folder.endswith(f"/{_OF_THE_DISK}/"):
        return
    if part == "**" and rest:
        yield from _walk(folder, rest, list_folder)
    for path, info in list_folder(folder, "*" if part == "**" else part):
        if not rest:
            yield path, info
        if info["type"] == "directory":
            if part == "**" and info is not _LOOP:
                yield from _walk(f"{path}/", parts, list_folder)
            elif part != "**" and rest:
                yield from _walk(f"{path}/", rest, list_folder)


def _list_local(names_a_file: Callable[[str], bool], folder: str, pattern: str) -> list[Entry]:
    kind_of = partial(_kind_of, names_a_file)
    try:
        if not glob.has_magic(pattern):  # a folder may be open to those who know a name in it, and yet not be listed
            os.lstat(folder + pattern)
            return [(folder + pattern, kind_of(folder + pattern))]
        with os.scandir(folder or ".") as entries:
            return [
                (folder + one.name, kind_of(one.path) if one.is_symlink() else _FOLDER if one.is_dir() else _FILE)
                for one in entries
                if (pattern == "*" or fnmatchcase(one.name, pattern)) and (pattern[0] == "." or one.name[0] != ".")
            ]
    except (FileNotFoundError, NotADirectoryError):
        if not _is_dead_link(folder.rstrip("/")):
            return []
        cause = "it is a link that leads nowhere"
    except OSError as error:
        cause = str(error.strerror)
    raise DataError(
        f"The folder {folder.rstrip('/') or '.'} cannot be listed ({cause}), so any data in it would be lost. Mend "
        "that, or set `path` so that it does not reach this folder."
    )


def _kind_of(names_a_file: Callable[[str], bool], path: str) -> Info:
    if os.path.isdir(path):
        is_loop = any(os.path.samefile(path, above) for above in Path(os.path.abspath(path)).parents)
        return _LOOP if is_loop else _FOLDER
    return _FOLDER if not names_a_file(path) and _is_dead_link(path) else _FILE


def _is_dead_link(path: str) -> bool:
    return os.path.islink(path) and not os.path.exists(path)


class _RemoteFolders:
    """Lists each folder once. A web page may link straight to files in folders that have no page of their own."""

    def __init__(self, filesystem: Any) -> None:
        self._filesystem = filesystem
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
            listed = self._filesystem.ls(path, detail=True)
        except (FileNotFoundError, NotADirectoryError):
            return []
        return [self._followed(info) if info["type"] == "link" else info for info in listed]

    def _followed(self, link: Info) -> Info:
        """SFTP lists a link as such, though it may lead to a folder."""
        try:
            return {**self._filesystem.info(link["name"]), "name": link["name"]}
        except FileNotFoundError:
            raise DataError(f"{link['name']} is a link that leads nowhere. Mend it, or narrow `path`.") from None
