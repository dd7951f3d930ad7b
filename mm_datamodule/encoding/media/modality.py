"""How one kind of media becomes tokens and tensors for one family."""

import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import mode
from typing import Any

from PIL import Image
from torch import Tensor

from mm_datamodule.media.video import VideoHeader
from mm_datamodule.types.budgets import VideoBudget

_TICKS = 1_000_000  # the frame rate that we report to processors, high enough to express any time


@dataclass(frozen=True, slots=True)
class MediaView:
    """What an item's header says, and how much of the item the model will see."""

    width: int = 0
    height: int = 0
    max_pixels: int | None = None
    alone: bool = True  # whether this is the only image of its sample
    times: tuple[float, ...] = ()  # when each of a video's frames is taken, in seconds
    duration: float = 0.0
    max_tokens: int | None = None
    samples: int = 0  # the length of a sound, or of a video's own, at the model's sampling rate
    silence: int = 0  # how many of those samples pass before a video's own sound begins
    orientation: int = 1  # an image's EXIF value; `width` and `height` are those after turning
    # These come from the row's own settings for the item.
    min_pixels: int | None = None
    asked_size: tuple[int, int] | None = None  # width and height
    interval: float | None = None  # the mean seconds between frames whose times the row gives

    @property
    def size_in_budget(self) -> tuple[int, int]:
        """Width and height as the row asks for them, or else scaled to lie between `min_pixels` and `max_pixels`."""
        area = self.width * self.height
        if self.asked_size or (self.min_pixels or 0) <= area <= (self.max_pixels or area):
            return self.asked_size or (self.width, self.height)
        if self.min_pixels and area < self.min_pixels:
            scale = math.sqrt(self.min_pixels / area)
            return math.ceil(self.width * scale), math.ceil(self.height * scale)
        scale = math.sqrt((self.max_pixels or area) / area)
        return max(1, int(self.width * scale)), max(1, int(self.height * scale))

    def areas(self, least: int, most: int) -> tuple[int, int]:
        """Return the smallest and largest area to resize to, given those that hold if the row asks for nothing."""
        if self.asked_size:
            return 1, 2**53
        return (self.min_pixels, max(most, self.min_pixels)) if self.min_pixels else (least, most)

    def video_metadata(self) -> Any:
        """Express the frames' times as processors take them, which is as frame numbers at a constant rate."""
        from transformers.video_utils import VideoMetadata

        return VideoMetadata(
            total_num_frames=max(1, round(self.duration * _TICKS)),
            fps=_TICKS,
            duration=self.duration,
            frames_indices=[round(time * _TICKS) for time in self.times],
        )


class Modality(ABC):
    """One kind of media for one family. Its tokens follow from a `MediaView` alone, so indexing decodes nothing."""

    text_has_wrappers = False  # if `text` includes the opening and closing tokens, they replace the template's
    resizable = True  # false if the model takes one size only
    stock_pixels: int | None = None  # the processor's own `max_pixels`, where our default is lower

    def __init__(self, processor: Any, placeholder: str, wrappers: tuple[str, str] = ("", "")) -> None:
        self.processor = processor
        self.placeholder = placeholder  # what the chat template writes for an item
        self.opening, self.closing = wrappers  # and what it writes around that

    @property
    def tag(self) -> str:
        return self.opening + self.placeholder + self.closing

    def settings(self) -> object:
        """Return all that decides an item's tokens, for the key of the index's cache."""
        return self.processor.to_dict()

    def layout(self, view: MediaView) -> Hashable:
        """Return a key that is equal for views with the same `text`, so that the text can be cached."""
        return view

    def seen_size(self, view: MediaView) -> tuple[int, int]:
        """Return the width and height to which an image or a frame is resized."""
        return view.size_in_budget

    def share_seen(self, view: MediaView) -> float:
        """Return the share that the budgets leave of the pixels that the stock processor would keep.

        Some processors enlarge small images. That adds no detail, so no size counts for more than the item's own.
        """
        if not self.resizable or not (view.max_pixels or self.stock_pixels):
            return 1.0
        unbounded = replace(view, max_pixels=self.stock_pixels, max_tokens=None)
        kept, usual = (min(math.prod(self.seen_size(one)), view.width * view.height) for one in (view, unbounded))
        return kept / usual

    def as_seen(self, image: Image.Image) -> Image.Image:
        """Return what the model sees of an image that has its `seen_size`, which is all of it unless it is cropped."""
        return image

    def stock_settings(self, views: Sequence[MediaView]) -> dict[str, Any]:
        """Return attributes with which the stock image or video processor resizes as we do, or as nearly as it can.

        The views are of some of the data's items, and all have one budget.
        """
        return {}

    @abstractmethod
    def text(self, view: MediaView) -> str:
        """Return the text that the processor puts in place of the placeholder."""

    def expand(self, written: str, view: MediaView) -> str:
        """Expand what the template wrote for an item: its placeholder, perhaps with the opening and closing tokens."""
        if self.text_has_wrappers and written == self.tag:
            return self.text(view)
        return written.replace(self.placeholder, self.text(view))

    @abstractmethod
    def tensors(self, content: Any, view: MediaView) -> dict[str, Tensor]:
        """Return the model's arguments for a PIL image, resized frames or a waveform. Pixels may be left as uint8."""


class VideoModality(Modality):
    """A modality for video, which also chooses how many frames to take and resizes them."""

    defaults = VideoBudget(fps=2.0, max_frames=32)
    frame_step = 1  # the model takes frames in groups of this many
    min_frames = 1
    takes_sound = False  # whether `text` can interleave the video's own sound

    def frame_count(self, header: VideoHeader, budget: VideoBudget) -> int:
        """Return how many frames to take, before they are thinned to `max_tokens`."""
        wanted = max(self.min_frames, round(header.duration * (budget.fps or 1)))
        return min(wanted, header.frame_count, budget.max_frames or wanted)

    def stock_sampling(self, views: Sequence[MediaView], budget: VideoBudget) -> dict[str, Any]:
        """Return attributes with which the stock video processor takes as many frames as we do, or nearly."""
        return {}

    @abstractmethod
    def resize(self, frames: Tensor, view: MediaView) -> Tensor:
        """Resize some of the frames, given as uint8 `[T, 3, H, W]`, to the size that `tensors` takes."""


class FixedCountVideos(VideoModality):
    """Its stock processor takes one number of frames from every video, or else has no limit on them."""

    def stock_sampling(self, views: Sequence[MediaView], budget: VideoBudget) -> dict[str, Any]:
        return {"do_sample_frames": True, "fps": None, "num_frames": mode(len(view.times) for view in views)}


class AudioModality(Modality):
    """A modality for audio. A sound that is longer than the audio encoder's window is split into several."""

    min_samples = 1

    @property
    def rate(self) -> int:
        return int(self.processor.feature_extractor.sampling_rate)

    @cached_property
    def window(self) -> int | None:
        """The most samples that the feature extractor takes, if it says. It would drop the rest without a word."""
        features = self.processor.feature_extractor
        limit = getattr(inspect.signature(features.__call__).parameters.get("max_length"), "default", None)
        return getattr(features, "n_samples", None) or (limit if isinstance(limit, int) else None)

    def windows(self, samples: int) -> list[tuple[int, int]]:
        """Return each window's start and length. If the last reaches past the sound, it is padded with silence."""
        window = self.window or max(samples, 1)
        starts = range(0, max(samples, 1), window)
        return [(start, max(self.min_samples, min(window, samples - start))) for start in starts]
