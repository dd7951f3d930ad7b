"""Idefics2: adjacent images share a boundary token, and a word that follows an image gets a space. It is not packed."""

import re
from collections.abc import Sequence
from typing import Any, ClassVar

import torch

from mm_datamodule.encoding.families.base import Family
from mm_datamodule.encoding.families.stock import StockImages
from mm_datamodule.encoding.media.modality import MediaView, Modality
from mm_datamodule.encoding.text.tokens import BREAK
from mm_datamodule.types.conversation import MediaKind
from mm_datamodule.types.sample import Sample

_WORD = re.compile(rf"[{BREAK}]*[^\s<{BREAK}]")


class BoundedImages(StockImages):
    def expand(self, written: str, view: MediaView) -> str:
        return self.text(view).removeprefix(self.processor.fake_image_token * (written != self.placeholder))


class Idefics2(Family):
    model_types: ClassVar[tuple[str, ...]] = ("idefics2",)
    processor_type = "Idefics2Processor"

    def modality(self, kind: MediaKind) -> Modality | None:
        return BoundedImages(self.processor, str(self.processor.image_token), ("", ""), lambda width, height: None)

    def item_text(self, text: str, first: int, last: int) -> tuple[str, str]:
        """An image that follows another is given to `expand` as two placeholders, and so loses its opening token."""
        follows_another = text.endswith(text[first:last], 0, first)
        return text[first:last] * (1 + follows_another), " " * bool(_WORD.match(text, last))

    def packing_obstacle(self) -> str | None:
        return "packs of Idefics2 have not been checked against its samples alone"

    def join_media(self, samples: Sequence[Sample]) -> dict[str, Any]:
        """Give each sample a row of images, padded with zeros to one size and number. The model skips blank ones."""
        joined = {}
        for name, axes in (("pixel_values", 3), ("pixel_attention_mask", 2)):
            tensors = ([item.tensors[name] for item in sample.media if name in item.tensors] for sample in samples)
            rows = [[image for one in row for image in one.reshape(-1, *one.shape[-axes:])] for row in tensors]
            if images := [image for row in rows for image in row]:
                shape = torch.tensor([image.shape for image in images]).amax(0).tolist()
                joined[name] = images[0].new_zeros(len(rows), max(map(len, rows)), *shape)
                for row, places in zip(rows, joined[name], strict=True):
                    for image, place in zip(row, places, strict=False):
                        place[..., : image.shape[-2], : image.shape[-1]] = image
        return joined
