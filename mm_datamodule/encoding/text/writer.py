"""Writes a conversation as text, and chooses which of its characters are labelled."""

import warnings
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

from mm_datamodule.encoding.text.answers import SKIPPED, AnswersNotFoundError, common_prefix
from mm_datamodule.encoding.text.chat import ChatRenderer, RenderedChat, has_reasoning
from mm_datamodule.encoding.text.ends import AnswerEnds
from mm_datamodule.encoding.text.prepared import PreparedText, subtract_spans
from mm_datamodule.encoding.text.special import (
    END_OF_TEXT,
    STAYED_TEXT,
    WELL_KNOWN_ENDS,
    WELL_KNOWN_STARTS,
    Escaper,
    foreign_turn_markers,
    refuse_templated,
    reserved_tokens,
    spells_any,
    split_end,
    without_start,
)
from mm_datamodule.encoding.text.template import Template
from mm_datamodule.encoding.text.tokens import BREAK, SEAM, Span, TextTokenizer, any_of
from mm_datamodule.errors import BadSampleError, ConfigError
from mm_datamodule.types.conversation import Conversation, EndToken, MediaKind, Message, SpecialTokens

TrainOn: TypeAlias = Literal["assistant", "last_answer", "each_answer", "all"]
_NAME_THE_ANSWER = ". If a column holds it, name that, as in `columns: {target: label}`"
_MAX_KEPT = 128  # rendered conversations; more than are measured at once
_FEW_MESSAGES = 8
_STRUCK_OUT = any_of(["<s>"])  # in HTML, where </s> is no end token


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

        def renderer(source: str, **variables: Any) -> ChatRenderer:
            template = Template(source, tokenizer, media.tags, **variables)
            return ChatRenderer(template, tokenizer, multimodal=bool(media.tags))

        self._chats = {name: renderer(source) for name, source in templates.items()}
        # Where the generation prompt shuts the reasoning, inference gives another prompt to an answer that reasons.
        self._thinking = {
            chat: renderer(templates[name], enable_thinking=True)
            for name, chat in self._chats.items()
            if chat.finder.after_opener and "enable_thinking" in templates[name]
        }
        self._kept: dict[int, tuple[Conversation, RenderedChat]] = {}  # from `fits_one_sample` for `write`, by id
        markers = [*(marker for chat in self._chats.values() for marker in chat.finder.markers), *media.tag_tokens]
        self.tokenizer = TextTokenizer(tokenizer, markers)
        controls, self._slot = self.tokenizer.controls, any_of(media.slots)
        ends = [getattr(tokenizer, f"{name}_token") for name in ("bos", "eos", "pad", "sep", "cls")]
        reserved = reserved_tokens(controls, {*markers, *ends, *media.slots, *media.others}, templates.values())
        self._escape_reserved, self._escape_all = Escaper(reserved), Escaper(controls)
        foreign = foreign_turn_markers(controls, templates.values())
        self._foreign_marker, self._any_token = any_of(foreign), any_of({*controls, *foreign})
        self._foreign_ends = [end for end in WELL_KNOWN_ENDS if end in foreign]
        known = {*reserved, *WELL_KNOWN_STARTS, *WELL_KNOWN_ENDS}
        self._turn_marker = any_of(known - {*media.tag_tokens, *media.slots, *media.others, *END_OF_TEXT})
        self._ends_of_text = [token for token in (self._eos, *END_OF_TEXT) if token in controls]
        stops = [*stops, *self._ends_of_text]
        chats = (*self._chats.values(), *self._thinking.values())
        unended = [chat for chat in chats if stops and not chat.finder.ends_turns]
        self._answer_ends = {chat: AnswerEnds(stops, chat.finder.followers) for chat in unended}

    def fits_one_sample(self, conversation: Conversation, special_tokens: SpecialTokens) -> bool:
        """Whether the whole text has each trained answer as the model must write it, behind inference's prompt."""
        messages = conversation.messages
        if conversation.plain or not any(map(is_trained, messages[:-1])):
            return True
        # Most long conversations that do not fit show it early, and each of their samples asks again.
        start = replace(conversation, messages=messages[:_FEW_MESSAGES])
        if len(messages) > 4 * _FEW_MESSAGES and not self.fits_one_sample(start, special_tokens):
            return False
        chat, escaped = self._chat_for(conversation), conversation
        if spells_any(conversation, self._any_token):
            escaped = self._escape(conversation, chat, special_tokens, prompt=False)
        try:
            rendered = chat.render(escaped, prompt=False)
        except AnswersNotFoundError:
            return False
        places = [place for place, message in enumerate(messages) if message.role == "assistant"]
        for place, answer in zip(places, rendered.answers, strict=True):
            merges = place + 1 < len(messages) and self.tokenizer.merges_at(rendered.text, answer.start)
            differs = merges or not answer.as_generated or place in rendered.dropped_reasoning
            if differs and is_trained(messages[place]):
                return False
        if len(self._kept) >= _MAX_KEPT:
            self._kept.clear()
        self._kept[id(escaped)] = escaped, rendered
        return True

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
        if train_on in ("last_answer", "each_answer") and not conversation.plain:
            conversation = with_last_answer_alone(conversation)
        chat = None if conversation.plain else self._chat_for(conversation, prompt=prompt)
        spelt = spells_any(conversation, self._any_token)
        if spelt and special_tokens == "none":
            conversation = self._escape_all.escape(conversation)
        elif spelt and not conversation.is_piece:
            markers = self._foreign_marker if special_tokens == "all" and chat is None else self._turn_marker
            refuse_templated(conversation, markers, [*WELL_KNOWN_ENDS, *(chat.finder.closers if chat else [self._eos])])
        escaped = write_objects(conversation) if write_objects else conversation
        if spelt or write_objects:
            escaped = self._escape(escaped, chat, special_tokens, prompt)
        written = self._chat(escaped, chat, train_on, prompt, end_token) if chat else self._plain(escaped, prompt)
        if special_tokens == "all" and BREAK in written.text:
            written = self._with_all_tokens(written)
        if spelt and special_tokens != "none" and (BREAK in written.text or self._foreign_marker.search(written.text)):
            return replace(written, notices=(STAYED_TEXT,))
        return written

    def _escape(
        self, conversation: Conversation, chat: ChatRenderer | None, special_tokens: SpecialTokens, prompt: bool
    ) -> Conversation:
        """Escape the reserved tokens. An answer that spells an end, of any model, gets one: the template's, or its own.

        Plain text that spells the BOS gets one too.
        """
        if special_tokens == "auto" and chat is None and self._bos and self.tokenizer.start_ids:
            conversation = without_start(conversation, self._bos)
        ends = chat.finder.closers if chat else [self._eos] if self._eos and not prompt else []
        if special_tokens == "auto" and (chat or ends):
            ends = [*ends, *self._ends_of_text]
        if special_tokens != "none" and (chat or ends):
            is_html = spells_any(conversation, _STRUCK_OUT)
            ends = [*ends, *(end for end in self._foreign_ends if not (is_html and end == "</s>"))]
        last = conversation.messages[-1] if conversation.following is None else None
        split = [
            split_end(m, ends if (m.role == "assistant" if chat else m is last) else ()) for m in conversation.messages
        ]
        conversation = self._escape_reserved.escape(replace(conversation, messages=tuple(m for m, _ in split)))
        if chat is None or chat.finder.ends_turns:
            return conversation
        messages = zip(conversation.messages, split, strict=True)
        ended = (
            replace(m, parts=(*m.parts[:-1], f"{m.parts[-1]}{end}")) if end and end not in self._foreign_ends else m
            for m, (_, end) in messages
        )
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
        """Only the last message is labelled. One before it is a pair's prompt, or a piece's context."""
        messages = conversation.messages
        texts = [
            "".join(part if isinstance(part, str) else self._tags[part.kind] for part in m.parts) for m in messages
        ]
        if not (text := "".join(texts)) or (text.isspace() and not conversation.is_piece):
            raise BadSampleError("the row's text is empty.")
        start = len(text) - len(texts[-1])
        text += "" if prompt or conversation.following is not None else self._eos
        labelled = [(start, len(text))] if messages[-1].loss and not prompt else []
        following = conversation.following or ""
        return PreparedText(text + following, labelled, self.tokenizer.start_ids, lookahead=len(following))

    def _chat(
        self, conversation: Conversation, chat: ChatRenderer, train_on: TrainOn, prompt: bool, end_token: EndToken
    ) -> PreparedText:
        ends = self._answer_ends.get(chat) if end_token == "auto" else None
        rendered = (
            chat.render(conversation, prompt=True) if prompt else self._render(conversation, chat, train_on, ends)
        )
        # As in `apply_chat_template`, a processor adds the BOS that its template lacks, and a tokenizer does not.
        adds_bos = self._tags and not (self._bos and rendered.text.startswith(self._bos))
        labelled = [] if prompt else _labelled(conversation, chat, rendered, train_on)
        written = PreparedText(rendered.text, labelled, self.tokenizer.start_ids if adds_bos else [])
        if prompt:
            return ends.add(written, _earlier_answers(conversation, chat, rendered)) if ends else written
        if any(message.weight != 1 for message in conversation.messages):
            written = _with_weights(written, conversation, chat, rendered, train_on)
        answers = _answers(conversation, rendered) if ends else []
        if train_on != "all" and self.tokenizer.merges_at(written.text, start := rendered.answers[-1].start):
            written = written.with_seam(start)
            answers = [(message, (first, last + len(SEAM) * (first == start))) for message, (first, last) in answers]
        if ends:
            written = ends.add(written, answers)
        if ends or chat.finder.ends_turns:
            return written
        warnings.warn(
            "The chat template writes nothing after an answer, so the model will not learn to stop. Set "
            "chat_template to one that ends each answer with {{ eos_token }}, or remove any `end_token: none`.",
            stacklevel=1,
        )
        return written

    def _render(
        self, conversation: Conversation, chat: ChatRenderer, train_on: TrainOn, ends: AnswerEnds | None
    ) -> RenderedChat:
        """Render a conversation for training. Of its earlier answers, only those that are needed are looked for."""
        *earlier, last = conversation.messages
        trains_earlier = any(map(is_trained, earlier))
        if kept := self._kept.pop(id(conversation), None):
            rendered = kept[1]
        else:
            only_last = not (trains_earlier or train_on == "all" or (ends and ends.changes_history))
            rendered = chat.render(conversation, prompt=False, only_last=only_last)
        if train_on == "all":
            if any(conversation.messages[place].loss for place in rendered.dropped_reasoning):
                raise BadSampleError(
                    'the chat template drops the reasoning of an earlier answer, so train_on="all" would teach the '
                    "model to answer without it. Leave train_on out."
                )
        elif is_trained(last) and not trains_earlier and not rendered.answers[-1].as_generated:
            return chat.after_own_prompt(conversation, rendered)
        return rendered

    def _chat_for(self, conversation: Conversation, *, prompt: bool = False) -> ChatRenderer:
        chat = self._named_chat(conversation)
        if chat in self._thinking and not prompt and any(m.loss and has_reasoning(m) for m in conversation.messages):
            return self._thinking[chat]
        return chat

    def _named_chat(self, conversation: Conversation) -> ChatRenderer:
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
    trained = _trained_answers(conversation, rendered)
    if not any(is_trained(message) for message, _ in trained):
        why = ": each is empty or has loss: false" if rendered.answers else _NAME_THE_ANSWER
        raise BadSampleError(f"the conversation has no answer to train on{why}.")
    if train_on != "all":
        return [span for _, span in trained]
    holes = [span for message, span in _answers(conversation, rendered) if not message.loss]
    unlabelled = [index for index, message in enumerate(messages) if not message.loss and message.role != "assistant"]
    holes += chat.content_spans(conversation, unlabelled, rendered)
    return subtract_spans([(0, len(rendered.text))], sorted(holes))


