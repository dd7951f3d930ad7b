"""Reading a dataset's `exclude` files."""

import io
import re

import numpy as np
import orjson

from mm_datamodule.errors import ConfigError
from mm_datamodule.index.row_ids import Ids, id_from_text
from mm_datamodule.mixture import DatasetSpec
from mm_datamodule.storage.files import open_binary

_ID = re.compile(r"[0-9a-f]{16}", re.IGNORECASE)


def excluded_ids(spec: DatasetSpec) -> Ids:
    """Return the distinct ids, in order. A line is an id, or a JSON object with an `id`. `#` begins a comment."""
    ids = []
    for path in spec.exclude:
        try:
            with open_binary(path) as file:
                lines = list(io.StringIO(file.read().decode("utf-8-sig"), newline=None))
        except (OSError, UnicodeDecodeError) as error:
            raise ConfigError(f"Dataset {spec.name!r}: its `exclude` file {path} cannot be read: {error}") from error
        for number, line in enumerate(map(str.strip, lines), 1):
            if not line or line.startswith("#"):
                continue
            if not _ID.fullmatch(written := _id_in(line)):
                raise ConfigError(
                    f"{path}, line {number}: {line[:60]!r} is not a row's id. An id has 16 hexadecimal digits, as "
                    "`mm-datamodule show` prints it. Give one a line, or JSON lines that have an `id`."
                )
            ids.append(id_from_text(written))
    return np.unique(np.array(ids, np.int64))


def _id_in(line: str) -> str:
    if not line.startswith("{"):
        return line.partition("#")[0].strip().strip("\"'")
    try:
        return str(orjson.loads(line).get("id"))
    except orjson.JSONDecodeError:
        return ""
