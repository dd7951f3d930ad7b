"""Renders a conversation with its chat template, and says where the answers are.

Finding an answer takes two more renders. To save them, each shape of conversation is rendered once with slots for its
texts, which gives an outline such as `<user>@@0@@<end><bot>@@1@@<end>`, and the answers are found in that. A row uses
the outline's answers only if the outline, filled with the row's texts, equals what the template wrote for the row.
"""

from bisect import bisect_right
from collections.abc import Collection, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any

from mm_datamodule.encoding.text.answers import PROBE, SKIPPED, Answer, AnswerFinder, common_prefix
from mm_datamodule.encoding.text.template import SLOT, ContentForm, Render, Template, left_out, try_render, with_slots
from mm_datamodule.encoding.text.tokens import Span
from mm_datamodule.errors import BadSampleError
from mm_datamodule.types.conversation import Conversation, Message

_MAX_OUTLINES = 2048
_FEW_MESSAGES = 8
_CONTENT = "\ufdd1"  # replaces content that we want to find; Unicode never assigns this character


@dataclass(frozen=True, slots=True)
class RenderedChat:
    text: str
    answers: list[Answer]  # one for each assistant message; empty for a prompt
    form: ContentForm
    dropped_reasoning: Sequence[int] = ()  # the messages whose reasoning the template left out


class _Outline:
    """What the template writes for one shape of conversation. `text` has slots, and `answers` are spans in it."""

    def __init__(self, form: ContentForm, text: str, answers: list[Answer]) -> None:
        slots = list(SLOT.finditer(text))
        self.form = form
        self._as_generated = [answer.as_generated for answer in answers]
        self._pieces = SLOT.split(text)[::2]  # the text before, between and after the slots
        self._slots = [int(slot[1]) for slot in slots]
        ends, lengths = [slot.end() for slot in slots], list(accumulate((len(slot[0]) for slot in slots), initial=0))
        edges = [(edge, bisect_right(ends, edge)) for answer in answers for edge in (answer.start, answer.end)]
        # For each start and end of an answer: how many of the template's characters, and how many slots, precede it.
        self._edges = [(edge - lengths[before], before) for edge, before in edges]

    def answers(self, texts: Sequence[str], text: str) -> list[Answer] | None:
        """Return the answers in `text` if it equals this outline filled with `texts`, as they are or trimmed."""
        fills = [texts[slot] for slot in self._slots]
        if self._filled(fills) != text and self._filled(fills := [fill.strip() for fill in fills]) != text:
            return None
        filled = list(accumulate(map(len, fills), initial=0))
        places = [written + filled[slots] for written, slots in self._edges]
        return list(map(Answer, places[::2], places[1::2], self._as_generated))

    def _filled(self, fills: list[str]) -> str:
        parts = [""] * (2 * len(fills) + 1)
        parts[::2], parts[1::2] = self._pieces, fills
        return "".join(parts)


