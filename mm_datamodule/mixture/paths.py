"""Paths as a registry or a mixture writes them."""

import glob
import os
import re
from collections import Counter
from collections.abc import Iterable
from itertools import islice
from pathlib import Path

from mm_datamodule.storage.digests import digest
from mm_datamodule.storage.files import MOST_EXPANSIONS, count_expansions, expand_braces, is_url, split_query
from mm_datamodule.types.text import unsigned

_EXPANSIONS_TRIED = 100  # every file of a range must exist, so its first few tell whether it is meant as a path


def absolute(written: str, folder: Path) -> str:
    """Return a path as an absolute one, starting at `folder`. A URL comes back as it is."""
    if is_url(written):
        return written
    path = Path()
    for part in Path(folder, os.path.expanduser(written)).parts:
        # After a symbolic link, `..` does not undo the step before it. Other links stay, since their names count.
        path = Path(os.path.realpath(path)).parent if part == ".." else path / part
    return str(path)


def as_pattern(written: str, folder: Path) -> str:
    """Like `absolute`, but for a glob or a range it escapes any wildcards in the folder's own name."""
    if not is_url(written) and re.search(r"[*?\[{]", written) and not exists(written, folder):
        folder = Path(glob.escape(str(folder)))
    return absolute(written, folder)


def exists(written: str, folder: Path) -> bool:
    """Whether a local file or folder has exactly this name."""
    return bool(written) and "\0" not in written and os.path.exists(os.path.join(folder, os.path.expanduser(written)))


def matches(written: str, folder: Path) -> bool:
    """Whether this name, glob or brace range finds anything on disk."""
    if exists(written, folder):
        return True
    if not written or "\0" in written:
        return False
    if "+" in written and count_expansions(written) > MOST_EXPANSIONS:  # several ranges that were read as one path
        return False
    patterns = islice(expand_braces(os.path.expanduser(written)), _EXPANSIONS_TRIED)
    return any(any(glob.iglob(pattern, root_dir=folder, recursive=True)) for pattern in patterns)


def short_names(locations: set[str], taken: Iterable[str]) -> dict[str, str]:
    """Name each location by its last part, so that moving the data renames nothing. Namesakes keep more parts."""
    names: dict[str, str] = {}
    distinct = set(map(_without_signature, locations))
    for depth in range(1, max((location.count("/") for location in distinct), default=0) + 2):
        tails = {location: _tail(location, depth) for location in distinct - names.keys()}
        used = Counter([*tails.values(), *names.values(), *taken])
        names |= {location: tail for location, tail in tails.items() if used[tail] == 1}
    names |= {location: _whole_name(location) for location in distinct - names.keys()}
    return {location: names[_without_signature(location)] for location in locations}


def _without_signature(location: str) -> str:
    return unsigned(location) if is_url(location) else location


def _tail(location: str, depth: int) -> str:
    return "/".join(split_query(location)[0].rstrip("/").split("/")[-depth:])


def _whole_name(location: str) -> str:
    """URLs may differ only in a query that cannot be shown."""
    path, query = split_query(location)
    return f"{path} ({digest(query, length=6)})" if query else path
