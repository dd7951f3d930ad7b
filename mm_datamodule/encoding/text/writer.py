"""Writes a conversation as text, and chooses which of its characters are labelled."""

import warnings
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

from mm_datamodule.encoding.text.answers import common_prefix
from mm_datamodule.encoding.text.chat import ChatRenderer, RenderedChat
from mm_datamodule.encoding.text.ends import AnswerEnds
from mm_datamodule.encoding.text.prepared import PreparedText, subtract_spans
from mm_datamodule.encoding.text.special import (
    END_OF_TEXT,
    OTHER_MODELS_TURNS,
    STAYED_TEXT,
    Escaper,
    foreign_turn_marks,
    refuse_templated,
    reserved_tokens,
    split_end,
)
from mm_datamodule.encoding.text.template import Template
from mm_datamodule.encoding.text.tokens import BREAK, Span, TextTokenizer, any_of
from mm_datamodule.errors import BadSampleError, ConfigError
from mm_datamodule.types.conversation import Conversation, EndToken, MediaKind, Message, SpecialTokens
from mm_datamodule.types.notices import Notice

TrainOn: TypeAlias = Literal["assistant", "last_answer", "each_answer", "all"]
_ONE_ANSWER = ("last_answer", "each_answer")  # the second has made a conversation for each answer before it gets here

_NAME_THE_ANSWER = ". If a column holds it, name that, as in `columns: {target: label}`"

REASONING_DROPPED = Notice(
    "the chat template drops the reasoning of an answer that is trained on, which teaches the model to answer without "
    'it. Set train_on="each_answer" to train every answer with its reasoning, or "last_answer".'
)


@dataclass(frozen=True, kw_only=True)
class MediaSpellings:
    """How a model's media appear in its text."""

    tags: Mapping[MediaKind, str]  # what stands for an item of each kind
    tag_tokens: Collection[str]  # the tokens in those tags
    slots: Collection[str]  # the tokens that must have an item behind them
    others: Collection[str]  # any more tokens that belong to media