class ChatRenderer:
    """Renders conversations with one template, and refuses a conversation if the template would lose part of it."""

    def __init__(self, template: Template, tokenizer: Any, *, multimodal: bool) -> None:
        self._template = template
        self._forms: tuple[ContentForm, ...] = ("lists", "mixed", "strings") if multimodal else ("strings", "lists")
        self._outlines: dict[Hashable, _Outline] = {}
        form: ContentForm = self._forms[0]
        with suppress(BadSampleError):  # each row will then report the template's own error
            form = template.choose_form(PROBE, False, self._forms)[0]
        added_tokens = [token.content for token in tokenizer.added_tokens_decoder.values()]
        self.finder = AnswerFinder(partial(template.render, form=form), added_tokens, tokenizer.eos_token)

    def render(self, conversation: Conversation, *, prompt: bool, only_last: bool = False) -> RenderedChat:
        """Render the text and find its answers. With `only_last`, the earlier ones are skipped, for speed."""
        messages = conversation.messages
        if conversation.tools or any(message.extras for message in messages):
            return self._render_with_extras(conversation, prompt, only_last)
        outline = self._outline(messages, prompt, only_last)
        text = self._template.render(messages, prompt, form=outline.form)
        answers = [] if prompt else outline.answers([p for m in messages for p in m.parts if isinstance(p, str)], text)
        if answers is None:
            render = partial(self._template.render, form=outline.form)
            return self._with_answers(render, messages, text, outline.form, only_last)
        return RenderedChat(text, answers, outline.form)

    def after_own_prompt(self, conversation: Conversation, rendered: RenderedChat) -> RenderedChat:
        """Put the final answer behind the prompt that inference gives, where the template writes it behind another.

        Gemma 4's larger models end that prompt with an empty thought, and DeepSeek-R1 with an open one.
        """
        *earlier, last = rendered.answers
        prompt = self._template.render(conversation.messages[:-1], True, form=rendered.form, tools=conversation.tools)
        words, after = rendered.text[last.start : last.end], rendered.text[last.end :]
        if prompt.rstrip().endswith("<think>"):
            words = words.lstrip().removeprefix("<think>").lstrip()
            words = words if "</think>" in words else "\n</think>\n\n" + words
        alike = len(common_prefix(prompt, rendered.text))
        answers = [answer if answer.end <= alike else SKIPPED for answer in earlier]
        answers.append(Answer(len(prompt), len(prompt) + len(words)))
        return replace(rendered, text=prompt + words + after, answers=answers)

    def content_spans(self, conversation: Conversation, indexes: list[int], rendered: RenderedChat) -> list[Span]:
        """Find these messages' content in the text, by rendering with other content and seeing what changes."""
        text = rendered.text

        def render_without(places: Collection[int]) -> str:
            numbered = enumerate(conversation.messages)
            messages = [replace(message, parts=(_CONTENT,)) if n in places else message for n, message in numbered]
            return self._template.render(messages, False, form=rendered.form, tools=conversation.tools)

        if len(indexes) > _FEW_MESSAGES:  # one render for all of them, if the text around them stays as it was
            pieces = render_without(set(indexes)).split(_CONTENT)
            if len(pieces) == len(indexes) + 1 and (spans := _gaps_between(pieces, text)):
                return spans
        spans = []
        for other in (render_without({index}) for index in indexes):
            start = len(common_prefix(text, other))
            spans.append((start, len(text) - len(common_prefix(text[start:][::-1], other[start:][::-1]))))
        return spans

    def _outline(self, messages: Sequence[Message], prompt: bool, only_last: bool) -> _Outline:
        shape = prompt, only_last, *[(m.role, *[isinstance(p, str) or p.kind for p in m.parts]) for m in messages]
        if (outline := self._outlines.get(shape)) is None:
            slotted = with_slots(messages)
            form, text = self._template.choose_form(slotted, prompt, self._forms)
            find = self.finder.find_last if only_last else self.finder.find
            answers = [] if prompt else find(partial(self._template.render, form=form), slotted, text)
            if len(self._outlines) >= _MAX_OUTLINES:
                self._outlines.clear()
            outline = self._outlines[shape] = _Outline(form, text, answers)
        return outline

    def _render_with_extras(self, conversation: Conversation, prompt: bool, only_last: bool) -> RenderedChat:
        # Many templates skip an empty text beside a tool call, and nothing is lost by that.
        messages = [replace(m, parts=tuple(p for p in m.parts if p != "")) for m in conversation.messages]
        form = self._template.choose_form(with_slots(messages), prompt, self._forms, conversation.tools)[0]
        render = partial(self._template.render, form=form, tools=conversation.tools)
        text = render(messages, prompt)
        if conversation.tools and try_render(partial(render, tools=()), messages, prompt) == text:
            raise left_out("the row's tools")
        # A template may drop the reasoning of every turn but the last.
        checks = [(index, "tool_calls") for index in _calls_in_doubt(render, messages, prompt)]
        checks += [(len(messages) - 1, "reasoning_content")] * bool(messages[-1].extras.get("reasoning_content"))
        for index, name in checks:
            bare = replace(messages[index], extras={k: v for k, v in messages[index].extras.items() if k != name})
            if try_render(render, [*messages[:index], bare, *messages[index + 1 :]], prompt) == text:
                raise left_out(f"the {name} of message {index + 1}")
        return RenderedChat(text, [], form) if prompt else self._with_answers(render, messages, text, form, only_last)

    def _with_answers(
        self, render: Render, messages: Sequence[Message], text: str, form: ContentForm, only_last: bool
    ) -> RenderedChat:
        """Find the answers of a row that fits no outline, as when the template parses reasoning out of its text."""
        answers = (self.finder.find_last if only_last else self.finder.find)(render, messages, text)
        places = [index for index, message in enumerate(messages) if message.role == "assistant"]
        written = {index: text[start:end] for index, (start, end, _) in zip(places, answers, strict=True)}
        last = written.pop(len(messages) - 1, None)
        if last is not None and any(thought not in last for thought, _ in _inline_reasoning(messages[-1])):
            raise left_out("the last answer's reasoning")
        dropped = [index for index, words in written.items() if _lacks_reasoning(messages[index], words)]
        return RenderedChat(text, answers, form, dropped)


def has_reasoning(message: Message) -> bool:
    return bool(message.extras.get("reasoning_content")) or any(thought for thought, _ in _inline_reasoning(message))


def _inline_reasoning(message: Message) -> list[tuple[str, str]]:
    """Split each text that has reasoning in it into the reasoning and the words that follow."""
    halves = [part.partition("</think>") for part in message.parts if isinstance(part, str) and "</think>" in part]
    return [(before.rpartition("<think>")[2].strip(), words) for before, _, words in halves]


def _lacks_reasoning(message: Message, written: str) -> bool:
    thoughts = _inline_reasoning(message)
    if apart := message.extras.get("reasoning_content"):
        thoughts.append((apart.strip(), "".join(part for part in message.parts if isinstance(part, str))))
    return any(thought and written.count(thought) <= words.count(thought) for thought, words in thoughts)


def _calls_in_doubt(render: Render, messages: Sequence[Message], prompt: bool) -> list[int]:
    """Rename every called tool and render once, to find the messages whose calls the template may leave out."""
    callers = [index for index, message in enumerate(messages) if message.extras.get("tool_calls")]
    if len(callers) < 2:
        return callers
    renamed = list(messages)
    for index in callers:
        calls = [
            {**c, "function": {**c.get("function", {}), "name": f"@@{index}@@"}}
            for c in messages[index].extras["tool_calls"]
        ]
        renamed[index] = replace(messages[index], extras={**messages[index].extras, "tool_calls": calls})
    written = set(SLOT.findall(try_render(render, renamed, prompt) or ""))
    return [index for index in callers if str(index) not in written]


def _gaps_between(pieces: list[str], text: str) -> list[Span] | None:
    """Return what lies between the pieces, if `text` starts with the first, has each in turn and ends with the last."""
    if not (text.startswith(pieces[0]) and text.endswith(pieces[-1])):
        return None
    gaps, done = [], len(pieces[0])
    for piece in pieces[1:-1]:
        if (start := text.find(piece, done)) < 0:
            return None
        gaps.append((done, start))
        done = start + len(piece)
    return [*gaps, (done, len(text) - len(pieces[-1]))]
