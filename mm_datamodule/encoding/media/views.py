"""Decides how much of an image or a video the model will see, from its header, its own settings and the budgets."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace

from mm_datamodule.encoding.media.modality import MediaView, VideoModality
from mm_datamodule.errors import BadSampleError
from mm_datamodule.media.video import VideoHeader
from mm_datamodule.types.budgets import Limits, VideoBudget
from mm_datamodule.types.conversation import ItemSettings, MediaItem

_END_TOLERANCE = 0.5  # seconds; a timestamp is often rounded up past the last frame
_LEAST_FRAME_PIXELS = 224**2  # the size at which most video models were trained
_AREAS = tuple(round(2 ** (step / 16)) for step in range(8 * 16, 26 * 16))  # to try, each 4% above the last


def asks_for_a_size(own: ItemSettings | None) -> bool:
    return own is not None and any(
        (own.min_pixels, own.max_pixels, own.total_pixels, own.resized_width, own.resized_height)
    )


def with_own_size(view: MediaView, own: ItemSettings, limits: Limits, groups: int = 1) -> MediaView:
    """Apply an item's own size to its view. `groups` is the number of frames, or pairs, that share `total_pixels`."""
    if own.resized_width or own.resized_height:
        width = own.resized_width or max(1, round(view.width * (own.resized_height or 0) / view.height))
        height = own.resized_height or max(1, round(view.height * width / view.width))
        view, asked = replace(view, asked_size=(width, height), max_pixels=None), width * height
    else:
        bounds = [own.max_pixels, own.total_pixels and max(1, own.total_pixels // groups)]
        most, asked = min(filter(None, bounds), default=view.max_pixels), own.min_pixels or 0
        view = replace(view, min_pixels=own.min_pixels, max_pixels=most and max(most, asked))
    if asked > limits.max_image_pixels:
        raise _past_limit(f"{asked:,} pixels", "max_image_pixels", limits)
    if asked * len(view.times) > limits.max_video_pixels:
        raise _past_limit(f"{len(view.times)} frames of {asked:,} pixels", "max_video_pixels", limits)
    return replace(view, max_tokens=None)


def within_tokens(
    views: Sequence[MediaView], max_tokens: int, tokens: Callable[[MediaView], int], fixed: Sequence[bool]
) -> list[MediaView]:
    """Bound all of a sample's images by one area, the largest at which they fit. Those that are `fixed` stay."""

    def bounded(area: int) -> list[MediaView]:
        return [
            view if stays else replace(view, max_pixels=min(area, view.max_pixels or area))
            for view, stays in zip(views, fixed, strict=True)
        ]

    if sum(map(tokens, views)) <= max_tokens:
        return list(views)
    smaller = bounded(_largest(_AREAS, lambda area: sum(map(tokens, bounded(area))) <= max_tokens))
    if (least := sum(map(tokens, smaller))) > max_tokens:
        raise BadSampleError(
            f"its images take at least {least:,} tokens with this model, and image.max_tokens is {max_tokens:,}. "
            "Raise that, or give the row fewer images."
        )
    return smaller


def video_view(
    item: MediaItem,
    header: VideoHeader,
    videos: VideoModality,
    budget: VideoBudget,
    limits: Limits,
    tokens: Callable[[MediaView], int],
) -> MediaView:
    """Choose evenly spaced frames: as many as the budget asks for and its tokens allow, but at least one.

    Frames are made smaller, down to the budget's `min_pixels`, before fewer are taken. An item that names its own
    count, rate or times gets those frames, whatever the budget says.
    """
    own, budget, step = item.settings, budget.overriding(videos.defaults), videos.frame_step
    whole = MediaView(
        header.width, header.height, budget.max_pixels, duration=header.duration, max_tokens=budget.max_tokens
    )

    def sized(view: MediaView) -> MediaView:
        applies = own and videos.resizable and asks_for_a_size(own)
        return with_own_size(view, own, limits, len(view.times) // step) if own and applies else view

    def evenly(groups: int, area: int | None = budget.max_pixels) -> MediaView:
        count = groups * step
        times = tuple(header.duration * frame / count for frame in range(count))
        return sized(replace(whole, times=times, max_pixels=area))

    if own is not None:
        if (count := _own_frame_count(own, header)) is not None:
            if count > limits.max_video_frames:
                raise _past_limit(f"{count:,} frames", "max_video_frames", limits)
            if own.timestamps is None:
                return evenly(math.ceil(count / step) if own.nframes else max(1, count // step))
            return sized(_at_timestamps(whole, item, own.timestamps, step))
        budget = replace(budget, max_frames=own.max_frames or budget.max_frames)

    fewest = math.ceil(((own and own.min_frames) or 1) / step)
    if fewest * step > limits.max_video_frames:
        raise _past_limit(f"{fewest * step:,} frames", "max_video_frames", limits)
    groups = max(fewest, videos.frame_count(header, budget) // step)
    if (most := budget.max_tokens) is None or tokens(evenly(groups)) <= most:
        return evenly(groups)
    area, least = budget.max_pixels, budget.min_pixels or _LEAST_FRAME_PIXELS
    if videos.resizable and not asks_for_a_size(own) and tokens(evenly(fewest, least)) < tokens(evenly(fewest)):
        area = least
        if tokens(evenly(groups, least)) <= most:
            areas = [least, *(one for one in _AREAS if least < one < (budget.max_pixels or math.inf))]
            return evenly(groups, _largest(areas, lambda one: tokens(evenly(groups, one)) <= most))
    return evenly(_largest(range(fewest, groups + 1), lambda count: tokens(evenly(count, area)) <= most), area)


def share_of_frames(item: MediaItem, view: MediaView, header: VideoHeader, videos: VideoModality, fps: float) -> float:
    """Return the share of the frames at `fps` that the budget leaves. An item that names its own frames has all."""
    if item.settings and _own_frame_count(item.settings, header) is not None:
        return 1.0
    wanted = min(round(header.duration * fps), header.frame_count)
    return len(view.times) / max(1, wanted - wanted % videos.frame_step)


def seek_times(item: MediaItem, view: MediaView) -> tuple[float, ...]:
    """Return the times to decode at. They differ from the view's for a list of frames that come with their times."""
    if not (item.settings and item.settings.timestamps and isinstance(item.source, tuple)):
        return view.times
    return tuple(min(frame, len(item.source) - 1) / (item.fps or 1) for frame in range(len(view.times)))


def _largest(choices: Sequence[int], fits: Callable[[int], bool]) -> int:
    """Return the largest of the rising choices that fits, or the first if none does."""
    return choices[max(0, bisect_left(choices, True, key=lambda choice: not fits(choice)) - 1)]


def _own_frame_count(own: ItemSettings, header: VideoHeader) -> int | None:
    if own.timestamps or own.nframes or not own.fps:
        return len(own.timestamps) if own.timestamps else own.nframes
    at_rate = min(round(header.duration * own.fps), header.frame_count, own.max_frames or header.frame_count)
    return max(at_rate, own.min_frames or 1)


def _at_timestamps(whole: MediaView, item: MediaItem, timestamps: tuple[float, ...], step: int) -> MediaView:
    start, duration = item.start or 0.0, whole.duration
    interval = (timestamps[-1] - timestamps[0]) / max(1, len(timestamps) - 1) or duration / len(timestamps)
    if isinstance(item.source, tuple):
        if len(timestamps) != len(item.source) or item.start or item.end:
            raise BadSampleError(
                f"the video lists {len(item.source)} frames and {len(timestamps)} timestamps. Give one timestamp for "
                "each frame, and no start or end."
            )
        duration = timestamps[-1] + interval
    elif timestamps[0] < start or timestamps[-1] > start + duration + _END_TOLERANCE:
        raise BadSampleError(
            f"the video's timestamps run from {timestamps[0]:g} to {timestamps[-1]:g} s, but its clip runs from "
            f"{start:g} to {start + duration:g} s. Give them in seconds from the start of the file."
        )
    whole_groups = (*timestamps, *timestamps[-1:] * (-len(timestamps) % step))  # as processors repeat the last frame
    return replace(whole, times=tuple(time - start for time in whole_groups), duration=duration, interval=interval)


def _past_limit(asked: str, name: str, limits: Limits) -> BadSampleError:
    return BadSampleError(
        f"an item asks for {asked}, and the dataset's limits.{name} is {getattr(limits, name):,}. Ask for less in the "
        "row, or raise that limit."
    )
