"""Gemma 3: the tokens of an image see each other in both directions."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from PIL import Image
from torch import Tensor

from mm_datamodule.encoding.families.base import Family, Towers
from mm_datamodule.encoding.media.modality import MediaView, Modality
from mm_datamodule.encoding.media.pixels import RAW
from mm_datamodule.types.conversation import MediaKind
from mm_datamodule.types.sample import Sample


class CroppedImages(Modality):
    """An image is one square, and with the image processor's `do_pan_and_scan` a long one adds crops."""

    resizable = False

    def __init__(self, processor: Any) -> None:
        super().__init__(processor, processor.boi_token)
        self._images = processor.image_processor
        defaults = {name: value for name, value in processor.images_kwargs.items() if name.startswith("pan_and_scan")}
        self._cropping = {name: getattr(self._images, name, None) or value for name, value in defaults.items()}

    def layout(self, view: MediaView) -> int:
        if not self._images.do_pan_and_scan:
            return 0
        return len(self._images.pan_and_scan_batched(torch.empty(0, view.height, view.width), **self._cropping))

    def text(self, view: MediaView) -> str:
        return str(self.processor.replace_image_token({"num_crops": [self.layout(view)]}, 0))

    def seen_size(self, view: MediaView) -> tuple[int, int]:
        return self._images.size.width, self._images.size.height

    def tensors(self, content: Image.Image, view: MediaView) -> dict[str, Tensor]:
        return {"pixel_values": self._images([content], **self._cropping, **RAW)["pixel_values"].to(torch.uint8)}


class Gemma3(Family):
    model_types: ClassVar[tuple[str, ...]] = ("gemma3",)
    processor_type = "Gemma3Processor"
    towers: ClassVar[Towers] = {"image": ("vision_tower",)}
    uses_all_parameters = True
    token_type_field = "token_type_ids"
    separator = 1

    def modality(self, kind: MediaKind) -> Modality | None:
        return CroppedImages(self.processor)

    def wrappers(self, kind: MediaKind) -> tuple[str, str] | None:
        return self.tokenizer.boi_token, self.tokenizer.eoi_token

    def adapt_pack(self, batch: dict[str, Any], samples: Sequence[Sample]) -> dict[str, Any]:
        return with_running_positions(batch, samples)


def with_running_positions(batch: dict[str, Any], samples: Sequence[Sample]) -> dict[str, Any]:
    """Number positions straight through the pack, and mark each edge with one separator at position 0 instead.

    In a pack, the model looks up which tokens are images by their position, not by their place in the row. With
    positions that restart, every sample would get the first one's image layout, and text would see its future.
    Rotary attention depends on the differences of positions alone, so the shift changes nothing else.
    """
    positions = torch.arange(batch["input_ids"].shape[1])
    ends = torch.tensor([len(sample) + 1 for sample in samples[:-1]], dtype=torch.long).cumsum(0)
    positions[ends - 1] = 0
    return batch | {"position_ids": positions[None]}
