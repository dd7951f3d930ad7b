"""Media files that each have a caption beside them, as `cat.jpg` has `cat.txt`.

The captions are read whenever the dataset is opened, since nothing cheaper tells that one was edited. They are kept in
the cache as JSON Lines, so that workers hold none of them in memory.
"""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import orjson

from mm_datamodule.errors import BadSampleError, ConfigError, DataError
from mm_datamodule.mixture.spec import DatasetSpec
from mm_datamodule.sources.containers.data_file import DataFile
from mm_datamodule.sources.containers.json_rows import JsonRows
from mm_datamodule.sources.containers.text_rows import decode
from mm_datamodule.sources.fields.vocabulary import KIND_OF_EXTENSION
from mm_datamodule.storage.background import map_at_once
from mm_datamodule.storage.digests import digest
from mm_datamodule.storage.files import is_url, open_binary, shown

_EXTENSIONS = (".txt", ".TXT", ".caption")


def media_kind(location: str) -> str | None:
    return KIND_OF_EXTENSION.get(location.rpartition(".")[2].lower())


def is_caption(location: str) -> bool:
    return location.endswith(_EXTENSIONS)


def caption_names(media: str) -> list[str]:
    """Return the names that a media file's caption may have, such as `cat.txt` and `cat.jpg.txt`."""
    return [stem + extension for extension in _EXTENSIONS for stem in (os.path.splitext(media)[0], media)]


class CaptionedMedia(JsonRows):
    """A row for each media file, and a bad row for each caption that has none. Messages name a row by the file."""

    def __init__(self, locations: Sequence[str], spec: DatasetSpec, cache_dir: Path) -> None:
        media = list(filter(media_kind, locations))
        unpaired = sorted(set(locations) - {name for each in media for name in (each, *caption_names(each))})
        if others := [name for name in unpaired if not is_caption(name)]:
            raise ConfigError(f"`path` reaches both media files and {others[0]}. Narrow it to the one or the other.")
        self.folder = os.path.commonprefix(list(locations)).rpartition("/")[0]  # noqa: RUF071 (it may be a URL)
        files = (media + unpaired)[: None if spec.limit is None else spec.skip + spec.limit]
        lines = "".join(map_at_once(self._line, files) if is_url(self.folder) else map(self._line, files))
        self.digest = digest(lines, length=32)
        listing = DataFile(location="", name=shown(self.folder), digest=self.digest, cache_dir=cache_dir)
        path = listing.derive("captions", lambda output: output.writelines([lines.encode()]))
        super().__init__(listing.copied_to(path), spec)

    def read(self, row: int) -> Any:
        entry = super().read(row)
        if "fault" in entry:
            raise BadSampleError(entry["fault"])
        return {media_kind(entry["name"]): entry["name"], "caption": entry["caption"]}

    def locate(self, row: int) -> tuple[str, int]:
        return f"{self.name}/{orjson.loads(self._spans.read(*self._spans[row][:2]))['name']}", 1

    def _line(self, media: str) -> str:
        entry = {"name": media.removeprefix(f"{self.folder}/").encode(errors="replace").decode()}
        try:
            entry["caption"] = _read_caption(media)
        except BadSampleError as error:
            entry["fault"] = str(error)
        return orjson.dumps(entry).decode() + "\n"


def _read_caption(media: str) -> str:
    if is_caption(media):
        raise BadSampleError("no image, video or sound of a known format has the name of this caption.")
    for name in caption_names(media):
        try:
            with suppress(FileNotFoundError), open_binary(name) as file:
                if caption := decode(file.read(), "its caption").replace("\r\n", "\n").strip():
                    return caption
                raise BadSampleError("its caption is empty.")
        except OSError as error:
            raise DataError(f"Cannot read {name}: {error.strerror or error}.") from error
    raise BadSampleError("it has no caption. Put a .txt file of the same name beside it, or remove it.")
