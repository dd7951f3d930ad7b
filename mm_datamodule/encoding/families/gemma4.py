"""Gemma 4: images and frames at their own aspect ratio, as patches with positions, and sound in windows of 30 s."""

import math
from collections.abc import Collection, Hashable, Sequence
from typing import Any, ClassVar

import torch
from PIL import Image
from torch import Tensor

from mm_datamodule.encoding.families.base import Family, Towers
from mm_datamodule.encoding.families.gemma3 import with_running_positions
from mm_datamodule.encoding.media.modality import AudioModality, FixedCountVideos, MediaView, Modality
from mm_datamodule.encoding.media.pixels import resize
from mm_datamodule.encoding.rules import join_tensors, pad_to
from mm_datamodule.types.boxes import BoxFormat
from mm_datamodule.types.budgets import VideoBudget
from mm_datamodule.types.conversation import MediaKind
from mm_datamodule.types.sample import Sample

_FEWEST_TOKENS = 4  # with fewer, the processor's rounding can leave an image no token at all
_STOCK_TOKENS = (70, 140, 280, 560, 1120)  # the only budgets that the processors take


class _Patches:
    """Scales a picture, up or down, to fill a number of tokens, and cuts it into patches."""

    def __init__(self, settings: Any) -> None:
        self._settings = settings  # the image or video processor
        self._patch: int = settings.patch_size
        self._pool: int = settings.pooling_kernel_size

    def size(self, view: MediaView) -> tuple[int, int]:
        """Return the height and width after resizing."""
        from transformers.models.gemma4.image_processing_gemma4 import get_aspect_ratio_preserving_size

        width, height = view.asked_size or (view.width, view.height)
        size: tuple[int, int] = get_aspect_ratio_preserving_size(
            height, width, self._patch, self._most_patches(view), self._pool
        )
        return size

    def tokens(self, view: MediaView) -> int:
        return math.prod(self.size(view)) // (self._patch * self._pool) ** 2

    def cut(self, frames: Tensor, view: MediaView) -> tuple[Tensor, Tensor]:
        """Return the patches of `[T, H, W, 3]` frames, and their places as (x, y). Padding has the place (-1, -1)."""
        rows, columns = (side // self._patch for side in frames.shape[1:3])
        grid = frames.reshape(len(frames), rows, self._patch, columns, self._patch * 3).transpose(2, 3)
        places = torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).flip(1).expand(len(frames), -1, -1)
        count = self._most_patches(view)
        return pad_to(grid.reshape(len(frames), rows * columns, -1), {1: count}, 0), pad_to(places, {1: count}, -1)

    def stock_settings(self, view: MediaView) -> dict[str, Any]:
        tokens = self._most_patches(view) // self._pool**2
        return {"max_soft_tokens": min(_STOCK_TOKENS, key=lambda choice: abs(choice - tokens))}

    def _most_patches(self, view: MediaView) -> int:
        token_area, tokens = (self._patch * self._pool) ** 2, int(self._settings.max_soft_tokens)
        if view.asked_size:
            tokens = math.prod(view.asked_size) // token_area
        elif view.max_pixels:
            tokens = min(tokens, view.max_pixels // token_area)
        return max(tokens, math.ceil((view.min_pixels or 0) / token_area), _FEWEST_TOKENS) * self._pool**2


class PooledImages(Modality):
    def __init__(self, processor: Any) -> None:
        super().__init__(processor, processor.image_token)
        self._patches = _Patches(processor.image_processor)

    def layout(self, view: MediaView) -> int:
        return self._patches.tokens(view)

    def text(self, view: MediaView) -> str:
        return str(self.processor.replace_image_token({"num_soft_tokens_per_image": [self.layout(view)]}, 0))

    def stock_settings(self, views: Sequence[MediaView]) -> dict[str, Any]:
        return self._patches.stock_settings(views[0])

    def seen_size(self, view: MediaView) -> tuple[int, int]:
        return self._patches.size(view)[::-1]

    def tensors(self, content: Image.Image, view: MediaView) -> dict[str, Tensor]:
        pixels = resize(content, *self._patches.size(view), self.processor.image_processor)
        return dict(zip(("pixel_values", "image_position_ids"), self._patches.cut(pixels[None], view), strict=True))


class PooledFrames(FixedCountVideos):
    def __init__(self, processor: Any) -> None:
        super().__init__(processor, processor.video_token)
        self._videos = processor.video_processor
        self._patches = _Patches(self._videos)
        self.defaults = VideoBudget(fps=2.0, max_frames=self._videos.num_frames or 32)

    def layout(self, view: MediaView) -> Hashable:
        return self._patches.tokens(view), *(int(round(time, 6)) for time in view.times)

    def text(self, view: MediaView) -> str:
        fields = {"num_soft_tokens_per_video": [self._patches.tokens(view)], "video_metadata": [view.video_metadata()]}
        return str(self.processor.replace_video_token(fields, 0))

    def stock_settings(self, views: Sequence[MediaView]) -> dict[str, Any]:
        return self._patches.stock_settings(views[0])

    def resize(self, frames: Tensor, view: MediaView) -> Tensor:
        size = self._patches.size(view)
        return torch.stack([resize(frame, *size, self._videos) for frame in frames.permute(0, 2, 3, 1)])

    def tensors(self, content: Tensor, view: MediaView) -> dict[str, Tensor]:
        patches, places = self._patches.cut(content, view)
        frames = torch.tensor([len(content)])
        return {"pixel_values_videos": patches, "video_position_ids": places, "num_frames_per_video": frames}


class MelSounds(AudioModality):
    def __init__(self, processor: Any) -> None:
        super().__init__(processor, processor.audio_token)
        self._features = processor.feature_extractor
        self.min_samples = self._features.frame_length

    def layout(self, view: MediaView) -> tuple[int, ...]:
        """Count each window's tokens. Its first frame starts half a frame early, and two convolutions halve them."""
        frame, hop = self._features.frame_length, self._features.hop_length
        frames = ((length + frame // 2 - frame - 1) // hop + 1 for _, length in self.windows(view.samples))
        return tuple(math.ceil(count / 4) for count in frames)

    def text(self, view: MediaView) -> str:
        opening, closing = self.processor.boa_token, self.processor.eoa_token
        return "".join(opening + self.placeholder * count + closing for count in self.layout(view))

    def tensors(self, content: Any, view: MediaView) -> dict[str, Tensor]:
        windows = (content[start : start + length] for start, length in self.windows(view.samples))
        return join_tensors([self._features([window], return_tensors="pt") for window in windows])


class Gemma4(Family):
    model_types: ClassVar[tuple[str, ...]] = ("gemma4",)
    processor_type = "Gemma4Processor"
    towers: ClassVar[Towers] = {"image": ("vision_tower",), "video": ("vision_tower",), "audio": ("audio_tower",)}
    token_type_field = block_field = "mm_token_type_ids"
    separator = 1
    box_format = BoxFormat(box="[{y1}, {x1}, {y2}, {x2}]", scale=1000)

    def modality(self, kind: MediaKind) -> Modality | None:
        """The processor always takes sound, but the larger models have no tower for it."""
        if getattr(self.config, "audio_config" if kind == "audio" else "vision_config", True) is None:
            return None
        kinds: dict[str, Any] = {"image": PooledImages, "video": PooledFrames, "audio": MelSounds}
        modality: Modality = kinds[kind](self.processor)
        return modality

    def wrappers(self, kind: MediaKind) -> tuple[str, str] | None:
        own = self.processor
        return (own.boa_token, own.eoa_token) if kind == "audio" else (own.boi_token, own.eoi_token)

    def adapt_pack(self, batch: dict[str, Any], samples: Sequence[Sample]) -> dict[str, Any]:
        return with_running_positions(batch, samples)

    def finish_pixels(self, kind: MediaKind, pixels: Tensor, dtype: torch.dtype) -> Tensor:
        return super().finish_pixels(kind, pixels.reshape(-1, 3, 1, 1), dtype).view(pixels.shape)

    def leaves_parameters_unused(self, kinds: Collection[MediaKind]) -> bool:
        has_vision = not {"image", "video"}.isdisjoint(kinds)
        return any("audio" not in kinds if kind == "audio" else not has_vision for kind in self.modalities)
