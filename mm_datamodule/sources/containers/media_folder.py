"""Hugging Face's imagefolder, audiofolder and videofolder, where a metadata file's `file_name` names the media."""

from typing import Any

from mm_datamodule.mixture.spec import DatasetSpec
from mm_datamodule.sources.containers.base import Container
from mm_datamodule.sources.containers.data_file import extension_of, file_name
from mm_datamodule.sources.fields.values import first_of
from mm_datamodule.sources.fields.vocabulary import KIND_OF_COLUMN, KIND_OF_EXTENSION

_NAME_COLUMNS = tuple(
    prefix + column for prefix in ("", "image_", "video_", "audio_") for column in ("file_name", "file_names")
)


def is_metadata_file(location: str) -> bool:
    return file_name(location).startswith("metadata.")


class MediaFolderRows(Container):
    """The rows of a metadata file, with each `file_name` moved to the column of its kind of media."""

    def __init__(self, metadata: Container, spec: DatasetSpec) -> None:
        self.name, self._metadata = metadata.name, metadata
        # Where `columns` names the media, the dataset has said what to read.
        unnamed = _NAME_COLUMNS if spec.columns.keys().isdisjoint(KIND_OF_COLUMN) else ()
        self._columns = [column for column in unnamed if column not in spec.ignore]
        self._kept = {*spec.columns.values(), *(test.column for test in spec.filters), *spec.keep, spec.group_by}

    def __len__(self) -> int:
        return len(self._metadata)

    def locate(self, row: int) -> tuple[str, int]:
        return self._metadata.locate(row)

    def read(self, row: int) -> Any:
        stored = self._metadata.read(row)
        if not isinstance(stored, dict) or first_of(stored, KIND_OF_COLUMN) is not None:
            return stored
        for column in self._columns:
            value = stored.get(column)
            names = value if isinstance(value, list) else [value]
            kinds = [KIND_OF_EXTENSION.get(extension_of(str(name).strip())[1:]) for name in names]
            if first_kind := next(filter(None, kinds), None):
                for name, kind in zip(names, kinds, strict=True):
                    stored[kind or first_kind] = [*(stored.get(kind or first_kind) or ()), name]
                if column not in self._kept:
                    del stored[column]
        return stored
