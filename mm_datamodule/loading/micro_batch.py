"""What a worker sends to the training process."""

from typing import Any, NamedTuple

import torch

from mm_datamodule.batching.batch_info import BatchInfo
from mm_datamodule.types.notices import Notice

_SMALL_BYTES = 2**18


class MicroBatch(NamedTuple):
    """A DataLoader pins the tensors in a named tuple."""

    arguments: dict[str, Any]  # the model's, with media in their compact form
    info: BatchInfo
    has_media: bool = False
    notices: tuple[tuple[int, int, Notice], ...] = ()  # those that a stream has newly met, after their dataset and row

    def __reduce__(self) -> tuple[Any, ...]:
        """Send small tensors as arrays. As tensors they would go through shared memory, at the cost of a file each."""
        small = [
            name
            for name, value in self.arguments.items()
            if type(value) is torch.Tensor and not value.is_floating_point() and value.nbytes <= _SMALL_BYTES
        ]
        arrays = {name: self.arguments[name].numpy() for name in small}
        return _received, (small, self.arguments | arrays, *self[1:])


def _received(small: list[str], arguments: dict[str, Any], *rest: Any) -> MicroBatch:
    return MicroBatch(arguments | {name: torch.from_numpy(arguments[name]) for name in small}, *rest)
