"""Containers: rows by number, as they are stored."""

from collections.abc import Callable

from mm_datamodule.errors import ConfigError
from mm_datamodule.mixture.spec import DatasetSpec
from mm_datamodule.sources.containers.arrow import open_arrow, open_parquet
from mm_datamodule.sources.containers.base import Container
from mm_datamodule.sources.containers.csv_rows import CsvRows
from mm_datamodule.sources.containers.data_file import DataFile, extension_of
from mm_datamodule.sources.containers.json_object import open_json
from mm_datamodule.sources.containers.text_rows import TextRows
from mm_datamodule.sources.containers.webdataset import TarShard

CONTAINERS: dict[str, Callable[[DataFile, DatasetSpec], Container]] = {
    ".jsonl": open_json,
    ".ndjson": open_json,
    ".json": open_json,
    ".parquet": open_parquet,
    ".pq": open_parquet,
    ".arrow": open_arrow,
    ".feather": open_arrow,
    ".tar": TarShard,
    ".tgz": TarShard,
    ".csv": CsvRows,
    ".tsv": CsvRows,
    ".txt": TextRows,
}


def container_for(location: str, spec: DatasetSpec) -> Callable[[DataFile, DatasetSpec], Container]:
    extension = extension_of(location)
    if extension in (".xlsx", ".xls", ".ods"):
        raise ConfigError(f"{location} is a workbook. Save the sheet as CSV UTF-8.")
    if extension not in CONTAINERS:
        raise ConfigError(f"{location} is not a kind of data file that is read. Those are: {', '.join(CONTAINERS)}.")
    if spec.rows_key is not None and CONTAINERS[extension] is not open_json:
        raise ConfigError(f"rows_key names a list in a JSON file, and has no effect on {location}. Remove it.")
    return CONTAINERS[extension]