def _answers(conversation: Conversation, rendered: RenderedChat) -> list[tuple[Message, Span]]:
    answers = zip([m for m in conversation.messages if m.role == "assistant"], rendered.answers, strict=True)
    return [(message, (answer.start, answer.end)) for message, answer in answers if answer != SKIPPED]


def _trained_answers(conversation: Conversation, rendered: RenderedChat) -> list[tuple[Message, Span]]:
    return [(message, span) for message, span in _answers(conversation, rendered) if message.loss]


def _earlier_answers(
    conversation: Conversation, chat: ChatRenderer, prompt: RenderedChat
) -> list[tuple[Message, Span]]:
    """Return the answers within a prompt. They end as they do in training, but are not labelled."""
    if not any(message.role == "assistant" for message in conversation.messages):
        return []
    history = chat.render(conversation, prompt=False)
    alike = len(common_prefix(history.text, prompt.text))
    return [(replace(m, loss=False), span) for m, span in _answers(conversation, history) if span[1] <= alike]


def _with_weights(
    written: PreparedText, conversation: Conversation, chat: ChatRenderer, rendered: RenderedChat, train_on: TrainOn
) -> PreparedText:
    """Give each message that is labelled and has a weight a span of its own."""
    messages, spans = conversation.messages, _trained_answers(conversation, rendered)
    if train_on == "all":
        others = [number for number, m in enumerate(messages) if m.role != "assistant" and m.weight != 1]
        spans += zip([messages[n] for n in others], chat.content_spans(conversation, others, rendered), strict=True)
    if not (weighted := sorted((span, m.weight) for m, span in spans if m.loss and m.weight != 1)):
        return written
    rest = subtract_spans(written.labelled, [span for span, _ in weighted])
    labelled, weights = zip(*sorted(weighted + [(span, 1.0) for span in rest]), strict=True)
    return replace(written, labelled=list(labelled), weights=weights)


def with_last_answer_alone(conversation: Conversation) -> Conversation:
    """Return the conversation with no answer trained but the last."""
    messages = list(conversation.messages)
    for place in [place for place, message in enumerate(messages) if message.role == "assistant"][:-1]:
        if messages[place].loss:
            messages[place] = replace(messages[place], loss=False)
    return replace(conversation, messages=tuple(messages))


def is_trained(message: Message) -> bool:
    return message.role == "assistant" and message.loss and _says_something(message)


def _says_something(message: Message) -> bool:
    has_text = any(isinstance(part, str) and part and not part.isspace() for part in message.parts)
    return has_text or bool(message.extras.get("tool_calls") or message.extras.get("reasoning_content"))
