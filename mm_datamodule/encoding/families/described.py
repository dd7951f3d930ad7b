"""Media for a model that has no transformers processor. Its family says how they become tokens and tensors."""

from collections.abc import Hashable, Mapping, Sequence
from numbers import Integral
from typing import Any, Protocol
from uuid import uuid4

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from mm_datamodule.encoding.media.modality import AudioModality, MediaView, Modality, VideoModality
from mm_datamodule.errors import BadSampleError, ConfigError
from mm_datamodule.sources.user_code.code_digest import code_digest
from mm_datamodule.types.conversation import MEDIA_KINDS, MediaKind

_TRIED_SIDES = (1, 17, 32, 100, 224, 333, 448, 640, 1080, 1920, 4000)


class Description(Protocol):
    """What a user's `Family` says of its media."""

    placeholders: Mapping[MediaKind, str]
    sampling_rate: int
    tokenizer: Any

    def media_tokens(self, kind: MediaKind, size: tuple[int, ...]) -> int | str: ...

    def media_tensors(self, kind: MediaKind, content: Any) -> Mapping[str, Tensor]: ...


def described_modalities(family: Description) -> dict[MediaKind, Modality]:
    """Return a modality for each kind to which the family gives a placeholder."""
    name, tokens = type(family).__name__, list(family.placeholders.values())
    if not set(family.placeholders) <= set(MEDIA_KINDS) or len(set(tokens)) < len(tokens):
        raise ConfigError(
            f'{name}.placeholders must give "image", "video" or "audio" a token of its own, not '
            f"{family.placeholders!r}."
        )
    if missing := [token for token in tokens if token not in family.tokenizer.added_tokens_encoder]:
        raise ConfigError(
            f"{name}.placeholders has {missing[0]!r}, which is not an added token of the tokenizer. Call "
            f"tokenizer.add_tokens({missing!r}, special_tokens=True), and give the model an embedding for each."
        )
    classes: dict[MediaKind, type[_Described]] = {"image": _Images, "video": _Videos, "audio": _Sounds}
    return {kind: classes[kind](family, kind) for kind in MEDIA_KINDS if kind in family.placeholders}


def described_counts(family: Description) -> list[object]:
    """Return the tokens of items of many sizes. They show most changes to the family's settings."""
    pictures = [(width, height) for width in _TRIED_SIDES for height in _TRIED_SIDES]
    sizes: dict[MediaKind, Sequence[tuple[int, ...]]] = {
        "image": pictures,
        "video": [(*size, frames) for size in pictures[::5] for frames in (1, 2, 7, 32)],
        "audio": [(side * 251,) for side in _TRIED_SIDES],
    }
    counts: list[object] = []
    for kind in family.placeholders:
        for size in sizes.get(kind, ()):
            try:
                counts.append(family.media_tokens(kind, size))
            except Exception as error:  # the data may have no item of this size
                counts.append(type(error).__name__)
    return counts and [dict(family.placeholders), family.sampling_rate, *counts]


class _Described(Modality):
    def __init__(self, description: Description, kind: MediaKind) -> None:
        super().__init__(None, description.placeholders[kind])
        self._description, self._kind, self._name = description, kind, type(description).__name__

    def settings(self) -> object:
        return code_digest(type(self._description).media_tokens) or uuid4().hex, described_counts(self._description)

    def size(self, view: MediaView) -> tuple[int, ...]:
        return view.size_in_budget

    def content(self, decoded: Any, view: MediaView) -> Any:
        return decoded

    def layout(self, view: MediaView) -> Hashable:
        return self.size(view)

    def text(self, view: MediaView) -> str:
        tokens: object = self._description.media_tokens(self._kind, size := self.size(view))
        call = f"{self._name}.media_tokens({self._kind!r}, {size})"
        if not isinstance(tokens, str | Integral):
            raise ConfigError(f"{call} must return a whole number of tokens, or their text, not {tokens!r:.80}.")
        if not (text := tokens if isinstance(tokens, str) else self.placeholder * int(tokens)):
            raise BadSampleError(f"{call} gives the item no token.")
        return text

    def tensors(self, content: Any, view: MediaView) -> dict[str, Tensor]:
        self.text(view)  # a filler of a size that has no tokens must not reach the user's code
        tensors: object = self._description.media_tensors(self._kind, self.content(content, view))
        if not isinstance(tensors, Mapping) or not all(torch.is_tensor(one) and one.ndim for one in tensors.values()):
            raise ConfigError(
                f"{self._name}.media_tensors must return the model's arguments by name, as tensors with a "
                f'first axis to join items on, such as {{"pixel_values": pixels[None]}}. It returned {tensors!r:.200}.'
            )
        return dict(tensors)


class _Images(_Described):
    def content(self, decoded: Image.Image, view: MediaView) -> Image.Image:
        return decoded.resize(view.size_in_budget)


class _Videos(_Described, VideoModality):
    def size(self, view: MediaView) -> tuple[int, ...]:
        return *view.size_in_budget, len(view.times)

    def resize(self, frames: Tensor, view: MediaView) -> Tensor:
        pictures = (Image.fromarray(frame).resize(view.size_in_budget) for frame in frames.permute(0, 2, 3, 1).numpy())
        return torch.from_numpy(np.stack([np.asarray(picture) for picture in pictures]))

    def content(self, decoded: Tensor, view: MediaView) -> list[Image.Image]:
        return [Image.fromarray(frame) for frame in decoded.numpy()]


class _Sounds(_Described, AudioModality):
    @property
    def rate(self) -> int:
        return self._description.sampling_rate

    def windows(self, samples: int) -> list[tuple[int, int]]:
        return [(0, samples)]

    def size(self, view: MediaView) -> tuple[int, ...]:
        return (view.samples,)
