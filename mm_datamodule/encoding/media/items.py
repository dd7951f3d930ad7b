"""Decides from a media item's header and the budgets what the model will see of it, and later loads exactly that."""

from collections.abc import Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from mm_datamodule.encoding.media.augment import Augmentation
from mm_datamodule.encoding.media.modality import AudioModality, MediaView, Modality, VideoModality
from mm_datamodule.encoding.media.reductions import reduced
from mm_datamodule.encoding.media.views import (
    asks_for_a_size,
    seek_times,
    share_of_frames,
    video_view,
    with_own_size,
    within_tokens,
)
from mm_datamodule.encoding.options import EncodeOptions
from mm_datamodule.encoding.text.tokens import MediaTokens, TextTokenizer
from mm_datamodule.errors import BadSampleError, ConfigError
from mm_datamodule.media.audio import load_audio, probe_audio
from mm_datamodule.media.image import load_image, probe_image
from mm_datamodule.media.video import VideoHeader, load_video, probe_video, sound_delay
from mm_datamodule.types.budgets import Limits
from mm_datamodule.types.conversation import MediaItem, MediaKind
from mm_datamodule.types.notices import Notice
from mm_datamodule.types.sample import FeatureEntry

SIZE_IS_FIXED = Notice(
    "an image or a video asks for a size of its own, which has no effect, since this model takes one size."
)

_MAX_CACHED = 4096
_DECODED_BYTES = 256 * 2**20  # the most memory that a video's frames take before they are resized
_BLANK_SIDE = 32


@dataclass(frozen=True, slots=True)
class PlannedItem:
    kind: MediaKind
    view: MediaView
    source: MediaItem
    tensors: dict[str, Tensor] | None = None  # set once the item is loaded
    # A video's own sound. It follows the video among a sample's items and is empty there: the video has its tokens.
    sound: "PlannedItem | None" = None
    in_video: bool = False  # whether this is such a sound
    frames_kept: float = 1.0  # the share of a video's frames that the budget leaves
    entry: FeatureEntry | None = None


