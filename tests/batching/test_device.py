from unittest import mock

import pytest
import torch

from mm_datamodule import PackingCollator
from mm_datamodule.batching.device import to_device


def test_a_packs_layout_is_passed_on_as_it_is():
    batch = PackingCollator()([{"input_ids": [5, 6, 7]}, {"input_ids": [8, 9]}])
    assert to_device(batch, torch.device("meta"))["pack_layout"] is batch["pack_layout"]


@pytest.mark.parametrize(("device", "non_blocking"), [("cuda", True), ("mps", False), ("xpu", False)])
def test_only_a_copy_to_cuda_is_not_waited_for(device, non_blocking):
    """Elsewhere the source may be freed while the copy still reads it, which corrupts the pixels."""
    with mock.patch.object(torch.Tensor, "to") as to:
        to_device({"pixel_values": torch.zeros(2)}, torch.device(device))
    to.assert_called_once_with(torch.device(device), non_blocking=non_blocking)
