"""Decides what a special token that is spelt in a row's text becomes: a token, or ordinary characters."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any

from mm_datamodule.encoding.text.tokens import BREAK, any_of, cannot_be_text
from mm_datamodule.errors import BadSampleError
from mm_datamodule.types.conversation import Conversation, Message, map_strings, strings_in
from mm_datamodule.types.notices import Notice

STAYED_TEXT = Notice(
    "the text spells a special token that marks a turn, an end or a media item, and it stays ordinary text. Set "
    "`special_tokens: all` on the dataset to make this model's spellings tokens, or `none` if they are meant as text."
)

END_OF_TEXT = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>")
WELL_KNOWN_ENDS = (
    *END_OF_TEXT,
    *(f"<|{name}|>" for name in ("im_end", "eot_id", "eom_id", "eot", "end", "return", "END_OF_TURN_TOKEN")),
    *("<end_of_turn>", "<turn|>", "<end_of_utterance>", "<\uff5cend\u2581of\u2581sentence\uff5c>"),
)
WELL_KNOWN_STARTS = (
    *(f"<|{name}|>" for name in ("begin_of_text", "im_start", "start_header_id", "system", "user", "assistant")),
    *("[INST]", "[/INST]", "<bos>", "<start_of_turn>", "<|turn>", "<\uff5cbegin\u2581of\u2581sentence\uff5c>"),
)
# Tokens that mark a turn or a media item in the vocabularies that have them, even if this template does not use them.
_WELL_KNOWN = re.compile(
    r"<\|(im_(start|end|sep)|(start|end)_header_id|eo[mt]_id|system|user|assistant|tool|observation|end"
    r"|vision_(start|end|pad|bos|eos)|(image|video|audio)(_pad|_bos|_eos)?|IMAGE|VIDEO|AUDIO)\|>"
    r"|<((start|end)_of_(turn|image|audio)|(image|audio)_soft_token|row_\d+_col_\d+|global-img)>"
)
_WRITTEN_BY_THE_MODEL = re.compile("think|tool.?call|python_tag", re.IGNORECASE)  # though templates write them too


def reserved_tokens(controls: Collection[str], known: Collection[str], templates: Iterable[str]) -> list[str]:
    """Pick the control tokens that mark a turn, an end or a media item: the `known` ones, and what templates write."""
    source = "\n".join(templates)
    return [
        token
        for token in controls
        if (token in known or token in END_OF_TEXT or token in source or _WELL_KNOWN.fullmatch(token))
        and not _WRITTEN_BY_THE_MODEL.search(token)
    ]


def foreign_turn_markers(controls: Collection[str], templates: Iterable[str]) -> list[str]:
    """Return the tokens that mark turns in well-known models, and mean nothing to this one."""
    own = "\n".join((*controls, *templates))
    return [token for token in (*WELL_KNOWN_STARTS, *WELL_KNOWN_ENDS) if token not in own]


def refuse_templated(conversation: Conversation, markers: re.Pattern[str], closers: Collection[str]) -> None:
    """Refuse a text to which a chat template has been applied: it begins by opening a turn, and marks a further one."""
    for message in conversation.messages:
        if message.role == "assistant" and not conversation.plain:
            continue
        text = "".join(part for part in message.parts if isinstance(part, str)).lstrip()
        opening = markers.match(text) or markers.match(text := text.removeprefix("<s>").lstrip())  # as Llama 2 begins
        if opening is None or opening[0] in closers or not markers.search(text, opening.end()):
            continue
        if conversation.plain:
            raise BadSampleError(
                f"its text begins with {opening[0]}, so it has a chat template already, whose tokens would be trained "
                "as ordinary text. If it is this model's template, set `special_tokens: all`. Otherwise give the turns "
                "as `messages`. To keep such tokens as text, set `special_tokens: none`."
            )
        raise BadSampleError(
            f"its prompt begins with {opening[0]}, so it has a chat template already and would get it twice. Give the "
            "words of each turn alone. Or join prompt and answer in a column `text`, all of which is labelled, and "
            "set `special_tokens: all`. To keep such tokens as text, set `special_tokens: none`."
        )


def spells_any(conversation: Conversation, tokens: re.Pattern[str]) -> bool:
    """Quickly tell whether any text spells one of the tokens, which in most conversations none does."""
    texts = [part for message in conversation.messages for part in message.parts if isinstance(part, str)]
    others = [message.extras for message in conversation.messages if message.extras]
    if others or conversation.tools or conversation.objects:
        texts += strings_in((others, conversation.tools, conversation.objects and conversation.objects.names))
    return bool(tokens.search("".join(texts)))


class Escaper:
    """Breaks up the spellings of some tokens, so that neither a search nor the tokenizer finds them."""

    def __init__(self, tokens: Iterable[str]) -> None:
        self._token = any_of(tokens)

    def escape(self, conversation: Conversation) -> Conversation:
        objects = conversation.objects and replace(conversation.objects, names=self._escape(conversation.objects.names))
        messages = tuple(map(self._escape_message, conversation.messages))
        return replace(conversation, messages=messages, tools=self._escape(conversation.tools), objects=objects)

    def _escape_message(self, message: Message) -> Message:
        parts = self._escape(message.parts)
        if self._token.search("".join(part for part in parts if isinstance(part, str))):  # spelt across two parts
            parts = tuple(part + BREAK if isinstance(part, str) else part for part in parts)
        return replace(message, parts=parts, extras=self._escape(message.extras))

    def _escape(self, value: Any) -> Any:
        return map_strings(value, self._escape_text)

    def _escape_text(self, text: str) -> str:
        found = 1
        while found:  # one token may lie within another
            text, found = self._token.subn(_broken, text)
        return text


def split_end(message: Message, ends: Sequence[str]) -> tuple[Message, str]:
    """Take the end tokens, and any white space after them, off the end of a message. Also return the first of them."""
    if not message.parts or not isinstance(text := message.parts[-1], str):
        return message, ""
    length, first = len(text), ""
    while found := next((end for end in ends if text.endswith(end, 0, _without_space(text, length))), ""):
        length, first = _without_space(text, length) - len(found), found
    return replace(message, parts=(*message.parts[:-1], text[:length])), first


def without_start(conversation: Conversation, start: str) -> Conversation:
    """Take this token off the beginning of a conversation's text."""
    first, *others = conversation.messages
    if not first.parts or not isinstance(text := first.parts[0], str):
        return conversation
    return replace(conversation, messages=(replace(first, parts=(text.removeprefix(start), *first.parts[1:])), *others))


def _without_space(text: str, end: int) -> int:
    while end and text[end - 1].isspace():
        end -= 1
    return end


def _broken(found: re.Match[str]) -> str:
    if len(found[0]) == 1:
        raise cannot_be_text(repr(found[0]))
    return found[0][0] + BREAK + found[0][1:]