class MediaEncoder:
    """Plans and loads media items for one model family."""

    def __init__(
        self, modalities: Mapping[MediaKind, Modality], tokenizer: TextTokenizer, *, equal_frames: bool
    ) -> None:
        self._modalities, self._tokenizer, self._equal_frames = modalities, tokenizer, equal_frames
        self._cache: dict[Hashable, MediaTokens] = {}

    def plan(self, media: list[MediaItem], options: EncodeOptions) -> list[PlannedItem]:
        """Decide what the model will see of each of a sample's items, reading only their headers."""
        items, images = [], [place for place, source in enumerate(media) if source.kind == "image"]
        for source in media:
            if source.kind not in self._modalities:
                takes = " and ".join(("text", *self._modalities)) if self._modalities else "text alone"
                raise BadSampleError(
                    f"the row has {source.kind} input, but this model's processor takes {takes}. Leave such rows out, "
                    "or use a model that takes them."
                )
            if source.kind == "image":
                items.append(self._plan_image(source, options, alone=len(images) == 1))
            elif source.kind == "video":
                items.append(self._plan_clip(source, options))
            else:
                items.append(PlannedItem("audio", self._plan_sound(source, options.limits), source))
        if images and options.image.max_tokens:
            tokens = partial(self.tokens_alone, "image")
            fixed = [asks_for_a_size(media[place].settings) for place in images]
            views = within_tokens([items[place].view for place in images], options.image.max_tokens, tokens, fixed)
            for place, view in zip(images, views, strict=True):
                items[place] = replace(items[place], view=view)
        return items

    def _plan_image(self, source: MediaItem, options: EncodeOptions, *, alone: bool) -> PlannedItem:
        size = probe_image(source, options.limits)
        view = MediaView(size.width, size.height, options.image.max_pixels, alone, orientation=size.orientation)
        if source.settings and self._modalities["image"].resizable:
            view = with_own_size(view, source.settings, options.limits)
        return PlannedItem("image", view, source)

    def _plan_clip(self, source: MediaItem, options: EncodeOptions) -> PlannedItem:
        header = probe_video(source, options.limits)
        view = self.plan_video(source, header, options)
        fps = options.video.fps or self._videos.defaults.fps or 1
        video = PlannedItem("video", view, source, frames_kept=share_of_frames(source, view, header, self._videos, fps))
        return self._with_own_sound(video, options.limits) if options.video.sound else video

    def _plan_sound(self, source: MediaItem, limits: Limits) -> MediaView:
        return MediaView(samples=probe_audio(source, limits).samples_at(self._sounds.rate))

    def _with_own_sound(self, video: PlannedItem, limits: Limits) -> PlannedItem:
        if not self._videos.takes_sound:
            raise ConfigError("video.sound is set, but only Qwen's Omni models take a video with its sound. Unset it.")
        clip, delay = video.source, sound_delay(video.source, limits)
        if delay is None or (clip.end is not None and clip.end <= delay):
            return video
        start = (clip.start or 0) - delay  # on the sound track's own clock
        source = MediaItem("audio", clip.source, max(start, 0), None if clip.end is None else clip.end - delay)
        silence = round(max(-start, 0) * self._sounds.rate)
        view = MediaView(samples=silence + self._plan_sound(source, limits).samples, silence=silence)
        sound = PlannedItem("audio", view, source, in_video=True)
        return replace(video, view=replace(video.view, samples=view.samples), sound=sound)

    def plan_video(self, item: MediaItem, header: VideoHeader, options: EncodeOptions) -> MediaView:
        view = video_view(
            item, header, self._videos, options.video, options.limits, partial(self.tokens_alone, "video")
        )
        if item.settings and self._equal_frames:
            usual = len(self.plan_video(replace(item, settings=None), header, options).times)
            if len(view.times) != usual:
                raise BadSampleError(
                    f"a video asks for {len(view.times)} frames, but this model needs the same number in every video, "
                    f"and the dataset's budget gives {usual}. Set video.max_frames, or name the part's key in `ignore`."
                )
        return view

    def notices(self, items: list[PlannedItem]) -> list[Notice]:
        notices = []
        for place, item in enumerate(items):
            modality = self._modalities[item.kind]
            if asks_for_a_size(item.source.settings):
                notices += [] if modality.resizable else [SIZE_IS_FIXED]
            elif item.kind != "audio":
                notices += reduced(
                    "image size" if item.kind == "image" else "frame size", place, modality.share_seen(item.view)
                )
            notices += reduced("frame count", place, item.frames_kept)
        return notices

    def tokens(self, kind: MediaKind, view: MediaView, written: str) -> MediaTokens:
        """Return the tokens of an item for which the chat template wrote the text `written`."""
        modality = self._modalities[kind]
        key = written, modality.layout(view)
        if (tokens := self._cache.get(key)) is None:
            if len(self._cache) >= _MAX_CACHED:
                self._cache.clear()
            tokens = self._cache[key] = self._tokenizer.media_tokens(modality.expand(written, view))
        return tokens

    def tokens_alone(self, kind: MediaKind, view: MediaView) -> int:
        """Return how many tokens an item takes on its own."""
        return self.tokens(kind, view, self._modalities[kind].tag).length

    def load(self, item: PlannedItem, limits: Limits, augment: Augmentation | None = None) -> PlannedItem:
        source, view = item.source, item.view
        content: Any
        if item.kind == "image":
            content = load_image(source, limits)
            content = augment.image(content) if augment else content
        elif item.kind == "video":
            content, view = self._load_frames(source, view, limits, augment)
        else:
            content = self._pad_to_plan(load_audio(source, limits, self._sounds.rate), view)
        return replace(item, view=view, tensors=self._modalities[item.kind].tensors(content, view))

    def blank(self, kind: MediaKind) -> PlannedItem:
        """Make the smallest black or silent item of a kind."""
        for scale in (1, 2, 4, 8, 16):
            with suppress(BadSampleError):  # too small for this model
                return self._blank(kind, scale)
        return self._blank(kind, 32)

    def _blank(self, kind: MediaKind, scale: int) -> PlannedItem:
        content: Any
        side = _BLANK_SIDE * scale
        view = MediaView(side, side, side**2)
        if kind == "image":
            content = Image.new("RGB", (side, side))
        elif kind == "video":
            frames = self._videos.frame_step * min(scale, 4)
            view = replace(view, times=tuple(map(float, range(frames))), duration=float(frames))
            content = self._videos.resize(torch.zeros(frames, 3, side, side, dtype=torch.uint8), view)
        else:
            view = MediaView(samples=self._sounds.rate // 10 * scale)
            content = self._pad_to_plan(np.zeros(0, np.float32), view)
        return PlannedItem(kind, view, MediaItem(kind, None), self._modalities[kind].tensors(content, view))

    def _load_frames(
        self, source: MediaItem, view: MediaView, limits: Limits, augment: Augmentation | None
    ) -> tuple[Tensor, MediaView]:
        at_once = max(1, _DECODED_BYTES // (3 * view.width * view.height))
        parts: list[Tensor] = []
        timestamps: list[float] = []
        times = seek_times(source, view)
        for first in range(0, len(times), at_once):
            frames = load_video(source, limits, times[first : first + at_once])
            pixels = augment.frames(frames.pixels) if augment else frames.pixels
            parts.append(self._videos.resize(torch.from_numpy(pixels).permute(0, 3, 1, 2), view))
            timestamps += [max(0.0, float(time)) for time in frames.timestamps]
        if view.interval is not None:  # the row gives the times
            return torch.cat(parts), view
        # Some families write the frames' times into the text. If the true times take a different number of tokens than
        # the planned ones (9.9 against 10.0), we keep the planned times, at which the same frames are showing.
        real = replace(view, times=tuple(timestamps))
        fits = self.tokens_alone("video", real) == self.tokens_alone("video", view)
        return torch.cat(parts), real if fits else view

    def _pad_to_plan(self, waveform: Any, view: MediaView) -> Any:
        """Pad a sound with silence to its planned length, since a header can promise slightly too many samples."""
        start, length = self._sounds.windows(view.samples)[-1]
        if view.silence + len(waveform) > start + length:
            raise BadSampleError(
                f"a sound has {len(waveform)} samples, but its header promised {view.samples}, so it does not fit the "
                "tokens that were counted for it. Encode the file again."
            )
        return np.pad(waveform, (view.silence, start + length - view.silence - len(waveform)))

    @property
    def _videos(self) -> VideoModality:
        return cast(VideoModality, self._modalities["video"])

    @property
    def _sounds(self) -> AudioModality:
        return cast(AudioModality, self._modalities["audio"])
