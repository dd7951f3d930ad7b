"""The interface of a container, which gives the rows of one file or object by number."""

from abc import ABC, abstractmethod
from typing import Any

from mm_datamodule.errors import BadSampleError
from mm_datamodule.storage.prefetch import Request
from mm_datamodule.types.budgets import Limits
from mm_datamodule.types.notices import Notice


class Container(ABC):
    """Rows by number. It holds no open file, so it can be pickled and used on both sides of a fork."""

    name: str  # where a user would look for these rows

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, row: int) -> Any:
        """Return the row as it is stored, or raise BadSampleError."""

    def requests_for(self, row: int) -> list[Request]:
        """Return what to prefetch so that reading the row waits for no server."""
        return []

    def locate(self, row: int) -> tuple[str, int]:
        """Return the file and the number by which a user would look the row up."""
        return self.name, row + 1


class AmendedRow(dict[str, Any]):
    """A row that its container has changed, with notices that say so."""

    notices: tuple[Notice, ...] = ()


def check_row_size(size: int, limits: Limits) -> None:
    if size > limits.max_row_bytes:
        raise BadSampleError(
            f"the row has {size:,} bytes, more than limits.max_row_bytes={limits.max_row_bytes:,}. "
            "Raise that limit if the row is sound."
        )
