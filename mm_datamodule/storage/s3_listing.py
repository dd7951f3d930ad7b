"""Listing files on S3, a thousand a request and each with its version.

s3fs's own glob lists a folder twice, and takes a folder whose listing fails for an empty one.
"""

import glob
import os
import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from mm_datamodule.storage.globs import Entry, Info, match_glob
from mm_datamodule.storage.servers import status_of

_NAMES_WORTH_A_PAGE = 8  # a page of a listing takes as long as several requests for one file


def describe_keys(filesystem: Any, bucket: str, keys: Sequence[str]) -> dict[str, Info]:
    """Describe as many of these sorted keys as a listing finds cheaply, at a thousand a request.

    Each page starts at the next key that is wanted. The listing ends once a page holds mostly other files, or if the
    store refuses it, since permission to read does not include permission to list.
    """
    found: dict[str, Info] = {}
    wanted, at = set(keys), 0
    prefix = os.path.commonprefix(list(keys))  # noqa: RUF071 (it need not end with a folder)
    while len(keys) - at >= _NAMES_WORTH_A_PAGE:
        after = max(keys[at][:-1], keys[at - 1] if at else "")
        try:
            page = _page(filesystem, bucket, Prefix=prefix, StartAfter=after)
        except OSError as error:
            if status_of(error) in (*range(400, 500), 501):
                break
            raise
        entries = page.get("Contents", [])
        hits = [entry for entry in entries if entry["Key"] in wanted]
        found |= {entry["Key"]: _as_file(entry) for entry in hits}
        if len(hits) < _NAMES_WORTH_A_PAGE or not page.get("IsTruncated"):
            break
        at = max(at + 1, bisect_right(keys, entries[-1]["Key"]))
    return found


def glob_s3(filesystem: Any, path: str) -> dict[str, Info]:
    """Return what `filesystem.glob(path, detail=True)` does, with one listing for each folder on the way."""
    bucket, pattern, _ = filesystem.split_path(path)
    if "**" in pattern or glob.has_magic(bucket):  # s3fs takes `**` from one flat listing
        return dict(filesystem.glob(path, detail=True))
    found = match_glob(pattern, partial(_matches, filesystem, bucket))
    return {f"{bucket}/{key}": info for key, info in found.items()}


def _matches(filesystem: Any, bucket: str, folder: str, pattern: str) -> Iterator[Entry]:
    options = {"Prefix": folder + re.split(r"[*?\[]", pattern)[0], "Delimiter": "/"}
    while True:
        page = _page(filesystem, bucket, **options)
        entries = [(entry["Key"], _as_file(entry)) for entry in page.get("Contents", [])]
        entries += [(one["Prefix"][:-1], {"type": "directory", "size": 0}) for one in page.get("CommonPrefixes", [])]
        yield from ((key, info) for key, info in entries if key != folder and fnmatchcase(key[len(folder) :], pattern))
        if not page.get("IsTruncated"):
            return
        options["ContinuationToken"] = page["NextContinuationToken"]


def _page(filesystem: Any, bucket: str, **options: str) -> dict[str, Any]:
    return dict(filesystem.call_s3("list_objects_v2", Bucket=bucket, **options, **filesystem.req_kw))


def _as_file(entry: dict[str, Any]) -> Info:
    return entry | {"type": "file", "size": entry["Size"]}
