"""GLM-4V: Qwen2-VL's patches and positions. A video is a series of images, each followed by its time."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor

from mm_datamodule.encoding.families.qwen2_vl import PatchedImages, Qwen2VL, area_setting, within_aspect
from mm_datamodule.encoding.families.qwen3_vl import TimedVideos
from mm_datamodule.encoding.media.modality import MediaView, Modality
from mm_datamodule.types.boxes import BoxFormat
from mm_datamodule.types.budgets import VideoBudget
from mm_datamodule.types.conversation import MediaKind
from mm_datamodule.types.sample import EncodedMedia, Sample

_MAX_ASPECT = 190  # the processor scales a thin image up, with rounding, before it checks its sides against 200


def _wrappers(kind: MediaKind) -> tuple[str, str]:
    return f"<|begin_of_{kind}|>", f"<|end_of_{kind}|>"  # the processor spells them out too


class GlmImages(PatchedImages):
    def __init__(self, processor: Any) -> None:
        super().__init__(processor, _wrappers("image"))
        self._frames: int = processor.image_processor.temporal_patch_size
        size = processor.image_processor.size  # its limits count an image as the two frames that it becomes
        self._areas = size.shortest_edge // self._frames, size.longest_edge // self._frames
        self.stock_pixels = None

    def stock_settings(self, views: Sequence[MediaView]) -> dict[str, Any]:
        return area_setting(*(self._frames * area for area in self.area_range(views[0])))

    def seen_size(self, view: MediaView) -> tuple[int, int]:
        frames = self._frames
        width, height = within_aspect(view, _MAX_ASPECT)
        areas = (frames * area for area in view.areas(*self.area_range(view)))
        return GlmVideos.smart_resize(frames, height, width, frames, self._side, *areas)[::-1]


class GlmVideos(TimedVideos):
    text_has_wrappers = False

    def __init__(self, processor: Any) -> None:
        super().__init__(processor, wrappers=_wrappers("video"))
        fps = self.videos.fps or 2.0
        self.defaults = VideoBudget(fps=fps, max_frames=int(fps * self.videos.max_duration))

    def stock_sampling(self, views: Sequence[MediaView], budget: VideoBudget) -> dict[str, Any]:
        seconds = math.ceil((budget.max_frames or 1) / (budget.fps or 1))  # a longer video gets the frames of these
        return {"do_sample_frames": True, "fps": budget.fps, "max_duration": seconds}

    @staticmethod
    def smart_resize(*arguments: int) -> tuple[int, int]:
        from transformers.models.glm4v.image_processing_glm4v import smart_resize

        height, width = smart_resize(*arguments)
        return height, width


class Glm4v(Qwen2VL):
    model_types: ClassVar[tuple[str, ...]] = ("glm4v", "glm4v_moe")
    processor_type = "Glm4vProcessor"
    projectors = ("merger", "downsample")
    box_format = BoxFormat(box="[[{x1},{y1},{x2},{y2}]]", scale=1000)

    def modality(self, kind: MediaKind) -> Modality | None:
        return GlmVideos(self.processor) if kind == "video" else GlmImages(self.processor)

    @cached_property
    def media_token_ids(self) -> dict[MediaKind, list[int]]:
        return {"image": [self.processor.image_token_id], "video": [self.processor.image_token_id]}

    def stop_tokens(self) -> list[str]:
        """An answer has no end of its own: the model stops by opening the next turn."""
        return [*super().stop_tokens(), "<|user|>", "<|observation|>"]

    def video_times(self, groups: int, tensors: Mapping[str, Tensor], number: int) -> list[Tensor]:
        return [torch.arange(1)] * groups

    def tower_call(self, kind: MediaKind) -> MediaKind:
        return "image"

    def join_media(self, samples: Sequence[Sample]) -> dict[str, Any]:
        """Pass frames as images if the batch has both kinds, which share a token that the model cannot tell apart.

        The model gives each pair of frames the features and the positions of an image, so nothing else changes.
        """
        if len({item.kind for sample in samples for item in sample.media}) > 1:
            samples = [replace(sample, media=tuple(map(self._as_images, sample.media))) for sample in samples]
        return super().join_media(samples)

    def finish(self, batch: dict[str, Any], dtype: torch.dtype | None = None) -> dict[str, Any]:
        if "mm_token_type_ids" in batch and "video_grid_thw" not in batch:  # `generate` looks for a grid of each type
            batch = batch | {"mm_token_type_ids": batch["mm_token_type_ids"].clamp(max=1)}
        return super().finish(batch, dtype)

    def for_tower_call(self, item: EncodedMedia) -> EncodedMedia:
        return replace(self._as_images(item), kind="image")

    def _as_images(self, item: EncodedMedia) -> EncodedMedia:
        tensors = super().finish(item.tensors)  # the two kinds' compact forms differ
        if (grids := tensors.get("video_grid_thw")) is not None:
            grids = grids.repeat_interleave(grids[:, 0], dim=0).index_fill(1, torch.tensor([0]), 1)
            tensors = {"pixel_values": tensors["pixel_values_videos"], "image_grid_thw": grids}
        return replace(item, tensors=tensors)
