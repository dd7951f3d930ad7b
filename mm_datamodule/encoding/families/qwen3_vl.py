"""Qwen3-VL and Qwen3.5: Qwen2-VL, with a video as a series of frame groups that each follow their time, as text."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from statistics import mode
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from mm_datamodule.encoding.families.qwen2_vl import PatchedVideos, Qwen2VL, area_setting, within_aspect
from mm_datamodule.encoding.media.modality import MediaView, Modality
from mm_datamodule.types.conversation import MediaKind

_MAX_ASPECT = 190  # the processor rounds a thin frame's sides before it checks them against 200
_MOST_FRAMES = 4096  # more than any budget takes


class TimedVideos(PatchedVideos):
    text_has_wrappers = True  # around each group

    @staticmethod
    def smart_resize(*arguments: int) -> tuple[int, int]:
        from transformers.models.qwen3_vl.video_processing_qwen3_vl import smart_resize

        size: tuple[int, int] = smart_resize(*arguments)
        return size

    def frame_size(self, view: MediaView) -> tuple[int, int]:
        """Return the height and width of a frame. This processor's area limits count all the frames together."""
        frames = len(view.times)
        most = frames * self.frame_area(view, max(1, self.areas["longest_edge"] // frames))
        width, height = within_aspect(view, _MAX_ASPECT)
        of_all_frames = replace(view, min_pixels=view.min_pixels and view.min_pixels * frames)
        least, most = of_all_frames.areas(min(self.areas["shortest_edge"], most // 2), most)
        return self.smart_resize(frames, height, width, self.frame_step, self.side, least, most)

    def stock_settings(self, views: Sequence[MediaView]) -> dict[str, Any]:
        """A processor that cannot bound each frame gets the total that suits the videos' usual number of frames."""
        least, total = self.areas["shortest_edge"], self.areas["longest_edge"]
        if not hasattr(self.videos, "cap_pixels_per_frame"):
            frames = mode(len(view.times) for view in views)
            total = frames * self.frame_area(views[0], max(1, total // frames))
            return area_setting(min(least, total // 2), total)
        area = self.frame_area(views[0], total)
        # The processor keeps a frame's bound 5% above the least area of a whole video.
        areas = area_setting(
            min(least, int(area / 1.05)), max(total, area * _MOST_FRAMES) if views[0].max_pixels else total
        )
        return areas | {"cap_pixels_per_frame": True, "max_video_tokens": max(1, int(area // self.side**2))}

    def layout(self, view: MediaView) -> Hashable:
        return view.times, self.frame_size(view)

    def text(self, view: MediaView) -> str:
        grid = [len(view.times) // self.frame_step, *(side // self.videos.patch_size for side in self.frame_size(view))]
        fields = {"video_grid_thw": np.array([grid]), "video_metadata": [view.video_metadata()]}
        return str(self.processor.replace_video_token(fields, 0))


class Qwen3VL(Qwen2VL):
    model_types: ClassVar[tuple[str, ...]] = ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
    processor_type = "Qwen3VLProcessor"

    def modality(self, kind: MediaKind) -> Modality | None:
        return TimedVideos(self.processor) if kind == "video" else super().modality(kind)

    def video_times(self, groups: int, tensors: Mapping[str, Tensor], number: int) -> list[Tensor]:
        return [torch.arange(1)] * groups
