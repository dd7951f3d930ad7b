"""Turns a conversation into its layout, from media headers alone, or into its sample. Both start from the same text."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, cached_property
from itertools import pairwise
from typing import NamedTuple

import torch

from mm_datamodule.encoding.families import Family
from mm_datamodule.encoding.families.named_tokens import media_spellings
from mm_datamodule.encoding.media.augment import Augmentation
from mm_datamodule.encoding.media.grounding import Grounding, spells_pixels
from mm_datamodule.encoding.media.items import MediaEncoder, PlannedItem
from mm_datamodule.encoding.media.same_media import MediaMemory
from mm_datamodule.encoding.options import EncodeOptions
from mm_datamodule.encoding.text.prepared import PreparedText
from mm_datamodule.encoding.text.tokenised import TokenisedText
from mm_datamodule.encoding.text.tokens import NO_TOKENS, SHORT_TEXT, Span, any_of
from mm_datamodule.encoding.text.writer import TextWriter, TrainOn
from mm_datamodule.errors import BadSampleError
from mm_datamodule.types.budgets import ImageBudget
from mm_datamodule.types.conversation import Conversation, MediaItem, MediaKind, Message
from mm_datamodule.types.layout import Content, Layout
from mm_datamodule.types.notices import WEIGHTED
from mm_datamodule.types.sample import IGNORED, EncodedMedia, Sample

_BATCH_CHARACTERS = 2**20  # tokenised in one call, which takes about 150 bytes for each


class _Prepared(NamedTuple):
    written: PreparedText  # with the template's placeholders
    text: PreparedText  # with the media in their place
    items: list[PlannedItem]  # in the order of the text
    conversation: Conversation | None = None  # under train_on="all", where the labels do not show the answers


class ConversationEncoder:
    """Joins a conversation's text with its media. It caches what it learns from rows, so each process has its own."""

    def __init__(self, family: Family, train_on: TrainOn) -> None:
        self._family, self._train_on, modalities = family, train_on, family.modalities
        spellings = media_spellings(family.processor, modalities, family.media_token_ids)
        self.writer = TextWriter(family.tokenizer, family.chat_templates(), spellings, family.stop_tokens())
        self._tokenizer = self.writer.tokenizer
        self.media = MediaEncoder(modalities, self._tokenizer, equal_frames=family.needs_equal_frames)
        self._kinds = {modality.placeholder: kind for kind, modality in modalities.items()}
        self._placeholder = any_of(self._kinds)
        self._box_format = cache(lambda own: own.overriding(family.box_format))

    @cached_property
    def needs_alternating_turns(self) -> bool:
        """Whether the chat template refuses two questions in a row."""
        turns = Message("user", ("a",)), Message("user", ("b",)), Message("assistant", ("c",))
        return isinstance(self.measure([Conversation(turns)], EncodeOptions())[0], BadSampleError)

    def measure(self, conversations: Sequence[Conversation], options: EncodeOptions) -> list[Layout | BadSampleError]:
        """Return each conversation's layout, or its error.

        Short texts are tokenised many at a time, which is faster, and long ones only as far as they must be.
        """
        results: dict[int, Layout | BadSampleError] = {}
        waiting: dict[int, _Prepared] = {}
        characters, memory = 0, MediaMemory() if options.with_content else None
        for number, conversation in enumerate(conversations):
            try:
                prepared = self._prepare(conversation, options)
                if len(text := prepared.text.text) <= min(SHORT_TEXT, options.limits.max_tokenised_characters):
                    waiting[number], characters = prepared, characters + len(text)
                else:
                    tokens = self._tokenizer.encode_start(text, options.exact_tokens, options.limits)
                    results[number] = self._layout(prepared, tokens, options, memory)
            except BadSampleError as error:
                results[number] = error
            if characters > _BATCH_CHARACTERS or number + 1 == len(conversations):
                results |= self._layouts(waiting, options, memory)
                waiting, characters = {}, 0
        return [results[number] for number in range(len(conversations))]

    def encode(
        self,
        conversation: Conversation,
        options: EncodeOptions,
        max_length: int,
        memory: MediaMemory | None,
        augment: Augmentation | None,
    ) -> Sample:
        """Find the cut first, and then decode only the media that come before it."""
        prepared = self._prepare(conversation, options)
        tokens = self._tokenizer.encode_start(prepared.text.text, max_length, options.limits)
        layout = self._layout(prepared, tokens, options)
        kept = layout.cut_length(max_length, whole_answers=options.divides)
        items = [
            self._load(item, options, memory, augment, place) if end <= kept else item
            for place, (item, (_, end, _)) in enumerate(zip(prepared.items, layout.media_spans, strict=True))
        ]
        if any(loaded.view is not item.view for loaded, item in zip(items, prepared.items, strict=True)):
            # A video's text may give its frames' true times, provided that nothing which is kept moves.
            timed = self._insert_media(prepared.written, [item for item in items if not item.in_video])
            timed = timed._replace(conversation=prepared.conversation)
            same_text = timed.text.text == prepared.text.text
            retokenised = (
                tokens if same_text else self._tokenizer.encode_start(timed.text.text, max_length, options.limits)
            )
            if _places_before(kept, self._layout(timed, retokenised, options)) == _places_before(kept, layout):
                prepared, tokens = timed, retokenised
        sample = self._sample(prepared._replace(items=items), tokens, layout, kept, options)
        if WEIGHTED not in layout.notices:
            return sample
        spans = [(0, kept, 1.0), *prepared.text.weight_spans(tokens)]
        return replace(sample, weights=tuple((start, end, own * conversation.weight) for start, end, own in spans))

    def filler(self, kind: MediaKind) -> Sample:
        """Encode the smallest item of a kind on its own, without labels."""
        written, options = PreparedText(self._family.modalities[kind].tag, [], []), EncodeOptions(prompt_only=True)
        prepared = self._insert_media(written, [self.media.blank(kind)])
        [tokens] = self._tokenizer.encode([prepared.text.text])
        layout = self._layout(prepared, tokens, options)
        return self._sample(prepared, tokens, layout, layout.length, options)

    def _prepare(
        self, conversation: Conversation, options: EncodeOptions, train_on: TrainOn | None = None
    ) -> _Prepared:
        messages, whole = conversation.messages, conversation
        if options.prompt_only and not conversation.plain and messages and messages[-1].role == "assistant":
            conversation = replace(conversation, messages=messages[:-1])
        if not conversation.messages:
            raise BadSampleError("the conversation has no question, so no prompt is left without its answer.")
        items = self.plan_media(conversation.media, whole, options)
        notices, write_objects = self.media.notices(items), None
        if conversation.objects:
            grounding = self.grounding(items, options)
            notices += grounding.notices(conversation)
            write_objects = grounding.write
        written = self.writer.write(
            conversation,
            train_on or self._train_on,
            prompt=options.prompt_only,
            special_tokens=options.special_tokens,
            end_token=options.end_token,
            write_objects=write_objects,
        )
        if written.weights or conversation.weight != 1:
            notices.append(WEIGHTED)
        if notices:
            written = replace(written, notices=(*written.notices, *notices))
        prepared = self._insert_media(written, items)
        return prepared._replace(conversation=conversation) if self._train_on == "all" else prepared

    def plan_media(self, media: list[MediaItem], row: Conversation, options: EncodeOptions) -> list[PlannedItem]:
        """Plan a row's items. If its text gives places in pixels, its images keep the stock processor's size."""
        images = self._family.modalities.get("image")
        if not (media and images and self._box_format(options.boxes).scale == "pixels" and spells_pixels(row)):
            return self.media.plan(media, options)
        budget = options.image.overriding(ImageBudget(max_pixels=images.stock_pixels))
        items = self.media.plan(media, replace(options, image=budget))
        self.grounding(items, options).refuse_resized()
        return items

    def grounding(self, items: list[PlannedItem], options: EncodeOptions) -> Grounding:
        images = [item for item in items if item.kind == "image"]
        return Grounding(images, self._family.modalities, self._box_format(options.boxes))

    def _insert_media(self, written: PreparedText, items: list[PlannedItem]) -> _Prepared:
        """Put each item where the template wrote its placeholder, together with any wrapper tokens around that."""
        if not (text := written.text).isascii():
            try:
                text.encode()
            except UnicodeEncodeError as error:
                raise BadSampleError(f"the text is not valid Unicode: {error}.") from error
        if not items:
            return _Prepared(written, written, items)
        found = list(self._placeholder.finditer(text))
        if (kinds := [self._kinds[match[0]] for match in found]) != [item.kind for item in items]:
            items = _in_order_of(kinds, items)
        places, last = [], 0
        for match, item in zip(found, items, strict=True):
            modality = self._family.modalities[item.kind]
            first = match.start() - len(modality.opening) * text.endswith(modality.opening, last, match.start())
            last = match.end() + len(modality.closing) * text.startswith(modality.closing, match.end())
            own, gap = self._family.item_text(text, first, last)
            tokens = self.media.tokens(item.kind, item.view, own)
            places.append(((first, last), replace(tokens, gap=gap) if gap else tokens))
            if item.sound:
                places.append(((last, last), NO_TOKENS))
        with_sounds = [one for item in items for one in (item, item.sound) if one]
        return _Prepared(written, written.with_media(places), with_sounds)

    def _layouts(
        self, rows: dict[int, _Prepared], options: EncodeOptions, memory: MediaMemory | None
    ) -> dict[int, Layout | BadSampleError]:
        results: dict[int, Layout | BadSampleError] = {}
        tokenised = self._tokenizer.encode([prepared.text.text for prepared in rows.values()])
        for (number, prepared), tokens in zip(rows.items(), tokenised, strict=True):
            try:
                results[number] = self._layout(prepared, tokens, options, memory)
            except BadSampleError as error:
                results[number] = error
        return results

    def _layout(
        self, prepared: _Prepared, tokens: TokenisedText, options: EncodeOptions, memory: MediaMemory | None = None
    ) -> Layout:
        """Find the length, labels and media spans. With a `memory`, add the content by which prefixes are compared."""
        self._tokenizer.check_escaped(prepared.text.text, tokens)
        length, labels, spans = prepared.text.token_spans(tokens)
        if not (length if options.prompt_only else labels):
            raise BadSampleError(
                "the row has no token to train on. Media and a sample's first token are never labelled, so give it an "
                "answer with text."
            )
        if options.divides and length > options.max_length and prepared.conversation:
            labels = self._parted_after_answers(labels, prepared.conversation, tokens, options)
        media = [(start, end, item.kind) for (start, end), item in zip(spans, prepared.items, strict=True)]
        bound, highest_id = tuple(self._family.bind_spans(media)), max(tokens.ids, default=0)
        layout = Layout(length, tuple(labels), bound, notices=prepared.text.notices, highest_id=highest_id)
        if memory is None:
            return layout
        kept = layout.cut_length(options.exact_tokens)
        items = prepared.items[: sum(end <= kept for _, end, _ in layout.media_spans)]
        identities = tuple(memory.identity(self.media, item, options) for item in items)
        return replace(layout, content=Content(prepared.text.input_ids(tokens, len(items), kept), identities))

    def _parted_after_answers(
        self, labels: list[Span], conversation: Conversation, tokens: TokenisedText, options: EncodeOptions
    ) -> list[Span]:
        """A sample may end where a label span does, and under train_on="all" one span runs through all the turns."""
        ends = [end for _, end in self._prepare(conversation, options, "assistant").text.token_spans(tokens)[1]]
        return [span for a, b in labels for span in pairwise([a, *(end for end in ends if a < end < b), b])]

    def _load(
        self,
        item: PlannedItem,
        options: EncodeOptions,
        memory: MediaMemory | None,
        augment: Augmentation | None,
        place: int,
    ) -> PlannedItem:
        """Decode an item. If samples may share it, its content seeds the augmentation, so all get the same pixels."""
        if augment is None or item.kind == "audio":
            augment = None
        elif options.with_content:
            augment = augment.seeded((memory or MediaMemory()).identity(self.media, item, options))
        else:
            augment = augment.seeded(place)
        if memory is None:
            return self.media.load(item, options.limits, augment)
        return memory.load(self.media, item, options, augment)

    def _sample(
        self, prepared: _Prepared, tokens: TokenisedText, layout: Layout, kept: int, options: EncodeOptions
    ) -> Sample:
        placed = zip(layout.media_spans, prepared.items, strict=True)
        media = tuple(
            EncodedMedia(kind, a, b, item.tensors or {}, item.entry) for (a, b, kind), item in placed if b <= kept
        )
        ids = torch.from_numpy(prepared.text.input_ids(tokens, len(media), kept))
        fields = {"input_ids": ids}
        if not options.prompt_only:
            fields["labels"] = torch.full_like(ids, IGNORED)
            for start, end in layout.label_spans:
                fields["labels"][start:end] = ids[start:end]
        return self._family.complete(Sample(fields, media))


def _places_before(end: int, layout: Layout) -> list[int]:
    """List the edges of all spans. Those past `end` count as equal, since a cut there removes them."""
    spans = (*layout.label_spans, *(span[:2] for span in layout.media_spans), (0, layout.length))
    return [min(place, end + 1) for span in spans for place in span]


def _in_order_of(kinds: list[MediaKind], items: list[PlannedItem]) -> list[PlannedItem]:
    """Reorder the items to match the text. Some templates put images before videos, but none reorders one kind."""
    written, given = Counter(kinds), Counter(item.kind for item in items)
    for kind in written | given:
        if written[kind] != given[kind]:
            raise BadSampleError(
                f"the row has {given[kind]} {kind} item(s), but the chat template writes {written[kind]}. Move them to "
                "a user's turn, or set chat_template to one that writes them."
            )
    queues = {kind: iter([item for item in items if item.kind == kind]) for kind in given}
    return [next(queues[kind]) for kind in kinds]
