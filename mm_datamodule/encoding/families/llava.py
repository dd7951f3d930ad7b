"""LLaVA: every image has the same size and the same tokens."""

from collections.abc import Hashable, Sequence
from typing import Any, ClassVar

import torch
from PIL import Image
from torch import Tensor

from mm_datamodule.encoding.families.base import Family, Towers
from mm_datamodule.encoding.media.modality import MediaView, Modality
from mm_datamodule.encoding.media.pixels import RAW
from mm_datamodule.types.conversation import MediaKind
from mm_datamodule.types.sample import Sample

_SEGMENT_ARGUMENTS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")


class SquareImages(Modality):
    resizable = False

    def layout(self, view: MediaView) -> Hashable:
        return None

    def text(self, view: MediaView) -> str:
        return str(self.processor.replace_image_token(self.tensors(Image.new("RGB", (32, 32)), view), 0))

    def seen_size(self, view: MediaView) -> tuple[int, int]:
        size = self.processor.image_processor.size
        if not size.shortest_edge:
            return size.width, size.height
        scale = size.shortest_edge / min(view.width, view.height)
        return int(view.width * scale), int(view.height * scale)

    def as_seen(self, image: Image.Image) -> Image.Image:
        return Image.fromarray(self.tensors(image, MediaView())["pixel_values"][0].permute(1, 2, 0).numpy())

    def tensors(self, content: Image.Image, view: MediaView) -> dict[str, Tensor]:
        return {"pixel_values": self.processor.image_processor([content], **RAW)["pixel_values"].to(torch.uint8)}


class Llava(Family):
    model_types: ClassVar[tuple[str, ...]] = ("llava",)
    processor_type = "LlavaProcessor"
    towers: ClassVar[Towers] = {"image": ("vision_tower",)}
    token_type_field = None

    def modality(self, kind: MediaKind) -> Modality | None:
        if type(self.processor).__name__ != self.processor_type:  # Pixtral is a LLaVA model with images of any size
            return super().modality(kind)
        return SquareImages(self.processor, self.processor.image_token)

    def adapt_pack(self, batch: dict[str, Any], samples: Sequence[Sample]) -> dict[str, Any]:
        """Drop the samples' edges. The model passes them to its vision tower, where flash attention misapplies them."""
        return {name: value for name, value in batch.items() if name not in _SEGMENT_ARGUMENTS}