class TextWriter:
    """Applies a model's chat templates. It escapes the special tokens that a row spells, and finds the labels."""

    def __init__(
        self, tokenizer: Any, templates: Mapping[str, str], media: MediaSpellings, stops: Sequence[str]
    ) -> None:
        self._tags, self._bos, self._eos = media.tags, tokenizer.bos_token, tokenizer.eos_token or ""
        self._chats = {
            name: ChatRenderer(Template(source, tokenizer, media.tags), tokenizer, multimodal=bool(media.tags))
            for name, source in templates.items()
        }
        markers = [*(marker for chat in self._chats.values() for marker in chat.finder.markers), *media.tag_tokens]
        self.tokenizer = TextTokenizer(tokenizer, markers)
        controls, self._slot = self.tokenizer.controls, any_of(media.slots)
        ends = [getattr(tokenizer, f"{name}_token") for name in ("bos", "eos", "pad", "sep", "cls")]
        reserved = reserved_tokens(controls, {*markers, *ends, *media.slots, *media.others}, templates.values())
        self._escape_reserved, self._escape_all = Escaper(reserved), Escaper(controls)
        self._turn_marks = tuple(set(reserved) - {*media.tag_tokens, *media.slots, *media.others, *END_OF_TEXT})
        self._foreign_mark = foreign_turn_marks(controls, templates.values())
        self._ends_of_text = [token for token in (self._eos, *END_OF_TEXT) if token in controls]
        stops = [*stops, *self._ends_of_text]
        unended = [chat for chat in self._chats.values() if stops and not chat.finder.ends_turns]
        self._answer_ends = {chat: AnswerEnds(stops, chat.finder.followers) for chat in unended}

    def write(
        self,
        conversation: Conversation,
        train_on: TrainOn,
        *,
        prompt: bool,
        special_tokens: SpecialTokens,
        end_token: EndToken = "auto",
        write_objects: Callable[[Conversation], Conversation] | None = None,
    ) -> PreparedText:
        """Return the text, still with a placeholder for each media item. A prompt has no labels.

        Whatever `special_tokens` says, tokens that mark turns are escaped while the answers are looked for.
        """
        chat = None if conversation.plain else self._chat_for(conversation)
        spelt = self._escape_all.finds_any(conversation)
        notices: tuple[Notice, ...] = ()
        if spelt and special_tokens == "none":
            conversation = self._escape_all.escape(conversation)
        if spelt and chat and special_tokens == "all":
            refuse_templated(conversation, self._turn_marks, chat.finder.closers)
        escaped = write_objects(conversation) if write_objects else conversation
        if spelt or write_objects:
            escaped = self._escape(escaped, chat, special_tokens, prompt)
        written = self._chat(escaped, chat, train_on, prompt, end_token) if chat else self._plain(escaped, prompt)
        if special_tokens == "all" and BREAK in written.text:
            written = self._with_all_tokens(written)
        notices += (STAYED_TEXT,) * (special_tokens == "auto" and BREAK in written.text)
        if special_tokens != "none" and self._foreign_mark.search(written.text):
            notices += (OTHER_MODELS_TURNS,)
        return replace(written, notices=written.notices + notices) if notices else written

    def _escape(
        self, conversation: Conversation, chat: ChatRenderer | None, special_tokens: SpecialTokens, prompt: bool
    ) -> Conversation:
        """Escape the reserved tokens. An answer that spells its end gets one: the template's, or else its own."""
        ends = chat.finder.closers if chat else [self._eos] if self._eos and not prompt else []
        if special_tokens == "auto" and (chat or ends):
            ends = [*ends, *self._ends_of_text]
        last = conversation.messages[-1]
        split = [
            split_end(m, ends if (m.role == "assistant" if chat else m is last) else ()) for m in conversation.messages
        ]
        conversation = self._escape_reserved.escape(replace(conversation, messages=tuple(m for m, _ in split)))
        if chat is None or chat.finder.ends_turns:
            return conversation
        messages = zip(conversation.messages, split, strict=True)
        ended = (replace(m, parts=(*m.parts[:-1], f"{m.parts[-1]}{end}")) if end else m for m, (_, end) in messages)
        return replace(conversation, messages=tuple(ended))

    def _with_all_tokens(self, escaped: PreparedText) -> PreparedText:
        written = escaped.unescaped()
        if typed := Counter(self._slot.findall(written.text)) - Counter(self._slot.findall(escaped.text)):
            raise BadSampleError(
                f"the text spells {min(typed)} with no media item behind it, so it cannot be a token. List the item "
                "in the row, or set `special_tokens: auto` to keep the spelling as text."
            )
        return replace(written, start_ids=[]) if self._bos and written.text.startswith(self._bos) else written

    def _plain(self, conversation: Conversation, prompt: bool) -> PreparedText:
        """Only the last message is labelled. One before it is the prompt of a preference pair."""
        messages = conversation.messages
        texts = [
            "".join(part if isinstance(part, str) else self._tags[part.kind] for part in m.parts) for m in messages
        ]
        if not (text := "".join(texts)) or text.isspace():
            raise BadSampleError("the row's text is empty.")
        start = len(text) - len(texts[-1])
        text += "" if prompt else self._eos
        labelled = [(start, len(text))] if messages[-1].loss and not prompt else []
        return PreparedText(text, labelled, self.tokenizer.start_ids)

    def _chat(
        self, conversation: Conversation, chat: ChatRenderer, train_on: TrainOn, prompt: bool, end_token: EndToken
    ) -> PreparedText:
        rendered = chat.render(conversation, prompt=prompt, only_last=train_on == "each_answer")
        labelled = [] if prompt else _labelled(conversation, chat, rendered, train_on)
        trained_without_reasoning = (conversation.messages[n].loss for n in rendered.dropped_reasoning)
        notices = (REASONING_DROPPED,) if train_on not in _ONE_ANSWER and any(trained_without_reasoning) else ()
        # As in `apply_chat_template`, a processor adds the BOS that its template lacks, and a tokenizer does not.
        adds_bos = self._tags and not (self._bos and rendered.text.startswith(self._bos))
        start_ids = self.tokenizer.start_ids if adds_bos else []
        written = PreparedText(rendered.text, labelled, start_ids, notices)
        if labelled and any(message.weight != 1 for message in conversation.messages):
            written = _with_weights(written, conversation, chat, rendered, train_on)
        if end_token == "auto" and (ends := self._answer_ends.get(chat)):
            if prompt:
                return replace(ends.add(written, _earlier_answers(conversation, chat, rendered, train_on)), labelled=[])
            return ends.add(written, _trained_answers(conversation, rendered, train_on))
        if prompt or chat.finder.ends_turns:
            return written
        warnings.warn(
            "The chat template writes nothing after an answer, so the model will not learn to stop. Set "
            "chat_template to one that ends each answer with {{ eos_token }}, or remove any `end_token: none`.",
            stacklevel=1,
        )
        return written

    def _chat_for(self, conversation: Conversation) -> ChatRenderer:
        if "video" in self._chats and any(item.kind == "video" for item in conversation.media):
            return self._chats["video"]
        if chat := (conversation.tools and self._chats.get("tool_use")) or self._chats.get("default"):
            return chat
        raise ConfigError(
            "The model has no chat template, as base models often do. Set chat_template to one, as Jinja text or a "
            'file, or train on rows of plain "text".'
        )


