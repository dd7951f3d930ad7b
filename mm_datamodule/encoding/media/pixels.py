"""Resizes and normalises pixels bit for bit as a processor does, but faster. Normalising is left to the device."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

RAW = {"do_rescale": False, "do_normalize": False, "return_tensors": "pt"}  # tells a processor not to normalise
_HUGE_BYTES = 4 * 2**20  # the size from which numpy asks Linux for huge pages


def resize(image: Image.Image | Tensor, height: int, width: int, processor: Any) -> Tensor:
    """Resize to uint8 `[height, width, 3]`. torch resizes 2 to 5 times faster with the channels last."""
    from transformers.image_processing_backends import TorchvisionBackend
    from transformers.image_utils import SizeDict

    if not isinstance(processor, TorchvisionBackend):
        image = Image.fromarray(image.numpy()) if isinstance(image, Tensor) else image
        return torch.from_numpy(np.array(image.resize((width, height), processor.resample)))
    pixels = image if isinstance(image, Tensor) else torch.from_numpy(np.array(image))
    size = SizeDict(height=height, width=width)
    resized: Tensor = TorchvisionBackend.resize(processor, pixels.permute(2, 0, 1), size, processor.resample)
    return resized.permute(1, 2, 0)


def normalise(pixels: Tensor, processor: Any) -> Tensor:
    """Normalise `[..., 3, height, width]` pixels with the settings of an image or video processor."""
    values = copied(pixels, torch.float32)
    if not processor.do_normalize:
        return values.mul_(processor.rescale_factor) if processor.do_rescale else values
    mean, std = torch.tensor(processor.image_mean), torch.tensor(processor.image_std)
    if processor.do_rescale:
        mean, std = mean * (1.0 / processor.rescale_factor), std * (1.0 / processor.rescale_factor)
    mean, std = (numbers.view(-1, 1, 1).to(pixels.device, non_blocking=True) for numbers in (mean, std))
    return values.sub_(mean).div_(std)


def empty(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Allocate large CPU tensors in huge pages. Faulting in torch's small pages takes longer than filling them."""
    size = math.prod(shape) * dtype.itemsize
    if not like.is_cpu or size < _HUGE_BYTES:
        return like.new_empty(tuple(shape), dtype=dtype)
    return torch.from_numpy(np.empty(size, np.uint8)).view(dtype).view(tuple(shape))


def copied(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a contiguous copy."""
    return empty(values, values.shape, dtype).copy_(values)


def joined(parts: list[Tensor], axis: int = 0) -> Tensor:
    """Concatenate as `torch.cat` does, with uint8 pixels going into huge pages."""
    if any(part.dtype != torch.uint8 for part in parts):  # a user's own tensors may need promoting, or gradients
        return torch.cat(parts, axis)
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    return torch.cat(parts, axis, out=empty(parts[0], shape, torch.uint8))
