"""LLaVA-OneVision: a sample's only image is tiled, while each of several is one tile. Videos are pooled frames."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
from PIL import Image
from torch import Tensor

from mm_datamodule.encoding.families.base import Family, MediaSpan, Towers
from mm_datamodule.encoding.media.modality import FixedCountVideos, MediaView, Modality
from mm_datamodule.encoding.media.pixels import RAW
from mm_datamodule.media.video import VideoHeader
from mm_datamodule.types.budgets import VideoBudget
from mm_datamodule.types.conversation import MediaKind
from mm_datamodule.types.sample import EncodedMedia, Sample

_COUNTS = "batch_num_images"


class AnyResolutionImages(Modality):
    def layout(self, view: MediaView) -> Hashable:
        return len(self.text(view))

    def text(self, view: MediaView) -> str:
        size = self.processor.image_processor.size
        fields = {
            _COUNTS: [1 if view.alone else 2],
            "image_sizes": [view.size_in_budget[::-1]],
            "pixel_values": [[torch.empty(0, size.height, size.width)]],
        }
        return str(self.processor.replace_image_token(fields, 0))

    def tensors(self, content: Image.Image, view: MediaView) -> dict[str, Tensor]:
        images = [content.resize(view.size_in_budget)]
        if not view.alone:
            images.append(Image.new("RGB", (2, 2)))  # makes the processor treat it as one of several
        fields = self.processor.image_processor([images], **RAW)
        return {"pixel_values": fields["pixel_values"][:1].to(torch.uint8), "image_sizes": fields["image_sizes"][:1]}


class PooledVideos(FixedCountVideos):
    resizable = False

    def frame_count(self, header: VideoHeader, budget: VideoBudget) -> int:
        """The model stacks its videos, so all have the same number of frames, and a short one repeats some."""
        return budget.max_frames or 1

    def layout(self, view: MediaView) -> Hashable:
        return len(view.times)

    def text(self, view: MediaView) -> str:
        return str(self.processor.replace_video_token({"pixel_values_videos": [view.times]}, 0))

    def resize(self, frames: Tensor, view: MediaView) -> Tensor:
        videos = self.processor.video_processor
        resized: Tensor = videos.resize(frames, videos.size, videos.resample)
        return resized

    def tensors(self, content: Tensor, view: MediaView) -> dict[str, Tensor]:
        return {"pixel_values_videos": content[None]}


class LlavaOnevision(Family):
    model_types: ClassVar[tuple[str, ...]] = ("llava_onevision",)
    processor_type = "LlavaOnevisionProcessor"
    towers: ClassVar[Towers] = {"image": ("vision_tower",), "video": ("vision_tower",)}
    needs_equal_frames = True
    token_type_field = None

    def modality(self, kind: MediaKind) -> Modality | None:
        if kind == "video":
            return PooledVideos(self.processor, self.processor.video_token)
        return AnyResolutionImages(self.processor, self.processor.image_token)

    def bind_spans(self, spans: list[MediaSpan]) -> list[MediaSpan]:
        """Keep the first two images together. If a cut left only one, the model would expect it to be tiled."""
        images = [index for index, (_, _, kind) in enumerate(spans) if kind == "image"]
        if len(images) < 2:
            return spans
        first, second = images[:2]
        end = spans[second][1]
        within = [(end, end, kind) for _, _, kind in spans[first + 1 : second + 1]]
        return [*spans[:first], (spans[first][0], end, "image"), *within, *spans[second + 1 :]]

    def find_items(self, sample: Sample) -> Sequence[EncodedMedia]:
        """Add the image counts where they are missing. Without them, the model takes every image to be tiled."""
        items = []
        for item in sample.media:
            if (sizes := item.tensors.get("image_sizes")) is not None:
                item = replace(item, tensors={_COUNTS: torch.ones(len(sizes), dtype=torch.long)} | item.tensors)
            items.append(item)
        return items

    def join_media(self, samples: Sequence[Sample]) -> dict[str, Any]:
        counts: list[int] = []
        for sample in samples:
            images = [item.tensors for item in sample.media if item.kind == "image"]
            if sample.shared and len(images) == 1 and images[0]["pixel_values"].shape[1] == 1:
                counts[-1] += 1  # it is one of several, of which the others lie in the trunk, and so is not tiled
            elif images:
                counts += [n for item in images for n in item.get(_COUNTS, torch.empty(0)).tolist()] or [len(images)]
        return super().join_media(samples) | ({_COUNTS: torch.tensor(counts)} if counts else {})
