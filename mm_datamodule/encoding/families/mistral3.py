"""Mistral 3: Pixtral's images, at their own aspect ratio, with a token after each row of tokens."""

from collections.abc import Hashable, Sequence
from statistics import mode
from typing import Any, ClassVar

import torch
from PIL import Image
from torch import Tensor

from mm_datamodule.encoding.families.base import Family, Towers
from mm_datamodule.encoding.media.modality import MediaView, Modality
from mm_datamodule.encoding.media.pixels import resize
from mm_datamodule.types.conversation import MediaKind


class ImagesInRows(Modality):
    def __init__(self, processor: Any) -> None:
        from transformers.models.pixtral.image_processing_pixtral import get_resize_output_image_size

        super().__init__(processor, processor.image_token)
        self._rounded = get_resize_output_image_size
        self._side: int = processor.patch_size * processor.spatial_merge_size  # one token covers this square
        size = processor.image_processor.size
        self._most = (size.longest_edge,) * 2 if size.longest_edge else (size.height, size.width)

    def layout(self, view: MediaView) -> Hashable:
        return self.seen_size(view)

    def text(self, view: MediaView) -> str:
        return str(self.processor.replace_image_token({"image_sizes": [self.seen_size(view)[::-1]]}, 0))

    def seen_size(self, view: MediaView) -> tuple[int, int]:
        """The processor leaves a very thin image no rows at all, and the model fails on a lone token, so both grow."""
        width, height = view.size_in_budget
        blank = torch.empty(0, height, width)
        height, width = self._rounded(blank, self._most, self._side, "channels_first")
        return max(width, self._side * (2 if height <= self._side else 1)), max(height, self._side)

    def stock_settings(self, views: Sequence[MediaView]) -> dict[str, Any]:
        """The processor bounds the longer side and not the area, so it gets the side that most scaled images have."""
        scaled = [max(view.size_in_budget) for view in views if view.size_in_budget != (view.width, view.height)]
        return {"size": {"longest_edge": min(mode(scaled), *self._most)}} if scaled else {}

    def tensors(self, content: Image.Image, view: MediaView) -> dict[str, Tensor]:
        size = self.seen_size(view)[::-1]
        pixels = resize(content, *size, self.processor.image_processor)
        return {"pixel_values": pixels.permute(2, 0, 1)[None], "image_sizes": torch.tensor([size])}


class Mistral3(Family):
    model_types: ClassVar[tuple[str, ...]] = ("mistral3",)
    processor_type = "PixtralProcessor"
    towers: ClassVar[Towers] = {"image": ("vision_tower",)}
    uses_all_parameters = True
    token_type_field = None

    def modality(self, kind: MediaKind) -> Modality | None:
        return ImagesInRows(self.processor)

    def finish(self, batch: dict[str, Any], dtype: torch.dtype | None = None) -> dict[str, Any]:
        """Make the padding around the smaller images zero again once they are normalised, as the processor's is."""
        finished = super().finish(batch, dtype)
        if getattr(batch.get("pixel_values"), "dtype", None) == torch.uint8 and "image_sizes" in batch:
            pixels = finished["pixel_values"]
            heights, widths = batch["image_sizes"].T[..., None, None, None]
            rows, columns = (torch.arange(count, device=pixels.device) for count in pixels.shape[-2:])
            pixels.masked_fill_((rows[:, None] >= heights) | (columns >= widths), 0)
        return finished
