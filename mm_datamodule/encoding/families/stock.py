"""Media for a model that has no family of its own, encoded by running its whole processor on one item at a time.

An item's text is learnt from a blank item of the same size. Tensors leave the workers as the processor made them.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from mm_datamodule.encoding.fields import TOKEN_FIELDS
from mm_datamodule.encoding.media.modality import AudioModality, MediaView, Modality, VideoModality
from mm_datamodule.encoding.rules import join_tensors
from mm_datamodule.encoding.support import unsupported
from mm_datamodule.encoding.text.template import Template, try_render
from mm_datamodule.errors import BadSampleError
from mm_datamodule.types.conversation import MediaItem, MediaKind, Message

_SURELY_HEARD = 5  # seconds; no processor cuts a sound this short


class Call(NamedTuple):
    """One run of the processor, on one item or one window of a sound."""

    modality: Modality
    media: dict[str, Any]  # its arguments
    text: str
    tensors: dict[str, Tensor]


_calls: ContextVar[list[Call] | None] = ContextVar("calls", default=None)


class StockImages(Modality):
    text_has_wrappers = True

    def __init__(
        self, processor: Any, placeholder: str, wrappers: tuple[str, str], layout: Callable[[int, int], Hashable]
    ) -> None:
        super().__init__(processor, placeholder, wrappers)
        self._layout = layout

    def layout(self, view: MediaView) -> Hashable:
        return self._layout(*view.size_in_budget)

    def text(self, view: MediaView) -> str:
        return _run(self, images=[[Image.new("RGB", view.size_in_budget)]]).text

    def tensors(self, content: Image.Image, view: MediaView) -> dict[str, Tensor]:
        return _recorded(_run(self, images=[[content.resize(view.size_in_budget)]]))


class StockVideos(VideoModality):
    text_has_wrappers = True

    def text(self, view: MediaView) -> str:
        width, height = view.size_in_budget
        return self._process(torch.zeros(len(view.times), 3, height, width, dtype=torch.uint8), view).text

    def resize(self, frames: Tensor, view: MediaView) -> Tensor:
        size = view.size_in_budget[::-1]
        if frames.shape[-2:] == size:
            return frames
        return torch.nn.functional.interpolate(frames, size, mode="bicubic", antialias=True)

    def tensors(self, content: Tensor, view: MediaView) -> dict[str, Tensor]:
        return _recorded(self._process(content, view))

    def _process(self, frames: Tensor, view: MediaView) -> Call:
        if (lacking := (getattr(self.processor.video_processor, "temporal_patch_size", None) or 1) - len(frames)) > 0:
            frames = torch.cat([frames, *[frames[-1:]] * lacking])  # some processors refuse less than one group
            view = replace(view, times=view.times + view.times[-1:] * lacking)
        options = {"do_sample_frames": False, "return_metadata": True}
        return _run(self, videos=[[frames]], video_metadata=[view.video_metadata()], **options)


class StockSounds(AudioModality):
    text_has_wrappers = True
    min_samples = 1600  # shorter ones give some encoders no token at all
    _heard = 0  # the longest window, in samples, that the processor is known not to cut

    def text(self, view: MediaView) -> str:
        lengths = [length for _, length in self.windows(view.samples)]
        self._check_heard(lengths[0])
        return "".join(self._process(np.zeros(length, np.float32)).text for length in lengths)

    def tensors(self, content: Any, view: MediaView) -> dict[str, Tensor]:
        windows = (content[start : start + length] for start, length in self.windows(view.samples))
        return join_tensors([_recorded(self._process(window)) for window in windows])

    def _check_heard(self, length: int) -> None:
        """Refuse a length at which silencing the last second of a noise changes nothing that the model gets."""
        if length <= max(self._heard, _SURELY_HEARD * self.rate):
            return
        noise = np.random.default_rng(0).uniform(-0.5, 0.5, length).astype(np.float32)
        whole, ended = (self._process(one).tensors for one in (noise, np.pad(noise[: -self.rate], (0, self.rate))))
        if all(torch.equal(values, ended[name]) for name, values in whole.items() if isinstance(values, Tensor)):
            raise BadSampleError(
                f"the model's processor would drop the end of a sound of {length / self.rate:.1f} s. Split the sound."
            )
        self._heard = length

    def _process(self, waveform: Any) -> Call:
        return _run(self, audio=[waveform], sampling_rate=self.rate)


def written_wrappers(tokenizer: Any, template: str, kind: MediaKind, placeholder: str) -> tuple[str, str]:
    """Find the added tokens that a chat template writes right before and after a placeholder, and only there."""
    render = partial(Template(template, tokenizer, {}).render, form="lists")
    with_item, without = (
        try_render(render, [Message("user", parts)], False) or "" for parts in (("a", MediaItem(kind, None)), ("a",))
    )
    before, _, after = with_item.partition(placeholder)
    own = [token for token in tokenizer.added_tokens_encoder if token.strip() and token not in without]
    return next(filter(before.endswith, own), ""), next(filter(after.startswith, own), "")


@contextmanager
def recording() -> Iterator[list[Call]]:
    """Collect the processor's calls on real items."""
    calls: list[Call] = []
    token = _calls.set(calls)
    try:
        yield calls
    finally:
        _calls.reset(token)


def media_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    others = (*TOKEN_FIELDS, "attention_mask", "video_metadata")
    return {name: values for name, values in fields.items() if name not in others}


def _recorded(call: Call) -> dict[str, Tensor]:
    if (calls := _calls.get()) is not None:
        calls.append(call)
    return call.tensors


def _run(modality: Modality, **media: Any) -> Call:
    """Run the processor on one item alone."""
    processor = modality.processor
    name = type(processor).__name__.removesuffix("Processor")
    try:
        fields = processor(text=[modality.tag], add_special_tokens=False, return_tensors="pt", **media)
        ids = fields["input_ids"][0].tolist()
    except ValueError as error:  # how processors refuse a size
        raise BadSampleError(f"the model's processor rejects a media item: {error}") from error
    except Exception as error:  # a processor that we do not know may be called in quite another way
        raise unsupported(name, f"the processor fails on one item and its placeholder ({error!r})") from error
    if "cross_attention_mask" in fields:
        raise unsupported(name, "they tie media to the text by cross-attention")
    text = processor.tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=False)
    return Call(modality, media, text, media_fields(fields))
