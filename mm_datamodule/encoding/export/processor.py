"""The processor to export: a copy of the model's, with the template and the media budgets that training uses.

A stock processor cannot express every budget, and what it can differs by family and by version. So we save the copy,
load it again, and compare its tokens with ours on blank items of the same sizes as some of the data's.
"""

import copy
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from statistics import mode
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from PIL import Image

from mm_datamodule.encoding.conversations import ConversationEncoder
from mm_datamodule.encoding.export.template import ANSWER, QUESTION, SYSTEM, added_end, served_template
from mm_datamodule.encoding.families.base import SUBPROCESSORS, Family
from mm_datamodule.encoding.media.modality import AudioModality, MediaView, VideoModality
from mm_datamodule.encoding.options import EncodeOptions
from mm_datamodule.encoding.text.writer import TrainOn
from mm_datamodule.errors import BadSampleError
from mm_datamodule.media.video import VideoHeader, probe_video
from mm_datamodule.types.budgets import VideoBudget
from mm_datamodule.types.conversation import Conversation, MediaItem, MediaKind, Message

_USUAL_SIZE = 1280, 720  # stands in for the data's items, where it has none of a kind
_LONG_SECONDS, _USUAL_FPS = 3600, 30
_NEVER_SHRUNK = 2**53  # pixels
_MOST_PIXELS_TRIED = 200_000_000  # of a video's frames together, which the stock processor holds at their full size
_MOST_ITEMS_TRIED: dict[MediaKind, int] = {"image": 8, "video": 3, "audio": 4}
_REMEDIES: dict[MediaKind, str] = {
    "image": "When you serve the model, scale images as training does, or train under a budget that it can express.",
    "video": "When you serve the model, choose and scale the frames yourself, and pass do_sample_frames=False.",
    "audio": "When you serve the model, split a long sound into the encoder's windows yourself.",
}
_SOUND = "It leaves out a video's sound. Pass use_audio_in_video=True to it and to `generate` when you serve the model."


class Example(NamedTuple):
    item: MediaItem
    where: str  # its file and row


