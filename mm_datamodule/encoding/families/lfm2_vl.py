"""LFM2-VL: an image at its own aspect ratio, or if it is large a grid of tiles and a thumbnail, as padded patches."""

from collections.abc import Collection, Hashable
from itertools import product
from typing import Any, ClassVar

import torch
from PIL import Image
from torch import Tensor

from mm_datamodule.encoding.families.base import Family, Towers
from mm_datamodule.encoding.families.stock import StockImages
from mm_datamodule.encoding.media.modality import MediaView, Modality
from mm_datamodule.encoding.media.pixels import RAW, normalise
from mm_datamodule.types.conversation import MediaKind


class PaddedPatches(StockImages):
    def seen_size(self, view: MediaView) -> tuple[int, int]:
        """Stretch an image so thin that one row of its tokens is more than the processor has room for."""
        width, height = view.size_in_budget
        shortest = -(-max(width, height) // self.processor.image_processor.max_image_tokens)
        return max(width, shortest), max(height, shortest)

    def layout(self, view: MediaView) -> Hashable:
        return super().layout(MediaView(*self.seen_size(view)))

    def text(self, view: MediaView) -> str:
        return super().text(MediaView(*self.seen_size(view)))

    def tensors(self, content: Image.Image, view: MediaView) -> dict[str, Tensor]:
        fields = self.processor.image_processor([content.resize(self.seen_size(view))], **RAW)
        pixels = fields["pixel_values"].to(torch.uint8)
        return {"pixel_values": pixels} | {name: fields[name] for name in ("pixel_attention_mask", "spatial_shapes")}


class Lfm2VL(Family):
    model_types: ClassVar[tuple[str, ...]] = ("lfm2_vl",)
    processor_type = "Lfm2VlProcessor"
    towers: ClassVar[Towers] = {"image": ("vision_tower",)}
    token_type_field = None

    def modality(self, kind: MediaKind) -> Modality | None:
        return PaddedPatches(self.processor, self.processor.image_token, ("", ""), self.image_layout)

    def image_layout(self, width: int, height: int) -> Hashable:
        """The size of the image or its thumbnail, and the grid of tiles if it has one."""
        from transformers.models.lfm2_vl.image_processing_lfm2_vl import find_closest_aspect_ratio

        images = self.processor.image_processor
        patch, factor, most = images.encoder_patch_size, images.downsample_factor, images.max_image_tokens
        size = images.smart_resize(height, width, factor, images.min_image_tokens, most, patch)
        side = patch * factor
        area = max(patch, round(width / side) * side) * max(patch, round(height / side) * side)
        if area <= most * side**2 * images.max_pixels_tolerance:
            return size, None
        sides = range(1, images.max_tiles + 1)
        grids = {(a, b) for a, b in product(sides, sides) if images.min_tiles <= a * b <= images.max_tiles}
        by_area = sorted(grids, key=lambda grid: grid[0] * grid[1])
        return size, find_closest_aspect_ratio(width / height, by_area, width, height, images.tile_size)

    def leaves_parameters_unused(self, kinds: Collection[MediaKind]) -> bool:
        has_pooling_head = self.config is None or getattr(self.config.vision_config, "vision_use_head", True)
        return has_pooling_head or "image" not in kinds

    def finish(self, batch: dict[str, Any], dtype: torch.dtype | None = None) -> dict[str, Any]:
        """Make the patches of padding zero again once they are normalised, as the processor's are."""
        finished = super().finish(batch, dtype)
        if getattr(batch.get("pixel_values"), "dtype", None) == torch.uint8 and "pixel_attention_mask" in batch:
            finished["pixel_values"].masked_fill_(batch["pixel_attention_mask"][..., None] == 0, 0)
        return finished

    def finish_pixels(self, kind: MediaKind, pixels: Tensor, dtype: torch.dtype) -> Tensor:
        by_channel = pixels.unflatten(-1, (-1, 3)).movedim(-1, 1)
        return normalise(by_channel, self.processor.image_processor).movedim(1, -1).flatten(2).to(dtype)
