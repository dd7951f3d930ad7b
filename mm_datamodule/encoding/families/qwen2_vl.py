"""Qwen2-VL: media at their own aspect ratio, as flat patches, with positions in time, height and width (M-RoPE)."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
from PIL import Image
from torch import Tensor

from mm_datamodule.encoding.families.base import Family, Towers
from mm_datamodule.encoding.families.mrope import Block, Sounds, rope_positions
from mm_datamodule.encoding.media.modality import MediaView, Modality, VideoModality
from mm_datamodule.encoding.media.pixels import copied, normalise, resize
from mm_datamodule.types.boxes import BoxFormat
from mm_datamodule.types.budgets import VideoBudget
from mm_datamodule.types.conversation import MediaKind
from mm_datamodule.types.sample import Sample

_MAX_ASPECT = 200  # the processors refuse more
_PUBLISHED_PIXELS = 16384 * 28**2  # the lowest limit that a model is published with; a lower one is the user's
_IMAGE_TOKENS = 1280  # the limit that Qwen advises
_FRAME_TOKENS = 256
_AROUND_FRAMES = 16  # enough tokens for the wrappers and a timestamp


def within_aspect(view: MediaView, aspect: int = _MAX_ASPECT) -> tuple[int, int]:
    """Return the width and height, with the short side stretched if the processor would refuse so thin an image."""
    width, height = view.asked_size or (view.width, view.height)
    shortest = math.ceil(max(width, height) / aspect)
    return max(width, shortest), max(height, shortest)


def vision_wrappers(processor: Any) -> tuple[str, str]:
    """Return the tokens around an item. Omni's and Qwen3-VL's processors name them, and Qwen2-VL's does not."""
    if hasattr(processor, "vision_bos_token"):
        return processor.vision_bos_token, processor.vision_eos_token
    opening = getattr(processor, "vision_start_token", "<|vision_start|>")
    return opening, getattr(processor, "vision_end_token", "<|vision_end|>")


def area_setting(least: int, most: int) -> dict[str, Any]:
    """Return a processor's `size`, whose two edges are in truth areas."""
    return {"size": {"shortest_edge": int(least), "longest_edge": int(most)}}


