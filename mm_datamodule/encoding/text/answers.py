"""Finds the answers in a rendered conversation. An answer is all that the model writes, with its end-of-turn token."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from mm_datamodule.encoding.text.template import SLOT, Render, try_render, with_slots
from mm_datamodule.encoding.text.tokens import any_of
from mm_datamodule.errors import BadSampleError
from mm_datamodule.types.conversation import Message

PROBE = with_slots([Message(role, ("",)) for role in ("user", "assistant", "user", "assistant")])
_EXCERPT = 8  # answers
_MOST_ANSWERS_WITHOUT_EXCERPTS = 500
_NOT_FOUND = (
    "the chat template rewrites earlier turns, and marks answers in no way that lets them be found for the labels. "
    "Set chat_template to one that opens and closes each answer with a special token."
)


class AnswersNotFoundError(BadSampleError):
    """The answers cannot be told apart in the whole text, though each may be found where it comes last."""


class Answer(NamedTuple):
    """Where an answer lies in a text, in characters."""

    start: int
    end: int
    as_generated: bool = True  # the text up to its end is the prompt of inference, and then what the model must write


SKIPPED = Answer(0, 0)  # one that was not looked for


class AnswerFinder:
    """Finds each answer by rendering the conversation up to it, and comparing that with the whole text.

        whole text                             <user>Hi<end><bot>Hello<end><user>Bye<end>...
        first message and generation prompt    <user>Hi<end><bot>              the answer starts here
        first two messages                     <user>Hi<end><bot>Hello<end>    and ends here

    If the template rewrites earlier turns, for example to drop their reasoning, these are not prefixes of the whole.
    Answers are then found by their opener (`<bot>`) and closer (`<end>`), which are learnt by rendering `PROBE`.
    """

    def __init__(self, render: Render, added_tokens: Iterable[str], eos: str | None) -> None:
        text = try_render(render, PROBE, False) or ""
        self._added_tokens = [token for token in added_tokens if token.strip()]
        # The tokens that mark turns. Reasoning tags belong to the answer, even if the template writes them.
        self.markers = [token for token in self._added_tokens if token in text and "think" not in token]
        self._opener = self._header_without_prompt = ""
        self.after_opener = ""  # the rest of the generation prompt, such as a tag that starts the reasoning
        self.ends_turns = True  # whether the template writes anything after an answer
        self.closers: list[str] = []
        self.followers: dict[str, str] = {}  # where nothing ends an answer, the token that opens each role's turn
        pieces = SLOT.split(text)[::2]
        if len(pieces) != len(PROBE) + 1:
            return
        _, before_answer, after_earlier, _, after_last = pieces
        if eos and eos in common_prefix(after_last, after_earlier):  # perhaps after another token
            self.closers = [eos]
        elif found := any_of(self.markers).search(after_last):
            self.closers = [found[0], *any_of(self.markers).findall(after_earlier)[:1]]
        asked, prompted = (SLOT.split(try_render(render, PROBE[:1], prompt) or "")[-1] for prompt in (False, True))
        header = before_answer.removeprefix(common_prefix(asked, before_answer))
        if asked == prompted:  # there is no generation prompt, but the header is still not for the model to write
            self._header_without_prompt = header.rstrip(" ")
            self._opener = self._header_without_prompt or before_answer.rstrip(" ")
        else:
            self._opener = common_prefix(prompted[len(before_answer) - len(header) :], header)
        if self._opener and self._opener in prompted:
            self.after_opener = prompted.rpartition(self._opener)[2]
        self.ends_turns = bool(after_last.strip())
        for role in () if self.ends_turns else ("user", "tool"):
            turns = [*PROBE[:2], replace(PROBE[2], role=role)]
            after_answer = (try_render(render, turns, False) or "").partition("@@1@@")[2]
            if found := any_of(self._added_tokens).match(after_answer.lstrip()):
                self.followers[role] = found[0]

    def find(self, render: Render, messages: Sequence[Message], text: str) -> list[Answer]:
        """Return where each assistant message lies in `text`."""
        answers = _places("assistant", messages)
        if len(answers) > 3 * _EXCERPT and (spans := self._find_in_excerpts(render, messages, text)):
            return spans
        if len(answers) > _MOST_ANSWERS_WITHOUT_EXCERPTS:
            raise BadSampleError(
                f"the conversation has {len(answers):,} answers. This chat template writes a turn differently by its "
                f"place, so at most {_MOST_ANSWERS_WITHOUT_EXCERPTS} can be labelled. Split the conversation."
            )
        return self._find_by_prefixes(render, messages, text)

    def find_last(self, render: Render, messages: Sequence[Message], text: str) -> list[Answer]:
        """Return where the last assistant message lies, after `SKIPPED` for each of the others."""
        return self._find_by_prefixes(render, messages, text, skipped=max(len(_places("assistant", messages)) - 1, 0))

    def _find_in_excerpts(self, render: Render, messages: Sequence[Message], text: str) -> list[Answer] | None:
        """Find the answers a few at a time, since rendering every prefix of a long conversation takes quadratic time.

        An excerpt is the messages before the first answer, a run of answers with all between them, and the last
        question and answer, which templates often treat differently. Each run starts with the last answer of the run
        before. If what follows that answer in the excerpt is not what follows it in `text`, we return None.
        """
        answers = _places("assistant", messages)
        question = max(_places("user", messages), default=0)
        reply = next((index for index in answers if index > question), question)
        ending = sorted({question, reply, answers[-1] - 1, answers[-1]})
        spans: list[Answer] = []
        for first in range(0, len(answers) - 1, _EXCERPT):
            run = answers[first : first + _EXCERPT + 1]
            opening = with_slots(messages[: answers[0]]) if first else messages[: answers[0]]  # it may be very long
            rest = messages[run[-1] + 1 :] if run[-1] == answers[-1] else [messages[n] for n in ending if n > run[-1]]
            excerpt = [*opening, *messages[run[0] : run[-1] + 1], *rest]
            try:
                found = self._find_by_prefixes(render, excerpt, written := render(excerpt, False))[: len(run)]
            except BadSampleError:
                return None
            here, there = (found.pop(0).end, spans[-1].end) if first else (0, 0)
            if not text.startswith(written[here : found[-1].end], there):
                return None
            spans += [Answer(start - here + there, end - here + there, exact) for start, end, exact in found]
        return spans

    def _find_by_prefixes(
        self, render: Render, messages: Sequence[Message], text: str, skipped: int = 0
    ) -> list[Answer]:
        places = _places("assistant", messages)
        openers = [found.end() for found in re.finditer(re.escape(self._opener), text)] if self._opener else []
        answers = [SKIPPED] * skipped
        for number, index in enumerate(places[skipped:], skipped):
            prompt = try_render(render, messages[:index], True)
            if prompt is not None and text.startswith(prompt):
                start = _skip(self._header_without_prompt, text, len(prompt))
            elif prompt is not None and text.startswith(opened := prompt.removesuffix(self.after_opener)):
                start = len(opened)
            elif len(openers) == len(places):
                start = _skip(self.after_opener, text, openers[number])
            elif (bare := try_render(render, _without_reasoning(messages[:index]), True)) and text.startswith(bare):
                start = len(bare)  # gpt-oss drops the reasoning of its tool calls once it has answered
            else:
                raise AnswersNotFoundError(_NOT_FOUND)
            so_far = text if index + 1 == len(messages) else try_render(render, messages[: index + 1], False)
            end = self._end(text, start, so_far or "")
            if not (answers[-1].end if answers else 0) <= start <= end:
                raise AnswersNotFoundError(_NOT_FOUND)
            as_generated = text.startswith(prompt or "") and (so_far or text).startswith(text[:end])
            answers.append(Answer(start, end, as_generated))
        return answers

    def _end(self, text: str, start: int, so_far: str) -> int:
        if len(so_far) > start and text.startswith(so_far):
            ends = [found.end() for found in any_of(self.closers).finditer(text, start, len(so_far))]
            return ends[-1] if ends else max(start, len(so_far.rstrip()))
        own_closer = filter(so_far.rstrip().endswith, self._added_tokens)  # a tool call may end with its own token
        if self.followers and not self.closers:
            found = any_of(self.followers.values()).search(text, start)
            return start + len(text[start : found.start() if found else None].rstrip())
        if found := any_of([*self.closers, *own_closer]).search(text, start):
            return found.end()
        raise AnswersNotFoundError(_NOT_FOUND)


def common_prefix(one: str, other: str) -> str:
    differences = (index for index, (mine, theirs) in enumerate(zip(one, other, strict=False)) if mine != theirs)
    return one[: next(differences, len(other))]


def _places(role: str, messages: Sequence[Message]) -> list[int]:
    return [index for index, message in enumerate(messages) if message.role == role]


def _without_reasoning(messages: Sequence[Message]) -> list[Message]:
    return [replace(message, extras={**message.extras, "reasoning_content": None}) for message in messages]


def _skip(prefix: str, text: str, start: int) -> int:
    return start + len(prefix) * text.startswith(prefix, start)
