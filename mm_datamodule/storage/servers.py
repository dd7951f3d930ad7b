"""Single requests to a server, each with a time-out, and how to tell which version of a file answered.

S3 and HTTP clients can time out on silence, and any other protocol of fsspec gets a deadline for the whole request.
An answer of S3, HTTP or the Hugging Face Hub names the file's version. Elsewhere that takes a second request.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import fsspec
import fsspec.asyn

from mm_datamodule.errors import DataError
from mm_datamodule.storage.background import REQUESTS_AT_ONCE, in_background
from mm_datamodule.types.text import HIDDEN

T = TypeVar("T")

SILENCE_SECONDS = 15.0
DEADLINE_SECONDS = 60.0
CONTENT_TAGS = ("ETag", "etag", "md5Hash", "blob_id")  # what S3, HTTP, Azure, GCS and the Hub call a version
_TIME_TAGS = ("Last-Modified", "LastModified", "last_modified", "updated", "mtime", "modify", "created")
_S3, WEB, HUB = ("s3://", "s3a://"), ("http://", "https://"), "hf://"


class Mark(NamedTuple):
    """What tells one version of a remote file from the next."""

    tag: str
    value: str

    def is_in(self, described: Mapping[str, Any]) -> bool:
        """Return whether an answer names this version. Some stores leave an ETag's quotes out of their listings."""
        return str(described.get(self.tag)).strip('"') == self.value.strip('"')


@dataclass(frozen=True)
class FileStart:
    """A remote file's first bytes, and all that is needed to fetch the others."""

    data: bytes
    size: int
    mark: Mark | None

    def __len__(self) -> int:
        return len(self.data)


class Answer(NamedTuple):
    data: bytes
    described: Mapping[str, Any]  # what it says of the file's version
    size: int | None = None  # of the whole file, if it says


def is_s3(url: str) -> bool:
    return url.startswith(_S3)


def mark_of(info: Mapping[str, Any]) -> Mark | None:
    return next((Mark(tag, str(info[tag])) for tag in (*CONTENT_TAGS, *_TIME_TAGS) if info.get(tag)), None)


def connect(url: str) -> tuple[Any, str]:
    """Return the filesystem and the path. Call it for each request, since a connection does not survive a fork."""
    if f"={HIDDEN}" in url:
        raise DataError(f"{url} comes from a saved config, in which its query was hidden. Give the whole URL.")
    try:
        filesystem, path = fsspec.core.url_to_fs(url, use_listings_cache=False, **_client_options(url))
    except ImportError as error:
        remedy = "pip install 'mm-datamodule[s3]'" if url.startswith(_S3) else error
        raise DataError(f"Reading {url} needs a package that is not installed: {remedy}") from error
    except ValueError as error:
        raise DataError(f"Cannot read {url}: {error}") from error
    if url.startswith(_S3):
        filesystem.retries = 1  # s3fs and botocore would each try five times within each of our tries
    return filesystem, path


def _client_options(url: str) -> dict[str, Any]:
    """Return the client's time-outs and its use of HTTP_PROXY. The user's own fsspec configuration comes first."""
    configured = fsspec.config.conf.get(url.partition("://")[0], {})
    if url.startswith(_S3):
        ours = {"connect_timeout": SILENCE_SECONDS, "read_timeout": SILENCE_SECONDS, "retries": {"max_attempts": 0}}
        connections = {"max_pool_connections": 2 * REQUESTS_AT_ONCE}  # for this batch of rows and the next
        return {"config_kwargs": ours | connections | configured.get("config_kwargs", {})}
    if url.startswith(WEB):
        from aiohttp import ClientTimeout

        timeout = ClientTimeout(total=None, connect=SILENCE_SECONDS, sock_read=SILENCE_SECONDS)
        return {"client_kwargs": {"timeout": timeout, "trust_env": True} | configured.get("client_kwargs", {})}
    return {}


def in_time(url: str, request: Callable[[], T], patience: float) -> T:
    """Make a request, or raise TimeoutError. `patience` is how many times longer than usual it may take."""
    if url.startswith(_S3 + WEB):
        return request()
    return in_background(request).result(DEADLINE_SECONDS * patience)


def describe(url: str, filesystem: Any, path: str) -> dict[str, Any]:
    """Return a file's or a folder's type, size and version, as they are now."""
    if url.startswith(HUB):
        try:  # its listings name a version otherwise than its reads do
            if start := fetch_start(url, filesystem, path, 1):
                return {"type": "file", "size": start.size, "ETag": start.mark and start.mark.value}
        except OSError as error:
            if status_of(error) != 404:  # which is also its answer for a folder
                raise
        forget_listings(url, filesystem)
    return dict(filesystem.info(path))