class PatchedImages(Modality):
    def __init__(self, processor: Any, wrappers: tuple[str, str] | None = None) -> None:
        from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

        super().__init__(processor, processor.image_token, wrappers or vision_wrappers(processor))
        self._smart_resize = smart_resize
        self._images = images = processor.image_processor
        self._side: int = images.patch_size * images.merge_size  # one token covers a square with this side
        self._areas: tuple[int, int] = images.size.shortest_edge, images.size.longest_edge
        if self._areas[1] >= _PUBLISHED_PIXELS:
            self.stock_pixels = self._areas[1]
            self._areas = self._areas[0], max(self._areas[0], _IMAGE_TOKENS * self._side**2)

    def layout(self, view: MediaView) -> int:
        return math.prod(self.seen_size(view)) // self._side**2

    def text(self, view: MediaView) -> str:
        return self.placeholder * self.layout(view)

    def tensors(self, content: Image.Image, view: MediaView) -> dict[str, Tensor]:
        """Return patches as `[N, side, side, 3]`. `finish` doubles each into the two frames that the model takes."""
        width, height = self.seen_size(view)
        side, merge = self._images.patch_size, self._images.merge_size
        pixels = resize(content, height, width, self._images)
        # The patches of one token stand together.
        patches = pixels.reshape(height // self._side, merge, side, width // self._side, merge, side * 3)
        return {
            "pixel_values": patches.permute(0, 3, 1, 4, 2, 5).reshape(-1, side, side, 3),
            "image_grid_thw": torch.tensor([[1, height // side, width // side]]),
        }

    def seen_size(self, view: MediaView) -> tuple[int, int]:
        width, height = within_aspect(view)
        height, width = self._smart_resize(height, width, self._side, *view.areas(*self.area_range(view)))
        return width, height

    def area_range(self, view: MediaView) -> tuple[int, int]:
        """Return the smallest and the largest area under the view's budget."""
        if view.max_pixels is None:
            return self._areas
        return max(1, min(self._areas[0], view.max_pixels // 2)), view.max_pixels

    def stock_settings(self, views: Sequence[MediaView]) -> dict[str, Any]:
        return area_setting(*self.area_range(views[0]))


class PatchedVideos(VideoModality):
    def __init__(
        self, processor: Any, seconds_field: str | None = None, wrappers: tuple[str, str] | None = None
    ) -> None:
        """`seconds_field` is the argument that tells the model how long a group of frames lasts."""
        super().__init__(processor, processor.video_token, wrappers or vision_wrappers(processor))
        self._seconds_field = seconds_field
        self.videos = videos = processor.video_processor
        self.side: int = videos.patch_size * videos.merge_size
        self.areas = dict(getattr(processor, "videos_kwargs", {}).get("size") or videos.size)
        self.stock_pixels = self.areas["longest_edge"]
        self.frame_step, self.min_frames = videos.temporal_patch_size, getattr(videos, "min_frames", 1)
        self.defaults = VideoBudget(fps=videos.fps or 2.0, max_frames=getattr(videos, "max_frames", None))

    def frame_size(self, view: MediaView) -> tuple[int, int]:
        """Return the height and width after resizing."""
        from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

        most = self.frame_area(view, self.areas["longest_edge"])
        width, height = within_aspect(view)
        areas = view.areas(min(self.areas["shortest_edge"], most // 2), most)
        size: tuple[int, int] = smart_resize(height, width, self.side, *areas)
        return size

    def seen_size(self, view: MediaView) -> tuple[int, int]:
        return self.frame_size(view)[::-1]

    def frame_area(self, view: MediaView, processors_limit: int) -> int:
        """Return a frame's largest area. At least one group of frames is kept, so one group must fit `max_tokens`."""
        area = view.max_pixels or min(processors_limit, _FRAME_TOKENS * self.side**2)
        return min(area, max(1, view.max_tokens - _AROUND_FRAMES) * self.side**2) if view.max_tokens else area

    def stock_settings(self, views: Sequence[MediaView]) -> dict[str, Any]:
        most = self.frame_area(views[0], self.areas["longest_edge"])
        uncapped = {"cap_pixels_per_frame": False} if getattr(self.videos, "cap_pixels_per_frame", None) else {}
        return area_setting(min(self.areas["shortest_edge"], most // 2), most) | uncapped

    def stock_sampling(self, views: Sequence[MediaView], budget: VideoBudget) -> dict[str, Any]:
        counts = {"min_frames": min(self.min_frames, budget.max_frames or 1), "max_frames": budget.max_frames}
        return {"do_sample_frames": True, "fps": budget.fps, "num_frames": None} | counts

    def layout(self, view: MediaView) -> Hashable:
        return len(view.times), self.frame_size(view)

    def text(self, view: MediaView) -> str:
        per_group = math.prod(self.frame_size(view)) // self.side**2
        return self.placeholder * (len(view.times) // self.frame_step * per_group)

    def resize(self, frames: Tensor, view: MediaView) -> Tensor:
        from transformers.image_processing_backends import TorchvisionBackend
        from transformers.image_utils import SizeDict

        height, width = self.frame_size(view)
        size = SizeDict(height=height, width=width)
        resized: Tensor = TorchvisionBackend.resize(self.videos, frames, size, self.videos.resample)
        return resized

    def tensors(self, content: Tensor, view: MediaView) -> dict[str, Tensor]:
        videos, frames = self.videos, content[None].contiguous()
        patches, *grid = videos.patchify(frames, videos.patch_size, videos.merge_size, self.frame_step)
        tensors = {"pixel_values_videos": patches[0], "video_grid_thw": torch.tensor([grid])}
        if self._seconds_field:
            tensors[self._seconds_field] = torch.tensor([self.group_seconds(view)])
        return tensors

    def group_seconds(self, view: MediaView) -> float:
        groups = len(view.times) // self.frame_step
        return view.duration / groups if view.interval is None else view.interval * self.frame_step


class Qwen2VL(Family):
    model_types: ClassVar[tuple[str, ...]] = ("qwen2_vl",)
    processor_type = "Qwen2VLProcessor"
    towers: ClassVar[Towers] = {"image": ("visual",), "video": ("visual",)}
    uses_all_parameters = True
    token_type_field: str | None = "mm_token_type_ids"
    own_sounds: Sounds | None = None  # how a video's sound lies among its frames, if the model hears
    box_format = BoxFormat(
        name="<|object_ref_start|>{name}<|object_ref_end|>",
        box="<|box_start|>({x1},{y1}),({x2},{y2})<|box_end|>",
        point="<|box_start|>({x},{y})<|box_end|>",
        scale=1000,
    )

    def modality(self, kind: MediaKind) -> Modality | None:
        return PatchedImages(self.processor) if kind == "image" else PatchedVideos(self.processor)

    def complete(self, sample: Sample) -> Sample:
        sample = super().complete(sample)
        blocks = [block for item in sample.media for block in self._blocks(item.tensors)]
        if not blocks or "position_ids" in sample.tokens:
            return sample
        positions = rope_positions(sample.tokens["input_ids"], blocks, self.own_sounds)
        return replace(sample, tokens=sample.tokens | {"position_ids": positions})

    def video_times(self, groups: int, tensors: Mapping[str, Tensor], number: int) -> list[Tensor]:
        """Return the time positions of video `number`'s frame groups, as one tensor for each run of video tokens."""
        return [torch.arange(groups)]

    def adapt_pack(self, batch: dict[str, Any], samples: Sequence[Sample]) -> dict[str, Any]:
        """Give a pack of text alone four rows of positions too, since the model finds samples' edges only in those."""
        if batch["position_ids"].ndim == 2:
            batch["position_ids"] = batch["position_ids"].repeat(4, 1, 1)
        return batch

    def finish_pixels(self, kind: MediaKind, pixels: Tensor, dtype: torch.dtype) -> Tensor:
        processor = self.processor.image_processor if kind == "image" else self.processor.video_processor
        pixels = pixels.movedim(-1, 1) if pixels.ndim == 4 else pixels
        patches = normalise(pixels.view(len(pixels), 3, -1, processor.patch_size**2), processor)
        return copied(patches.expand(-1, -1, processor.temporal_patch_size, -1), dtype).flatten(1)

    def _blocks(self, tensors: Mapping[str, Tensor]) -> list[Block]:
        config = self.config
        merge = config.vision_config.spatial_merge_size if config else self.processor.image_processor.merge_size
        blocks = []
        for kind in ("image", "video"):
            grids = tensors[f"{kind}_grid_thw"].tolist() if f"{kind}_grid_thw" in tensors else []
            for number, (groups, height, width) in enumerate(grids):
                runs = self.video_times(groups, tensors, number) if kind == "video" else [torch.arange(groups)]
                blocks += [Block(self.media_token_ids[kind][0], t, height // merge, width // merge) for t in runs]
        return blocks
