"""Gives answers an end where the chat template writes none. Without one, a model never learns to stop."""

import re
from collections.abc import Mapping, Sequence

from mm_datamodule.encoding.text.prepared import PreparedText
from mm_datamodule.encoding.text.tokens import Span, any_of
from mm_datamodule.types.conversation import Message


class AnswerEnds:
    """Writes a stop token after each answer that has none, and labels it if the answer is trained on.

        LLaVA-1.5   USER: Hi ASSISTANT: Hello USER: …      the EOS is put after "Hello"
        GLM         <|user|>Hi<|assistant|>Hello<|user|>…  `<|user|>` stops generation, so it is labelled

    `stops` are the tokens at which generation ends, and `followers` has the token that opens each role's turn.
    """

    def __init__(self, stops: Sequence[str], followers: Mapping[str, str]) -> None:
        self._stops = tuple(stops)
        self._following_stop = re.compile(rf"\s*(?:{any_of(stops).pattern})")
        self._ends = {role: followers[role] if followers.get(role) in stops else stops[0] for role in ("user", "tool")}
        self.changes_history = followers.get("user") not in stops  # or else only a final answer lacks its end

    def add(self, written: PreparedText, answers: Sequence[tuple[Message, Span]]) -> PreparedText:
        text, changes, trained = written.text, [], []
        for message, (start, end) in answers:
            if text.endswith(self._stops, start, end):  # the row spells its own
                continue
            if found := self._following_stop.match(text, end):
                changes.append((found.span(), found[0]))
            else:
                changes.append(((end, end), self._ends["tool" if message.extras.get("tool_calls") else "user"]))
            trained.append(message.loss)
        return written.with_ends(changes, trained) if changes else written
