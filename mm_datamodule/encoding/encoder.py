"""The entry to this package: measures a row from its media headers, or encodes it as a sample."""

import copy
import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, get_args

import torch
from PIL.Image import Image

from mm_datamodule.encoding.architecture import cost_model
from mm_datamodule.encoding.conversations import ConversationEncoder
from mm_datamodule.encoding.documents import Document, measure_pieces
from mm_datamodule.encoding.each_answer import measure_in_linear_time, up_to_each_answer
from mm_datamodule.encoding.families import Family, family_for
from mm_datamodule.encoding.families.unlisted import Generic
from mm_datamodule.encoding.media.augment import Augmentation
from mm_datamodule.encoding.media.grounding import Draw
from mm_datamodule.encoding.media.same_media import MediaMemory, content_of
from mm_datamodule.encoding.options import EncodeOptions
from mm_datamodule.encoding.pretrained import load_processor_and_config
from mm_datamodule.encoding.rules import BatchRules
from mm_datamodule.encoding.text.tokens import backend_of
from mm_datamodule.encoding.text.writer import TrainOn, with_last_answer_alone
from mm_datamodule.encoding.token_documents import is_document, piece_of, token_pieces
from mm_datamodule.encoding.tokenised_rows import TokenisedPiece, read_tokenised
from mm_datamodule.encoding.windows import Windows
from mm_datamodule.errors import BadSampleError, ConfigError
from mm_datamodule.media.video import VideoHeader
from mm_datamodule.planning import CostModel
from mm_datamodule.storage.digests import digest
from mm_datamodule.types.conversation import Conversation, EncodedRow, MediaItem, MediaKind, ParsedRow
from mm_datamodule.types.layout import Layout, Piece
from mm_datamodule.types.sample import Sample

__all__ = ["ENCODER_VERSION", "EncodeOptions", "Encoder", "load_encoder"]

ENCODER_VERSION = 6  # raise it with any change to a row's tokens, so that indexes are rebuilt
_UNCUT = 2**31 - 1


def load_encoder(
    model_name_or_path: str | None,
    *,
    processor: Any = None,
    processor_kwargs: Mapping[str, Any] | None = None,
    chat_template: str | None = None,
    train_on: str = "assistant",
    family: str = "auto",
) -> "Encoder":
    """Load the processor and the config, but never the weights. Without a model, only tokenised rows can be encoded."""
    known: dict[str, TrainOn] = {choice: choice for choice in get_args(TrainOn)}
    if train_on not in known:
        raise ConfigError(f"train_on must be one of {', '.join(map(repr, known))}, not {train_on!r}.")
    if family not in ("auto", "generic"):
        raise ConfigError(f'family must be "auto" or "generic", not {family!r}. To add one, call register_family.')
    if isinstance(processor, Family):  # of a model that transformers does not know
        own = copy.copy(processor)
        own.processor = load_processor_and_config(None, own.processor, processor_kwargs or {}, chat_template)[0]
        return Encoder(own, known[train_on])
    processor, config = load_processor_and_config(model_name_or_path, processor, processor_kwargs or {}, chat_template)
    make = Generic if family == "generic" else family_for
    return Encoder(None if processor is None else make(processor, config), known[train_on])