def forget_listings(url: str, filesystem: Any) -> None:
    """The Hub's client keeps its listings whatever `use_listings_cache` says."""
    if url.startswith(HUB):
        filesystem.invalidate_cache()


def fetch(url: str, filesystem: Any, path: str, start: int, end: int) -> Answer:
    """Ask for a range of a file's bytes. A plain web server ignores the range, and answers from the first byte on."""
    if url.startswith(_S3 + WEB):
        get = _get_from_s3 if url.startswith(_S3) else _get_from_http
        answer: Answer = fsspec.asyn.sync(filesystem.loop, get, filesystem, path, start, end)
        return answer
    if url.startswith(HUB):
        return _get_from_hub(filesystem, path, start, end)
    return Answer(filesystem.cat_file(path, start=start, end=end), {})


def fetch_start(url: str, filesystem: Any, path: str, length: int) -> FileStart | None:
    """Open a file in one request. Return None if the answer cannot tell the file's size and version."""
    if not (url.startswith((*WEB, HUB)) or (is_s3(url) and filesystem.split_path(path)[1])):
        return None
    try:
        data, described, size = fetch(url, filesystem, path, 0, length)
    except Exception as error:
        if status_of(error) == 416:  # an empty file has no first byte
            return None
        raise
    if size is not None and len(data) < min(length, size):
        raise ConnectionError(f"got {len(data)} of {min(length, size)} bytes")
    return None if size is None else FileStart(data, size, mark_of(described))


async def _get_from_s3(filesystem: Any, path: str, start: int, end: int) -> Answer:
    bucket, key, version = filesystem.split_path(path)
    options = filesystem.req_kw | ({"VersionId": version} if version else {}) | {"Range": f"bytes={start}-{end - 1}"}
    response = await filesystem._call_s3("get_object", Bucket=bucket, Key=key, **options)
    try:
        return Answer(await response["Body"].read(), response, _size_in(response.get("ContentRange", "")))
    finally:
        response["Body"].close()


async def _get_from_http(filesystem: Any, path: str, start: int, end: int) -> Answer:
    ours = {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
    options = filesystem.kwargs | {"headers": filesystem.kwargs.get("headers", {}) | ours}
    session = await filesystem.set_session()
    async with session.get(filesystem.encode_url(path), **options) as response:
        response.raise_for_status()
        headers = response.headers
        is_packed = headers.get("Content-Encoding", "identity") not in ("identity", "")
        if response.status == 206:
            if is_packed:  # a part of a packed file cannot be unpacked
                return Answer(b"", headers)
            return Answer(await response.read(), headers, _size_in(headers.get("Content-Range", "")))
        if is_packed or (size := response.content_length) is None:
            return Answer(data := await response.read(), headers, len(data))
        return Answer(await response.content.readexactly(min(end, size)), headers, size)


def _get_from_hub(filesystem: Any, path: str, start: int, end: int) -> Answer:
    """The Hub's own file objects read 5 MiB ahead, and list a file's whole folder to learn its size."""
    from huggingface_hub import get_session, hf_hub_url
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

    file = filesystem.resolve_path(path)
    if not file.path:  # the top folder
        return Answer(b"", {})
    if path.startswith("buckets/"):
        url = filesystem.url(path)
    else:
        options = {"repo_type": file.repo_type, "revision": file.revision, "endpoint": filesystem.endpoint}
        url = hf_hub_url(file.repo_id, file.path_in_repo, **options)
    ours = {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
    headers = build_hf_headers(token=filesystem.token) | ours
    response = get_session().get(url, headers=headers, follow_redirects=True, timeout=SILENCE_SECONDS)
    hf_raise_for_status(response)
    # The Hub names the version as it redirects to the server that holds the bytes.
    first = (response.history or [response])[0]
    version = first.headers.get("X-Linked-Etag") or response.headers.get("ETag")
    size = _size_in(response.headers.get("Content-Range", "")) if response.status_code == 206 else len(response.content)
    return Answer(response.content, {"ETag": version}, size)


def _size_in(content_range: str) -> int | None:
    size = content_range.rpartition("/")[2]
    return int(size) if size.isdecimal() else None


def status_of(error: BaseException) -> int | None:
    """Return the HTTP status behind an error of s3fs, the Hub's client, gcsfs, aiohttp or Azure's client."""
    response = getattr(error.__cause__, "response", None)
    if isinstance(response, dict):
        status: int | None = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        return status
    if type(error) is OSError and str(error).startswith("Forbidden: "):  # gcsfs gives nothing else
        return 403
    holder = getattr(error, "response", error)
    statuses = (getattr(holder, name, None) for name in ("status_code", "status", "code"))
    return next((status for status in statuses if isinstance(status, int)), None)
