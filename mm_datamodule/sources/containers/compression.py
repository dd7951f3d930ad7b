"""Compressed data files, which are known by their last extension."""

import bz2
import gzip
import lzma
import shutil
import zipfile
import zlib
from collections.abc import Callable
from typing import Any, BinaryIO

from mm_datamodule.errors import DataError


class _NotOneFile(Exception):
    """A zip holds this many files."""


def _open_zstd(stored: BinaryIO) -> Any:
    import pyarrow as pa  # Python has its own from 3.14 on

    return pa.CompressedInputStream(stored, "zstd")


def _open_zip(stored: BinaryIO) -> Any:
    archive = zipfile.ZipFile(stored)
    names = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX/")]
    if len(names) != 1:
        raise _NotOneFile(len(names))
    return archive.open(names[0])


DECOMPRESSORS: dict[str, Callable[[BinaryIO], Any]] = {
    ".gz": gzip.open,
    ".tgz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
    ".zstd": _open_zstd,
    ".zip": _open_zip,
}


def decompress(stored: BinaryIO, output: BinaryIO, extension: str, name: str) -> None:
    try:
        shutil.copyfileobj(DECOMPRESSORS[extension](stored), output, 2**20)
    except _NotOneFile as count:
        raise DataError(
            f"{name} holds {count} files, but a zip is read as a data file only if it holds one. Unpack it. If it "
            "holds the media that your rows name, give it as `media_dir` instead."
        ) from None
    except (OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        if getattr(error, "errno", None):  # the disk's fault; a decompressor's own complaints have no number
            raise
        kind = "gzip" if extension.endswith("gz") else extension[1:]
        raise DataError(f"{name} is not a whole {kind} file ({error}). Fetch it again, or unpack it.") from error
