"""A row after parsing: the same for every container and dialect, and for every model."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from itertools import pairwise
from typing import Any, Literal, TypeAlias

from mm_datamodule.errors import BadSampleError
from mm_datamodule.types.boxes import Objects
from mm_datamodule.types.checks import is_number
from mm_datamodule.types.notices import Notice

MediaKind: TypeAlias = Literal["image", "video", "audio"]
MEDIA_KINDS: tuple[MediaKind, ...] = ("image", "video", "audio")
Role: TypeAlias = Literal["system", "user", "assistant", "tool"]
SpecialTokens: TypeAlias = Literal["auto", "all", "none"]  # which special tokens that a row spells become tokens
EndToken: TypeAlias = Literal["auto", "none"]  # whether answers get an end where the chat template writes none


@dataclass(frozen=True, slots=True, kw_only=True)
class ItemSettings:
    """What a row asks for one image or video. Each setting wins over the dataset's budget. The names are Qwen's."""

    min_pixels: int | None = None  # of an image, or of one frame
    max_pixels: int | None = None
    total_pixels: int | None = None  # of all a video's frames, where a pair that shares its tokens counts once
    resized_width: int | None = None  # wins over the areas; with one side alone, the other keeps the aspect ratio
    resized_height: int | None = None
    fps: float | None = None  # frames taken per second
    min_frames: int | None = None
    max_frames: int | None = None
    nframes: int | None = None  # wins over the three above
    # Wins over nframes. These are seconds into the file at which to take frames, or the times of a list of frames.
    timestamps: tuple[float, ...] | None = None

    def __post_init__(self) -> None:
        for name in (setting.name for setting in fields(self) if setting.name != "timestamps"):
            if (value := getattr(self, name)) is None:
                continue
            if not (is_number(value) and 0 < value < 2**53) or (name != "fps" and value % 1):
                raise BadSampleError(f"{name} must be a {'whole ' * (name != 'fps')}number above 0, not {value!r:.80}.")
            object.__setattr__(self, name, float(value) if name == "fps" else int(value))
        for least, most in (("min_pixels", "max_pixels"), ("min_frames", "max_frames")):
            if (getattr(self, least) or 0) > (getattr(self, most) or math.inf):
                raise BadSampleError(f"{least} is {getattr(self, least)}, above the {most} of {getattr(self, most)}.")
        if (times := self.timestamps) is not None:
            numbers = isinstance(times, list | tuple) and times and all(map(is_number, times))
            if not (numbers and all(a <= b < math.inf for a, b in pairwise([0, *times]))):
                raise BadSampleError(f"timestamps must be a list of seconds, from 0 and in order, not {times!r:.80}.")
            object.__setattr__(self, "timestamps", tuple(map(float, times)))


@dataclass(frozen=True, slots=True)
class MediaItem:
    """One image, video or sound, not yet opened."""

    kind: MediaKind
    # A resolved path or URL, or a file's bytes. Also: a tuple of those, as a video's frames; a PIL image;
    # {"array": ..., "sampling_rate": ...} as audio.
    source: Any
    start: float | None = None  # seconds into the clip
    end: float | None = None
    fps: float | None = None  # the rate of a video given as frames
    settings: ItemSettings | None = None


@dataclass(frozen=True, slots=True)
class Message:
    """One turn. Text in `parts` is never a media placeholder. Other special tokens in it follow `SpecialTokens`."""

    role: Role
    parts: tuple[str | MediaItem, ...]
    loss: bool = True  # False keeps the turn out of the labels
    # Handed to the chat template as they are: tool_calls (as transformers spells them), reasoning_content, name,
    # tool_call_id.
    extras: Mapping[str, Any] = field(default_factory=dict)
    weight: float = 1.0  # multiplies the loss of its labels

    def map_text(self, change: Callable[[str], str]) -> "Message":
        """Change every text, in the order in which a model writes them: reasoning, content, then tool calls."""
        reasoning = {key: change(text) for key, text in self.extras.items() if key == "reasoning_content" and text}
        parts = map_strings(self.parts, change)
        calls = {key: map_strings(value, change) for key, value in self.extras.items() if key == "tool_calls"}
        return replace(self, parts=parts, extras={**self.extras, **reasoning, **calls})

    def texts(self) -> list[str]:
        """Return the texts that `map_text` visits."""
        if not self.extras:
            return [part for part in self.parts if isinstance(part, str)]
        return strings_in((self.extras.get("reasoning_content"), self.parts, self.extras.get("tool_calls")))


@dataclass(frozen=True, slots=True)
class Conversation:
    """A row's turns. It may lack an answer, which is fine for prediction."""

    messages: tuple[Message, ...]
    tools: tuple[Mapping[str, Any], ...] = ()  # JSON schemas, for the chat template
    plain: bool = False  # pre-training text: no chat template, and the texts of the messages end to end
    objects: Objects | None = None  # what the tags <ref-object> and <bbox> in the text stand for
    notices: tuple[Notice, ...] = field(default=(), repr=False, compare=False)
    weight: float = 1.0  # multiplies the loss of all its labels
    # The same row with each of its later answers: a pair's rejected side, or the other rated answers.
    others: tuple["Conversation", ...] = ()
    reward: float | None = None  # of a rated answer
    accepted: tuple[str, ...] = field(default=(), compare=False)  # all the right last answers, if the row lists several
    # The values of the columns that the dataset's `keep` and `group_by` name. They are not trained on.
    columns: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)
    is_piece: bool = field(default=False, repr=False)  # it is one sample of a long row
    # In a piece after which its document goes on: any text that is tokenised with it, and then left out.
    following: str | None = field(default=None, repr=False)

    @property
    def media(self) -> list[MediaItem]:
        return [part for message in self.messages for part in message.parts if isinstance(part, MediaItem)]

    @property
    def all_media(self) -> list[MediaItem]:
        """Those of its `others` too."""
        return [item for side in (self, *self.others) for item in side.media]


@dataclass(frozen=True, slots=True)
class EncodedRow:
    """A row that is already tokenised: `input_ids`, and whatever else its model takes."""

    fields: Mapping[str, Any]
    token_fields: tuple[str, ...] = ()  # the fields that have a number for each token throughout the row's dataset
    notices: tuple[Notice, ...] = field(default=(), repr=False, compare=False)
    weight: float = 1.0  # multiplies the loss of all its labels
    passed_on: tuple[str, ...] = ()  # fields that `ignore` names: they reach the batch, and are not applied
    columns: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)  # as in `Conversation`
    is_piece: bool = field(default=False, repr=False)


ParsedRow: TypeAlias = Conversation | EncodedRow


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """Apply `change` to every string in nested lists, tuples and mappings, keys included."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {map_strings(key, change): map_strings(entry, change) for key, entry in value.items()}
    return type(value)([map_strings(entry, change) for entry in value]) if isinstance(value, list | tuple) else value


def strings_in(value: Any) -> list[str]:
    """Return the strings that `map_strings` visits."""
    if isinstance(value, str):
        return [value]
    entries = value.items() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()
    return [text for entry in entries for text in strings_in(entry)]
