import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
import torch.multiprocessing

from mm_datamodule.encoding.media.pixels import copied, joined


@pytest.mark.parametrize("side", [4, 1024])
def test_small_and_large_buffers_hold_what_torch_gives_and_can_be_shared(side):
    parts = [torch.randint(256, (1, count, side, side, 3), dtype=torch.uint8) for count in (1, 2)]
    whole = joined(parts, 1)
    assert torch.equal(pickle.loads(ForkingPickler.dumps(whole)), torch.cat(parts, 1))
    floats = copied(whole.movedim(-1, 2), torch.bfloat16)
    assert floats.is_contiguous()
    assert torch.equal(floats, torch.cat(parts, 1).movedim(-1, 2).bfloat16())
