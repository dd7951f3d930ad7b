"""Idefics3 and the first SmolVLM: an image is a grid of tiles, and one more tile of the whole."""

import math
from collections.abc import Hashable, Sequence
from statistics import mode
from types import SimpleNamespace
from typing import Any, ClassVar

import torch
from PIL import Image
from torch import Tensor

from mm_datamodule.encoding.families.base import Family, Towers
from mm_datamodule.encoding.fields import placeholder_runs
from mm_datamodule.encoding.media.modality import MediaView, Modality
from mm_datamodule.encoding.media.pixels import empty, joined, resize
from mm_datamodule.types.conversation import MediaKind
from mm_datamodule.types.sample import EncodedMedia, Sample

_LONGEST_EDGE = 4096  # the processor scales no image beyond this


class TiledImages(Modality):
    """The processor scales every image to one longest edge, up too, so `max_pixels` shortens that edge."""

    def __init__(self, processor: Any) -> None:
        from transformers.models.idefics3.image_processing_idefics3 import get_resize_output_image_size

        super().__init__(processor, processor.image_token)
        self._scaled = get_resize_output_image_size
        self._images = processor.image_processor
        self._tile: int = self._images.max_image_size["longest_edge"]

    def layout(self, view: MediaView) -> Hashable:
        return self._grid(view, self._longest_edge(view))

    def text(self, view: MediaView) -> str:
        rows, columns = self._grid(view, self._longest_edge(view))
        return str(self.processor.replace_image_token({"rows": [[rows]], "cols": [[columns]]}, 0))

    def tensors(self, content: Image.Image, view: MediaView) -> dict[str, Tensor]:
        """Return tiles as `[1, N, tile, tile, 3]`. The channels are moved to the front later, on the device."""
        edge, tile = self._longest_edge(view), self._tile
        rows, columns = self._grid(view, edge)
        height, width = self._scaled_size(view, edge)
        # The processor resizes three times. Two would do, but each rounds, and our pixels must equal the processor's.
        pixels = resize(content, height, width, self._images)
        tiles = empty(pixels, (1, rows * columns + 1, tile, tile, 3), torch.uint8)
        if rows:
            pixels = resize(pixels, rows * tile, columns * tile, self._images)
            grid = pixels.reshape(rows, tile, columns, tile, 3).transpose(1, 2)
            tiles[0, :-1].view(grid.shape).copy_(grid)
        tiles[0, -1] = resize(pixels, tile, tile, self._images)
        return {"pixel_values": tiles}

    def seen_size(self, view: MediaView) -> tuple[int, int]:
        return self._scaled_size(view, self._longest_edge(view))[::-1]

    def stock_settings(self, views: Sequence[MediaView]) -> dict[str, Any]:
        """The processor has one longest edge for all shapes, so it gets the one that most images are trained at."""
        if views[0].max_pixels is None or not self._images.do_resize:
            return {}
        return {"size": {"longest_edge": mode(map(self._longest_edge, views))}}

    def _scaled_size(self, view: MediaView, longest_edge: int) -> tuple[int, int]:
        size = (view.asked_size or (view.width, view.height))[::-1]
        if not self._images.do_resize and longest_edge == max(size):
            return size
        height, width = self._scaled(SimpleNamespace(shape=size), longest_edge)
        return height, width

    def _longest_edge(self, view: MediaView) -> int:
        edge: int = self._images.size.longest_edge if self._images.do_resize else max(view.width, view.height)
        if view.asked_size:
            return max(view.asked_size)
        while view.max_pixels and math.prod(self._grid(view, edge)) * self._tile**2 > view.max_pixels:
            edge = (edge - 1) // self._tile * self._tile
        while view.min_pixels and edge < _LONGEST_EDGE and math.prod(self._scaled_size(view, edge)) < view.min_pixels:
            edge += self._tile
        return edge

    def _grid(self, view: MediaView, longest_edge: int) -> tuple[int, int]:
        """Return the rows and columns of tiles, or zeros for an image that is not split."""
        if not self._images.do_image_splitting:
            return 0, 0
        height, width = self._scaled_size(view, longest_edge)
        # The longer side is rounded up to whole tiles first, and the other follows it before it is rounded too.
        tile, aspect = self._tile, width / height
        if width >= height:
            columns = math.ceil(width / tile)
            rows = math.ceil(int(columns * tile / aspect) / tile)
        else:
            rows = math.ceil(height / tile)
            columns = math.ceil(int(rows * tile * aspect) / tile)
        return (rows, columns) if rows * columns > 1 else (0, 0)


class Idefics3(Family):
    model_types: ClassVar[tuple[str, ...]] = ("idefics3",)
    processor_type = "Idefics3Processor"
    towers: ClassVar[Towers] = {"image": ("vision_model",)}
    uses_all_parameters = True
    token_type_field = None

    def modality(self, kind: MediaKind) -> Modality | None:
        return TiledImages(self.processor)

    def finish_pixels(self, kind: MediaKind, pixels: Tensor, dtype: torch.dtype) -> Tensor:
        return super().finish_pixels(kind, pixels.movedim(-1, -3) if pixels.shape[-1] == 3 else pixels, dtype)

    def find_items(self, sample: Sample) -> Sequence[EncodedMedia]:
        """Make an item for each image, whose last tile shows the whole image. Tiles that are padding are dropped."""
        if len(sample.media) != 1 or "pixel_values" not in sample.media[0].tensors:
            return sample.media
        tensors, ids = sample.media[0].tensors, sample.tokens["input_ids"]
        tiles = tensors["pixel_values"].flatten(0, -4)
        real = tiles.flatten(1).any(1) | (tiles.dtype == torch.uint8)
        parts = {"pixel_values": tiles[real]}
        if (masks := tensors.get("pixel_attention_mask")) is not None and not masks.flatten(0, -3)[real].all():
            parts["pixel_attention_mask"] = masks.flatten(0, -3)[real]
        runs = placeholder_runs("image", {"input_ids": ids}, {"image": self.media_token_ids["image"][0]})
        starts, ends = [start for start, _ in runs], [end for _, end in runs]
        whole = self.tokenizer.convert_tokens_to_ids("<global-img>")
        lasts = [tile for tile, start in enumerate(starts) if ids[start - 1] == whole]
        if len(starts) != len(parts["pixel_values"]) or lasts[-1:] != [len(starts) - 1]:
            return [EncodedMedia("image", 0, len(ids), {name: values[None] for name, values in parts.items()})]
        return [
            EncodedMedia(
                "image",
                max(0, starts[first] - 2),
                min(len(ids), ends[last] + 1),
                {name: values[None, first : last + 1] for name, values in parts.items()},
            )
            for first, last in zip([0, *(last + 1 for last in lasts[:-1])], lasts, strict=True)
        ]

    def join_media(self, samples: Sequence[Sample]) -> dict[str, Any]:
        """Put all tiles in one row, even in a padded batch. The model flattens them, so no padding tiles are needed."""
        items = [item.tensors for sample in self.with_one_pixel_dtype(samples) for item in sample.media]
        if not items:
            return {}
        media = {"pixel_values": joined([item["pixel_values"] for item in items], 1)}
        if any("pixel_attention_mask" in item for item in items):
            masks = [item.get("pixel_attention_mask", torch.ones_like(item["pixel_values"][:, :, 0])) for item in items]
            media["pixel_attention_mask"] = torch.cat([mask.bool() for mask in masks], dim=1)
        return media
