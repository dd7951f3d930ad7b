"""The base class of model families. Its defaults ask the model's own processor for everything."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from types import MappingProxyType
from typing import Any, ClassVar, TypeAlias

import torch
from torch import Tensor

from mm_datamodule.encoding import architecture, miniature
from mm_datamodule.encoding.families.described import described_counts, described_modalities
from mm_datamodule.encoding.families.named_tokens import (
    eos_tokens,
    find_token_type_field,
    placeholder_ids,
    token_types,
    tokenizer_of,
)
from mm_datamodule.encoding.families.stock import StockImages, StockSounds, StockVideos, written_wrappers
from mm_datamodule.encoding.fields import sample_from_fields
from mm_datamodule.encoding.media.modality import Modality
from mm_datamodule.encoding.media.pixels import normalise
from mm_datamodule.encoding.rules import BatchRules
from mm_datamodule.errors import ConfigError
from mm_datamodule.types.boxes import BoxFormat
from mm_datamodule.types.conversation import MediaKind
from mm_datamodule.types.sample import EncodedMedia, Sample

MediaSpan: TypeAlias = tuple[int, int, MediaKind]
Towers: TypeAlias = Mapping[MediaKind, tuple[str, ...]]

_PIXELS: dict[MediaKind, str] = {"image": "pixel_values", "video": "pixel_values_videos"}
SUBPROCESSORS: dict[MediaKind, str] = {
    "image": "image_processor",
    "video": "video_processor",
    "audio": "feature_extractor",
}
_VISION_TOWERS = ("vision_tower", "vision_model", "visual", "vision_encoder")


class Family(BatchRules):
    """Holds what is particular to some models. Subclass it, set `model_types`, and pass the class to `register_family`.

    Registering a family says that its models keep packed samples apart; `mm-datamodule verify` checks that. The
    defaults suit a model that writes media features over placeholder tokens. Override `image_layout` to index
    quickly, and `separator`, `join_media` or `adapt_pack` where a batch needs more.

    For media that no transformers processor encodes, set `placeholders`, write `media_tokens` and `media_tensors`, and
    give the DataModule `processor=YourFamily(tokenizer)`. That needs no registering.
    """

    model_types: ClassVar[tuple[str, ...]] = ()  # values of the config's model_type
    processor_type: ClassVar[str] = ""  # the processor's class, by which the family is known where there is no config
    # The names that each kind's tower may have in the model, and those of projectors that lie inside a tower.
    towers: ClassVar[Towers] = {"image": _VISION_TOWERS, "audio": ("audio_tower", "audio_encoder", "audio_model")}
    projectors: ClassVar[tuple[str, ...]] = ("merger", "deepstack_merger_list")
    uses_all_parameters: ClassVar[bool] = False  # given input for every tower
    needs_equal_frames: ClassVar[bool] = False  # in all the videos of a micro-batch
    box_format: BoxFormat = BoxFormat()  # how the model writes boxes, if it has a convention

    placeholders: Mapping[MediaKind, str] = MappingProxyType({})  # of your own model: the token for each kind of item
    sampling_rate: int = 16000  # at which your own model takes sound

    def __init__(self, processor: Any, config: Any = None) -> None:
        self.processor = processor
        self.config = getattr(config, "thinker_config", config)  # of a model that also speaks, the part that writes
        self.carries_state = architecture.is_known_hybrid(self.config)
        self.uses_mrope = architecture.uses_mrope(self.config)
        self.has_router_loss = architecture.has_router_loss(self.config)
        self.tokenizer = tokenizer_of(processor)
        choices = (self.tokenizer.pad_token_id, self.tokenizer.eos_token_id, 0)
        self.pad_token_id = next(number for number in choices if number is not None)

    # A model of your own

    def media_tokens(self, kind: MediaKind, size: tuple[int, ...]) -> int | str:
        """Return how many placeholders an item takes or, if other tokens belong among them, the text of them all.

        `size` is (width, height) for an image, (width, height, frames) for a video, and (samples,) for a sound.
        """
        raise ConfigError(f"{type(self).__name__} has placeholders, so it needs a method media_tokens(kind, size).")

    def media_tensors(self, kind: MediaKind, content: Any) -> Mapping[str, Tensor]:
        """Return the model's arguments for a PIL image, a list of PIL frames or a float32 waveform of that size.

        A micro-batch's items are joined on the first axis of each tensor, in the order of their tokens.
        """
        raise ConfigError(f"{type(self).__name__} has placeholders, so it needs a method media_tensors(kind, content).")

    @property
    def always_positions(self) -> bool:  # type: ignore[override]
        return bool(self.placeholders)

    # Encoding

    def media_settings(self) -> object:
        """Return all that decides an item's tokens, for the key of the index's cache."""
        return {kind: modality.settings() for kind, modality in self.modalities.items()}

    def some_counts(self) -> list[object]:
        """Return what the family's own `media_tokens` gives for a fixed set of sizes, or nothing if it has none."""
        return described_counts(self)

    @cached_property
    def processed_kinds(self) -> list[MediaKind]:
        """The kinds of media that the processor encodes. The family's own methods encode those in `placeholders`."""
        kinds = [kind for kind, name in SUBPROCESSORS.items() if getattr(self.processor, name, None) is not None]
        return [kind for kind in kinds if kind not in self.placeholders]

    @cached_property
    def modalities(self) -> dict[MediaKind, Modality]:
        """How each kind of media that the model takes becomes tokens and tensors."""
        processed = {kind: modality for kind in self.processed_kinds if (modality := self.modality(kind))}
        return processed | described_modalities(self)

    def modality(self, kind: MediaKind) -> Modality | None:
        placeholder = getattr(self.processor, f"{kind}_token", None)
        if placeholder is None:
            return None
        wrappers = written_wrappers(self.tokenizer, self.chat_templates().get("default", ""), kind, str(placeholder))
        if kind == "image":
            return StockImages(self.processor, str(placeholder), wrappers, self.image_layout)
        return (StockVideos if kind == "video" else StockSounds)(self.processor, str(placeholder), wrappers)

    def image_layout(self, width: int, height: int) -> Hashable:
        """Return a value that is equal for images with the same tokens. The processor runs once for each value."""
        return width, height

    def chat_templates(self) -> dict[str, str]:
        """Return the templates by their use: "default", and perhaps "tool_use" and "video"."""
        own = getattr(self.processor, "chat_template", None) or self.tokenizer.chat_template or {}
        templates = {"default": own} if isinstance(own, str) else own
        return {name: templates[name] for name in ("default", "tool_use") if name in templates}

    def stop_tokens(self) -> list[str]:
        """Return the tokens at which generation ends, with the tokenizer's EOS first."""
        return eos_tokens(self.tokenizer, self.config)

    def item_text(self, text: str, first: int, last: int) -> tuple[str, str]:
        """For the item at `text[first:last]`, return the text that its modality expands, and any to put after it."""
        return text[first:last], ""

    def bind_spans(self, spans: list[MediaSpan]) -> list[MediaSpan]:
        """Widen a sample's media spans where a cut must not separate two items."""
        return spans

    def complete(self, sample: Sample) -> Sample:
        """Add the per-token fields that the model takes beside ids and labels, where they are missing."""
        if (name := self.token_type_field) is None or name in sample.tokens:
            return sample
        types = token_types(self.processor, sample.tokens["input_ids"], self.media_token_ids)
        return replace(sample, tokens=sample.tokens | {name: types})

    @cached_property
    def token_type_field(self) -> str | None:
        """The argument that tells the model which tokens are media."""
        return find_token_type_field(self.processor) if self.modalities.keys() & self.processed_kinds else None

    @cached_property
    def media_token_ids(self) -> dict[MediaKind, list[int]]:
        """The ids of the placeholder tokens that the model overwrites with each kind's features."""
        return placeholder_ids(self.processor, self.config, self.placeholders)

    # Rows that come encoded

    def adopt(self, fields: Mapping[str, Any]) -> Sample:
        sample = sample_from_fields(fields, self.media_token_ids)
        media = [self._finished(item) for item in self.find_items(sample)]
        return self.complete(replace(sample, media=tuple(media)))

    def find_items(self, sample: Sample) -> Sequence[EncodedMedia]:
        """Return the items of a sample that came encoded, widened to include their opening and closing tokens."""
        ids, items = sample.tokens["input_ids"], []
        for item in sample.media:
            if (wrappers := self.wrappers(item.kind)) and item.start > 0 and item.end < len(ids):
                opening, closing = self.tokenizer.convert_tokens_to_ids(list(wrappers))
                before, after = int(ids[item.start - 1]) == opening, int(ids[item.end]) == closing
                item = replace(item, start=item.start - before, end=item.end + after)
            items.append(item)
        return items

    def wrappers(self, kind: MediaKind) -> tuple[str, str] | None:
        """Return the opening and closing tokens around an item's placeholders, if it has any."""
        modality = self.modalities.get(kind)
        return (modality.opening, modality.closing) if modality and modality.opening else None

    # Batching

    def join_media(self, samples: Sequence[Sample]) -> dict[str, Any]:
        return super().join_media(self.with_one_pixel_dtype(samples))

    def for_tower_call(self, item: EncodedMedia) -> EncodedMedia:
        """Return an item with the tensors of its `tower_call`'s kind, where they are not those already."""
        return item

    def with_one_pixel_dtype(self, samples: Sequence[Sample]) -> Sequence[Sample]:
        """Normalise uint8 pixels early if they must be joined with the float pixels of a row that came encoded."""
        pixels = [item.tensors.get(name) for sample in samples for item in sample.media for name in _PIXELS.values()]
        if len({values.dtype for values in pixels if values is not None}) < 2:
            return samples
        return [replace(sample, media=tuple(map(self._finished, sample.media))) for sample in samples]

    def finish(self, batch: dict[str, Any], dtype: torch.dtype | None = None) -> dict[str, Any]:
        finished = {
            name: self.finish_pixels(kind, pixels, dtype or torch.float32)
            for kind, name in _PIXELS.items()
            if kind in self.processed_kinds and kind in self.modalities
            if isinstance(pixels := batch.get(name), Tensor) and pixels.dtype == torch.uint8
        }
        return super().finish(batch | finished, dtype)

    def finish_pixels(self, kind: MediaKind, pixels: Tensor, dtype: torch.dtype) -> Tensor:
        return normalise(pixels, getattr(self.processor, SUBPROCESSORS[kind])).to(dtype)

    def _finished(self, item: EncodedMedia) -> EncodedMedia:
        return replace(item, tensors=self.finish(item.tensors))

    # The model

    def check_supported(self) -> None:
        """Raise if the model cannot be trained on conversations at all."""

    def try_media(self, encode_some: Callable[[], object]) -> None:
        """Raise if the media that `encode_some` encodes would be batched wrongly. Only unknown models need this."""

    def packing_obstacle(self) -> str | None:
        """Return why the model would not keep packed samples apart, or None if it does."""
        if self.config is None:
            return None
        decoder = self.config.get_text_config()
        borrowed = type(decoder).__module__ != type(self.config).__module__  # as LLaVA takes any language model
        return architecture.recurrent_layers(self.config) or (borrowed and miniature.decoder_obstacle(decoder)) or None

    def honours_num_items(self) -> bool:
        """Return whether the model's loss divides by `num_items_in_batch`."""
        return self.config is None or miniature.passes_num_items(self.config)

    def leaves_parameters_unused(self, kinds: Collection[MediaKind]) -> bool:
        """Return whether some parameter gets no gradient from a batch that has all these kinds of media."""
        if not self.is_multimodal:
            return False
        called = {self.towers.get(kind) for kind in kinds if kind in self.modalities}
        return not (self.uses_all_parameters and called.issuperset(self.towers.values()))

    @property
    def is_multimodal(self) -> bool:
        has_tower = any(getattr(self.config, name, None) is not None for name in ("vision_config", "audio_config"))
        return has_tower or bool(self.placeholders or self.processed_kinds)
