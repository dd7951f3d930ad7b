"""What every worker process needs, whether it indexes or loads."""

import gc
import os
from typing import TypeVar

T = TypeVar("T")


def own_cores() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def usable_cores() -> int:
    return len(own_cores())


def prepare_worker(_worker: int) -> None:
    # Workers already fill the cores. A DataLoader holds torch to one thread by itself.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    # A collection writes to each object that it visits, so it would copy the pages shared with the parent.
    gc.freeze()


def unchanged(value: T) -> T:
    """A DataLoader's `collate_fn` for items that are ready as they are."""
    return value
