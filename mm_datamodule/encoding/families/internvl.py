"""InternVL: an image is a grid of tiles and a thumbnail. A video is a tile for each frame, passed as images are."""

from collections.abc import Hashable, Sequence
from typing import Any, ClassVar

import torch
from PIL import Image
from torch import Tensor

from mm_datamodule.encoding.families.base import Family, Towers
from mm_datamodule.encoding.media.modality import FixedCountVideos, MediaView, Modality
from mm_datamodule.encoding.media.pixels import RAW, resize
from mm_datamodule.types.boxes import BoxFormat
from mm_datamodule.types.conversation import MediaKind


class DynamicTiles(Modality):
    """The grid is the one nearest to the image's aspect ratio, so `max_pixels` bounds the number of its tiles."""

    def __init__(self, processor: Any) -> None:
        from transformers.models.got_ocr2.image_processing_got_ocr2 import get_optimal_tiled_canvas

        super().__init__(processor, processor.image_token)
        self._best_grid = get_optimal_tiled_canvas
        self._images = processor.image_processor
        self._tile: tuple[int, int] = self._images.size.height, self._images.size.width

    def layout(self, view: MediaView) -> int:
        columns, rows = self._grid(view)
        return columns * rows + (columns * rows > 1)

    def text(self, view: MediaView) -> str:
        return str(self.processor.replace_image_token({"num_patches": [self.layout(view)]}, 0))

    def seen_size(self, view: MediaView) -> tuple[int, int]:
        columns, rows = self._grid(view)
        return columns * self._tile[1], rows * self._tile[0]

    def tensors(self, content: Image.Image, view: MediaView) -> dict[str, Tensor]:
        fewest, most = self._tile_counts(view)
        image = content.resize(view.asked_size) if view.asked_size else content
        fields = self._images([image], crop_to_patches=True, min_patches=fewest, max_patches=most, **RAW)
        return {"pixel_values": fields["pixel_values"].to(torch.uint8)}

    def stock_settings(self, views: Sequence[MediaView]) -> dict[str, Any]:
        fewest, most = self._tile_counts(views[0])
        return {"min_patches": fewest, "max_patches": int(most)}

    def _grid(self, view: MediaView) -> tuple[int, int]:
        size = (view.asked_size or (view.width, view.height))[::-1]
        grid: tuple[int, int] = self._best_grid(size, self._tile, *self._tile_counts(view))
        return grid

    def _tile_counts(self, view: MediaView) -> tuple[int, int]:
        area, usual = self._tile[0] * self._tile[1], self._images.max_patches
        most = min(usual, max(1, view.max_pixels // area)) if view.max_pixels else usual
        return min(most, max(self._images.min_patches, -(-(view.min_pixels or 0) // area))), most


class NumberedFrames(FixedCountVideos):
    resizable = False

    def layout(self, view: MediaView) -> Hashable:
        return len(view.times)

    def text(self, view: MediaView) -> str:
        return str(self.processor.replace_video_token({"pixel_values_videos": [torch.empty(len(view.times))]}, 0))

    def resize(self, frames: Tensor, view: MediaView) -> Tensor:
        """Frames join the images' tiles, so they take the size of those, whatever the video processor says."""
        size, videos = self.processor.image_processor.size, self.processor.video_processor
        return torch.stack([resize(frame, size.height, size.width, videos) for frame in frames.permute(0, 2, 3, 1)])

    def tensors(self, content: Tensor, view: MediaView) -> dict[str, Tensor]:
        return {"pixel_values": content.permute(0, 3, 1, 2)}


class InternVL(Family):
    model_types: ClassVar[tuple[str, ...]] = ("internvl",)
    processor_type = "InternVLProcessor"
    towers: ClassVar[Towers] = {"image": ("vision_tower",), "video": ("vision_tower",)}
    uses_all_parameters = True
    token_type_field = None
    box_format = BoxFormat(name="<ref>{name}</ref>", box="<box>[[{x1}, {y1}, {x2}, {y2}]]</box>", scale=1000)

    def modality(self, kind: MediaKind) -> Modality | None:
        if kind == "video":
            return NumberedFrames(self.processor, self.processor.video_token)
        return DynamicTiles(self.processor)

    def tower_call(self, kind: MediaKind) -> MediaKind:
        return "image"