class ServedProcessor:
    """`options` has the budgets to export, and `examples` has some items of the training data."""

    def __init__(
        self, family: Family, train_on: TrainOn, options: EncodeOptions, examples: Mapping[MediaKind, Sequence[Example]]
    ) -> None:
        self._family, self._hears = family, options.video.sound
        self._options = replace(options, video=replace(options.video, sound=None))  # blank frames have none
        self._encoder = ConversationEncoder(family, train_on)
        self._kinds = [kind for kind in family.processed_kinds if kind in family.modalities]
        self._examples = {kind: list(self._with_views(examples.get(kind, ()))) for kind in self._kinds}

    @cached_property
    def processor(self) -> Any:
        processor = tokenizer = copy.copy(self._family.processor)
        if hasattr(processor, "tokenizer"):
            tokenizer = processor.tokenizer = copy.copy(processor.tokenizer)
        if templates := self._templates():  # both save a template, to one file
            tokenizer.chat_template = processor.chat_template = (
                templates if len(templates) > 1 else templates["default"]
            )
        for kind in self._kinds:
            if settings := self._settings(kind):
                part = copy.copy(getattr(processor, SUBPROCESSORS[kind]))
                vars(part).update(settings)
                if "size" in settings:
                    part.size = type(getattr(self._family.processor, SUBPROCESSORS[kind]).size)(**settings["size"])
                setattr(processor, SUBPROCESSORS[kind], part)
                # The tokenizer keeps all the options that the processor was loaded with, and its copies would win.
                stale = {*settings, "min_pixels", "max_pixels"}
                tokenizer.init_kwargs = {name: one for name, one in tokenizer.init_kwargs.items() if name not in stale}
        return processor

    def end_token_id(self) -> int | None:
        """Return the token with which answers end, and at which generation must therefore stop."""
        if not self._family.chat_templates():
            return None
        with suppress(BadSampleError):
            ids, end = self._own_ids((QUESTION, ANSWER), prompt=False)
            last = next(number for number in reversed(ids[:end]) if self._family.tokenizer.decode([number]).strip())
            return last if last in self._family.tokenizer.added_tokens_decoder else None
        return None

    def differences(self) -> list[str]:
        """Return a sentence for the text, and for each kind of media, that the saved processor encodes otherwise."""
        kind = type(self.processor)
        if not self._family.chat_templates():
            return []
        try:
            with TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
                self.processor.save_pretrained(folder)
                is_remote = kind.__module__.startswith("transformers_modules")  # the user has trusted it already
                stock = kind.from_pretrained(folder, trust_remote_code=is_remote)
                found = [self._text_difference(stock), *(self._media_difference(stock, one) for one in self._kinds)]
        except Exception as error:  # whatever a processor raises, the user must hear of it and training must go on
            return [f"It could not be checked, since saving, loading or running it raised {error!r:.300}."]
        return [sentence for sentence in found if sentence] + [_SOUND] * bool(self._hears)

    def _templates(self) -> dict[str, str]:
        family = self._family
        sources = {name: source for name, source in family.chat_templates().items() if name != "video"}
        end, only_last = "", False
        if "default" in sources and self._options.end_token == "auto":
            with warnings.catch_warnings(action="ignore"):  # of the template without the end, which is only compared
                end, only_last = added_end(self._encoder.writer)
        tags = {kind: modality.tag for kind, modality in family.modalities.items()}
        own = getattr(family.processor, "chat_template", None)
        return (own if isinstance(own, dict) else {}) | {
            name: served_template(source, family.tokenizer, tags, end, only_last=only_last)
            for name, source in sources.items()
        }

    def _with_views(self, examples: Sequence[Example]) -> Iterator[tuple[Example, MediaView]]:
        for example in examples:
            item = replace(example.item, settings=None)
            with suppress(BadSampleError):
                yield example._replace(item=item), self._encoder.media.plan([item], self._options)[0].view

    def _settings(self, kind: MediaKind) -> dict[str, Any]:
        modality, options = self._family.modalities[kind], self._options
        views = [view for _, view in self._examples[kind]]
        if kind == "image":
            views = [replace(view, max_pixels=options.image.max_pixels) for view in views]  # without image.max_tokens
            return modality.stock_settings(views or [MediaView(*_USUAL_SIZE, options.image.max_pixels)])
        if kind == "audio" or not (views or replace(options.video, max_tokens=None) != VideoBudget()):
            return {}
        videos = cast(VideoModality, modality)
        width, height = mode([(view.width, view.height) for view in views] or [_USUAL_SIZE])
        header = VideoHeader(width=width, height=height, duration=_LONG_SECONDS, frame_count=_LONG_SECONDS * _USUAL_FPS)
        # No processor knows max_tokens, so that becomes the frames' usual area, and the most frames that fit at it.
        area = mode([view.max_pixels for view in views] or [options.video.max_pixels])
        views = [view for view in views if view.max_pixels == area]
        options = replace(options, video=replace(options.video, max_pixels=area, min_pixels=_NEVER_SHRUNK))
        longest = self._encoder.media.plan_video(MediaItem("video", None), header, options)
        budget = replace(options.video.overriding(videos.defaults), max_frames=len(longest.times))
        return videos.stock_settings(views or [longest]) | videos.stock_sampling(views or [longest], budget)

    def _text_difference(self, stock: Any) -> str | None:
        for messages in ((QUESTION,), (SYSTEM, QUESTION), (QUESTION, ANSWER, QUESTION)):
            try:
                ours = self._own_ids(messages, prompt=True)[0]
            except BadSampleError:
                continue
            turns = [{"role": message.role, "content": self._content(message)} for message in messages]
            # We do not pass our fixed date, since a server will not.
            if "strftime_now" not in str(stock.chat_template) and ours != (theirs := _stock_ids(stock, turns)):
                mine, other = map(self._family.tokenizer.decode, (ours, theirs))
                return f"It writes {other!r} where training has {mine!r}. Set chat_template to one that does not."
        return None

    def _media_difference(self, stock: Any, kind: MediaKind) -> str | None:
        by_size = {(view.width * view.height, view.duration, view.samples): one for one, view in self._examples[kind]}
        ranked = [by_size[size] for size in sorted(by_size, reverse=True)]
        for place in np.unique(np.linspace(0, len(ranked) - 1, min(len(ranked), _MOST_ITEMS_TRIED[kind]), dtype=int)):
            try:
                item, blank, arguments, size = self._blank_like(ranked[place].item)
                ours = self._own_ids([Message("user", (item, *QUESTION.parts))], prompt=True)[0]
            except BadSampleError:
                continue
            content = [{"type": kind, kind: blank}, *self._content(QUESTION)]
            theirs = _stock_ids(stock, [{"role": "user", "content": content}], **arguments)
            if theirs != ours:
                other = f"{len(theirs):,} tokens, and training {len(ours):,}"
                if len(theirs) == len(ours):
                    other = "as many tokens as training, but other ones, such as the times of other frames"
                return f"With the {kind} of {ranked[place].where} ({size}), it gives {other}. {_REMEDIES[kind]}"
        return None

    def _blank_like(self, item: MediaItem) -> tuple[MediaItem, Any, dict[str, Any], str]:
        """Return the item, shortened if need be, a blank like it, the processor's arguments for that, and its size."""
        view = self._encoder.media.plan([item], self._options)[0].view
        if item.kind == "image":
            return item, Image.new("RGB", (view.width, view.height)), {}, f"{view.width}×{view.height}"
        if item.kind == "audio":
            rate = cast(AudioModality, self._family.modalities["audio"]).rate
            return item, np.zeros(view.samples, np.float32), {}, f"{view.samples / rate:.1f} s"
        from transformers.video_utils import VideoMetadata

        header, most = probe_video(item, self._options.limits), _MOST_PIXELS_TRIED / (view.width * view.height)
        fps = self._options.video.overriding(cast(VideoModality, self._family.modalities["video"]).defaults).fps or 1
        taken = len(view.times)
        if not self.processor.video_processor.do_sample_frames:
            taken, fps = header.frame_count, header.frame_count / header.duration
        if taken > most:
            item = replace(item, end=(item.start or 0) + min(header.duration, most / fps))
            header = probe_video(item, self._options.limits)
        count, seconds = header.frame_count, header.duration
        frames = torch.zeros((), dtype=torch.uint8).expand(count, 3, header.height, header.width)
        metadata = VideoMetadata(total_num_frames=count, fps=count / seconds, duration=seconds)
        return item, frames, {"video_metadata": [metadata]}, f"{header.width}×{header.height}, {seconds:.1f} s"

    def _own_ids(self, messages: Sequence[Message], *, prompt: bool) -> tuple[list[int], int]:
        """Return the ids that training gives, from headers alone, and where the last label ends."""
        options = replace(self._options, prompt_only=prompt, with_content=True)
        [layout] = self._encoder.measure([Conversation(tuple(messages))], options)
        if isinstance(layout, BadSampleError):
            raise layout
        assert layout.content is not None
        return layout.content.ids.tolist(), max((end for _, end in layout.label_spans), default=0)

    def _content(self, message: Message) -> Any:
        """Return a message's text as a server passes it: in a list to a processor, and as a string to a tokenizer."""
        return [{"type": "text", "text": message.parts[0]}] if self._kinds else message.parts[0]


def _stock_ids(stock: Any, turns: list[dict[str, Any]], **arguments: Any) -> list[int]:
    extra = {"processor_kwargs": arguments} if arguments else {}
    fields = stock.apply_chat_template(turns, add_generation_prompt=True, tokenize=True, return_dict=True, **extra)
    ids: list[int] = np.ravel(fields["input_ids"]).tolist()
    return ids