class Encoder:
    """Encodes rows for one model. It can be pickled, and used on both sides of a fork."""

    def __init__(self, family: Family | None, train_on: TrainOn) -> None:
        self._family = family
        self.train_on: TrainOn = train_on
        self.rules: BatchRules = family or BatchRules()
        self.processor = family and family.processor
        self.tokenizer = family and family.tokenizer
        self.config = family and family.config
        self._blanks: dict[MediaKind, Sample] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_conversations"} | {"_blanks": {}}

    @cached_property
    def key(self) -> str:
        """A fingerprint of every setting here that can change a row's layout, for the index's cache."""
        settings: list[Any] = [ENCODER_VERSION, self.train_on]
        vocabulary = ""
        if (family := self._family) is not None:
            import transformers

            settings += [transformers.__version__, type(family).__qualname__, family.chat_templates()]
            settings += [family.tokenizer.special_tokens_map, family.media_settings()]
            settings.append(family.stop_tokens())
            if hasattr(family.tokenizer, "backend_tokenizer"):
                vocabulary = backend_of(family.tokenizer).to_str()
        return digest(json.dumps(settings, sort_keys=True, default=str), vocabulary, length=32)

    @cached_property
    def cost(self) -> CostModel:
        return cost_model(self.config)

    @property
    def honours_num_items(self) -> bool:
        """Whether the model's own loss divides by `num_items_in_batch`."""
        return self._family is None or self._family.honours_num_items()

    def parts(self, row: ParsedRow, options: EncodeOptions) -> list[ParsedRow]:
        """Return what to measure and encode for each of a row's samples. Most rows are one sample as they are."""
        if not isinstance(row, Conversation):
            return [row]
        if row.others or row.reward is not None:
            sides = [replace(side, others=(), reward=None, weight=row.weight) for side in (row, *row.others)]
            parts = [part for side in sides for part in self.parts(side, options)]
            if len(parts) > len(sides):
                name = "a side of the pair" if row.reward is None else "a completion"
                raise BadSampleError(
                    f"{name} has several answers, and the chat template writes an earlier one otherwise "
                    'than the model must. Set train_on="last_answer", or end each with its first answer.'
                )
            return parts
        if options.prompt_only or self.train_on == "all" or row.plain:
            return [row]
        if self.train_on == "last_answer":
            row = with_last_answer_alone(row)
        if self.train_on != "each_answer" and self._conversations.writer.fits_one_sample(row, options.special_tokens):
            return [row]
        return list(up_to_each_answer(row))

    def measure(self, rows: Sequence[ParsedRow], options: EncodeOptions) -> list[Layout | BadSampleError]:
        """Return each row's layout, or the error that makes it a bad row. No media are decoded."""
        conversations = [row for row in rows if isinstance(row, Conversation)]
        measured: Iterator[Layout | BadSampleError] = iter(())
        if conversations:
            # Earlier images shrink when a later one comes, so that an answer may move forward by their budget.
            reach = options.max_length + (options.image.max_tokens or 0)
            measure = partial(self._conversations.measure, options=options)
            measured = iter(measure_in_linear_time(conversations, measure, reach))
        return [
            next(measured) if isinstance(row, Conversation) else self._measure_encoded(row, options) for row in rows
        ]

    def divide(
        self, row: ParsedRow, parts: Sequence[ParsedRow], layouts: list[Layout], options: EncodeOptions
    ) -> list[Layout]:
        """Return the layouts of a long row's pieces, or else those of its `parts`. Raises BadSampleError."""
        if options.prompt_only or not self._is_divisible(row, layouts[0], options):
            return layouts
        length = max(layout.length for layout in layouts)
        if options.divides and length > options.max_length:
            layouts = self._measure_pieces(row, parts, layouts[0], options) or layouts
        return [replace(layout, divisible_length=length) for layout in layouts]

    def pieces(self, row: ParsedRow, pieces: Iterable[Piece]) -> Iterator[ParsedRow]:
        """Yield what to encode for each of these pieces, which `divide` has found."""
        if isinstance(row, Conversation):
            return map((Document(row) if row.plain else Windows(row, self._conversations)).piece, pieces)
        whole, _ = read_tokenised(row, self.rules, prompt=False)
        return (TokenisedPiece({}, columns=row.columns, is_piece=True, sample=piece_of(whole, one)) for one in pieces)

    def encode(
        self,
        row: ParsedRow,
        options: EncodeOptions,
        max_length: int = _UNCUT,
        memory: MediaMemory | None = None,
        augment: Augmentation | None = None,
    ) -> Sample:
        """Return the sample that `measure` describes, cut to `max_length`. Its media are compact until `finish`.

        Media that `memory` has already met are not decoded again.
        """
        if isinstance(row, Conversation):
            return self._conversations.encode(row, options, max_length, memory, augment)
        sample, _ = read_tokenised(row, self.rules, prompt=options.prompt_only)
        if len(sample) > max_length:
            sample = sample.cut(sample.layout().cut_length(max_length, whole_answers=options.divides))
        if augment and sample.media:
            raise ConfigError(f"The {augment.augment} cannot change a tokenised row's tensors. Remove `augment`.")
        return sample

    def references(self, row: ParsedRow, options: EncodeOptions) -> tuple[str, ...]:
        """Return the accepted texts of the answer that a prompt leaves out, with boxes as the model writes them."""
        if not isinstance(row, Conversation) or row.plain or row.messages[-1].role != "assistant":
            return ()
        if row.objects:
            grounding = self._conversations.grounding(self._conversations.plan_media(row.media, row, options), options)
            row = grounding.write(row)
        text = "".join(part for part in row.messages[-1].parts if isinstance(part, str)).strip()
        if row.objects and (tokenizer := self.tokenizer):  # a prediction is decoded without the tokens around a box
            text = tokenizer.decode(tokenizer.encode(text, add_special_tokens=False), skip_special_tokens=True)
        return row.accepted or ((text,) if text else ())

    def grounded_images(self, row: Conversation, options: EncodeOptions, draw: Draw) -> list[Image]:
        """Return the images that the row's boxes are on, as the model will see them, with the boxes drawn by `draw`."""
        grounding = self._conversations.grounding(self._conversations.plan_media(row.media, row, options), options)
        return list(grounding.drawn(row.objects.boxes if row.objects else (), options.limits, draw))

    def blank(self, kind: MediaKind | None) -> Sample | None:
        """Return the smallest sample that calls the tower for `kind`, if the model has one, or for None a text."""
        family = self._family
        if kind is None:
            text = Sample({"input_ids": torch.full((2,), self.rules.pad_token_id)})
            return family.complete(text) if family else text
        if family is None or kind not in family.modalities:
            return None
        if kind not in self._blanks:
            self._blanks[kind] = self._conversations.filler(family.tower_call(kind))
        return self._blanks[kind]

    def leaves_parameters_unused(self, kinds: Collection[MediaKind]) -> bool:
        """Whether some parameter can go without a gradient in spite of the fillers."""
        return bool(kinds) if self._family is None else self._family.leaves_parameters_unused(kinds)

    def check_packable(self) -> None:
        if self._family is not None and (obstacle := self._family.packing_obstacle()):
            raise ConfigError(f'This model cannot be packed safely: {obstacle}. Set batching="bucket" instead.')

    def try_media(self, encode_some: Callable[[], object]) -> None:
        """Refuse an unknown model if it needs more than we do for it, on the rows that `encode_some` encodes."""
        if self._family is not None and self._family.modalities:
            self._family.try_media(encode_some)

    def check_mixable(self, options: Iterable[EncodeOptions]) -> None:
        """Refuse video datasets whose budgets give samples that this model cannot take in one micro-batch."""
        if self._family is not None and self._family.needs_equal_frames and "video" in self._family.modalities:
            header = VideoHeader(width=1, height=1, duration=1.0, frame_count=1)
            plan, video = self._conversations.media.plan_video, MediaItem("video", None)
            counts = {len(plan(video, header, each).times) for each in options}
            if len(counts) > 1:
                raise ConfigError(
                    f"This model needs the same number of frames in every video, but the datasets' video budgets give "
                    f"{sorted(counts)}. Give them all the same max_frames and max_tokens."
                )

    @cached_property
    def _conversations(self) -> ConversationEncoder:
        if self._family is None:
            raise ConfigError("The rows are not tokenised yet, so model_name_or_path or processor must be set.")
        self._family.check_supported()
        return ConversationEncoder(self._family, self.train_on)

    def _is_divisible(self, row: ParsedRow, layout: Layout, options: EncodeOptions) -> bool:
        """Whether the row gets other layouts once it is too long. Under train_on="all", only its label spans part."""
        if not isinstance(row, Conversation):
            return is_document(layout)
        if row.others or row.reward is not None:
            return False
        if row.plain:
            return len(row.messages) == 1 and not row.objects
        return options.overlong == "window" or self.train_on == "all"

    def _measure_pieces(
        self, row: ParsedRow, parts: Sequence[ParsedRow], first: Layout, options: EncodeOptions
    ) -> list[Layout]:
        if not isinstance(row, Conversation):
            places = token_pieces(first, options.max_length)
            samples = zip(places, self.measure(list(self.pieces(row, places)), options), strict=True)
            return [replace(one, piece=at, notices=first.notices) for at, one in samples if isinstance(one, Layout)]
        if row.plain:
            return measure_pieces(row, self._conversations, options)
        if options.overlong != "window":
            return []
        conversations = [part for part in parts if isinstance(part, Conversation)]
        return list(Windows(row, self._conversations).layouts(conversations, first.label_spans[0][0], options))

    def _measure_encoded(self, row: EncodedRow, options: EncodeOptions) -> Layout | BadSampleError:
        try:
            sample, notices = read_tokenised(row, self.rules, prompt=options.prompt_only)
            return replace(
                sample.layout(), notices=notices, content=content_of(sample) if options.with_content else None
            )
        except BadSampleError as error:
            return error
