"""Which files a row may name. Whoever wrote a remote dataset must not choose what is read from this machine."""

import re
from collections.abc import Iterable
from urllib.parse import unquote

from mm_datamodule.errors import BadSampleError
from mm_datamodule.media.access import ArchivedPath
from mm_datamodule.types.conversation import Conversation

_STEP_UP = re.compile(r"(^|[/\\])\.\.($|[/\\?#;])")
# fsspec's other protocols include several that lead to local files, such as `local`, `zip` and `simplecache`.
_SERVERS = re.compile(r"(https?|s3a?|gc?s|az|abfss?|adl|hf|s?ftp|oss|oci|(web)?hdfs)://")


def lies_under(location: str, folder: str) -> bool:
    """A server resolves `..`, also if it is percent-encoded, and fsspec reads "a::b" as a chain of URLs."""
    start = folder.rstrip("/") + "/"
    below = location.removeprefix(start)
    return location.startswith(start) and "::" not in below and not _STEP_UP.search(unquote(below))


def check_reach(row: Conversation, folders: Iterable[str]) -> None:
    """Refuse a row from a remote source that names anything but files on servers and files under these folders."""
    for item in row.all_media:
        for source in item.source if isinstance(item.source, tuple) else [item.source]:
            if not isinstance(source, str) or isinstance(source, ArchivedPath):
                continue
            is_remote = _SERVERS.match(source) and "::" not in source
            if not (is_remote or any(lies_under(source, folder) for folder in folders)):
                raise BadSampleError(
                    f"the row comes from a remote source, and names {source:.200}, which may be a file on this "
                    "machine. If the media do lie here, set `media_dir` to a folder that holds them all."
                )