def _labelled(conversation: Conversation, chat: ChatRenderer, rendered: RenderedChat, train_on: TrainOn) -> list[Span]:
    messages = conversation.messages
    trained = _trained_answers(conversation, rendered, train_on)
    if not any(says_something(message) for message, _ in trained):
        why = ": each is empty or has loss: false" if rendered.answers else _NAME_THE_ANSWER
        raise BadSampleError(f"the conversation has no answer to train on{why}.")
    if train_on != "all":
        return [span for _, span in trained]
    answers = zip([m for m in messages if m.role == "assistant"], rendered.answers, strict=True)
    holes = [span for message, span in answers if not message.loss]
    unlabelled = [index for index, message in enumerate(messages) if not message.loss and message.role != "assistant"]
    holes += chat.content_spans(conversation, unlabelled, rendered)
    return subtract_spans([(0, len(rendered.text))], sorted(holes))


def _trained_answers(
    conversation: Conversation, rendered: RenderedChat, train_on: TrainOn
) -> list[tuple[Message, Span]]:
    answers = list(zip([m for m in conversation.messages if m.role == "assistant"], rendered.answers, strict=True))
    chosen = answers[-1:] if train_on in _ONE_ANSWER else answers
    return [(message, span) for message, span in chosen if message.loss]


def _earlier_answers(
    conversation: Conversation, chat: ChatRenderer, prompt: RenderedChat, train_on: TrainOn
) -> list[tuple[Message, Span]]:
    """Return the answers within a prompt that training would label, and so would give an end token."""
    if train_on in _ONE_ANSWER or not any(message.role == "assistant" for message in conversation.messages):
        return []
    history = chat.render(conversation, prompt=False)
    alike = len(common_prefix(history.text, prompt.text))
    return [(message, span) for message, span in _trained_answers(conversation, history, train_on) if span[1] <= alike]


def _with_weights(
    written: PreparedText, conversation: Conversation, chat: ChatRenderer, rendered: RenderedChat, train_on: TrainOn
) -> PreparedText:
    """Give each message that is labelled and has a weight a span of its own."""
    messages, spans = conversation.messages, _trained_answers(conversation, rendered, train_on)
    if train_on == "all":
        others = [number for number, m in enumerate(messages) if m.role != "assistant" and m.weight != 1]
        spans += zip([messages[n] for n in others], chat.content_spans(conversation, others, rendered), strict=True)
    if not (weighted := sorted((span, m.weight) for m, span in spans if m.loss and m.weight != 1)):
        return written
    rest = subtract_spans(written.labelled, [span for span, _ in weighted])
    labelled, weights = zip(*sorted(weighted + [(span, 1.0) for span in rest]), strict=True)
    return replace(written, labelled=list(labelled), weights=weights)


def says_something(message: Message) -> bool:
    has_text = any(isinstance(part, str) and part and not part.isspace() for part in message.parts)
    return has_text or bool(message.extras.get("tool_calls") or message.extras.get("reasoning_content"))
