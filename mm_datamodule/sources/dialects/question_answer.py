"""Rows that hold questions and answers in columns: The Cauldron, Alpaca and its like, and captions."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from mm_datamodule.errors import BadSampleError
from mm_datamodule.sources.dialects.chat import read_messages
from mm_datamodule.sources.dialects.documents import is_list_of_texts, read_parallel_lists
from mm_datamodule.sources.dialects.message_keys import read_tool_calls
from mm_datamodule.sources.dialects.turns import Dialect, ReadOptions, Turn
from mm_datamodule.sources.fields.tracked_row import TrackedRow
from mm_datamodule.sources.fields.unread import check_keys
from mm_datamodule.sources.fields.values import (
    as_records,
    as_text,
    describe,
    first_key,
    first_of,
    from_json_text,
    is_missing,
    is_within,
    texts_in,
)
from mm_datamodule.sources.fields.vocabulary import TAG
from mm_datamodule.types.conversation import Role

_VOTE_KEYS = ("answer", "text")


def read_column(role: Role, value: Any, row: TrackedRow, options: ReadOptions) -> list[Turn]:
    """Read a column that holds text, or a list of messages as TRL's prompts and completions do."""
    if type(value) is str:
        return [Turn(role, [value])]
    what = "the question" if role == "user" else "the answer"
    if isinstance(value, list) and value:
        if isinstance(value[0], Mapping):
            return read_messages(value, row, options)
        if len(value) > 1:
            name = next((name for name in row if row[name] is value and name not in row.named), "NAME")
            ours = "source" if role == "user" else "target"
            raise BadSampleError(
                f"{what} is a list of {len(value)}. Choose one, as in `columns: {{{ours}: {name}.0}}`."
            )
        value = value[0]
    return [Turn(role, [as_text(value, what) if role == "user" else answer_text(value)])]


def _exchange(question: Any, answer: Any, row: TrackedRow, options: ReadOptions) -> list[Turn]:
    return read_column("user", question, row, options) + read_column("assistant", answer, row, options)


def answer_column(row: TrackedRow) -> str | None:
    column = row.column("answer")
    # Beside a problem, `answer` is only the result that its solution ends with.
    if "problem" in row and column == "answer" and "solution" in row.meanings["answer"]:
        return first_key(row, ("solution", column))
    return (row.column("choice") or row.column("label")) if column is None and row.has_choices else column


def answer_text(value: Any) -> str:
    """Return an answer that is no message as text."""
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    return str(value).lower() if isinstance(value, bool) else as_text(value, "the answer")


def by_votes(answers: Any, column: str) -> list[Any]:
    """List several people's answers, as in VQA, from the commonest down. Any other value is the one entry."""
    if type(answers) is str:
        return [answers]
    is_for_votes = column == "answers"
    if isinstance(answers, Mapping):  # SQuAD's, and Hugging Face's way to store a list of objects
        inner = first_of(answers, _VOTE_KEYS)
        is_for_votes = is_for_votes or isinstance(inner, list)
        answers = inner if is_for_votes and inner else answers
    if not isinstance(answers, list):
        return [answers]
    if not is_for_votes and len(answers) == 1 and not isinstance(answers[0], Mapping):
        return [answers]
    if any(isinstance(one, Mapping) and first_key(one, ("role", "from")) for one in answers):
        return [answers]
    votes = [first_of(one, _VOTE_KEYS) if isinstance(one, Mapping) else one for one in answers]
    counts = Counter(as_text(vote, "an answer") for vote in votes if not is_missing(vote))
    # Under another name, a list in which nothing repeats may be one answer in several pieces.
    if not counts or not (is_for_votes or max(counts.values()) > 1):
        return [answers]
    return [answer for answer, _ in counts.most_common()]


def _history(row: TrackedRow, options: ReadOptions) -> list[Turn]:
    history = from_json_text(row.take_meaning("history") or [], options.limits, "the history")
    if not isinstance(history, list) or not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in history):
        raise BadSampleError(f"the history is {describe(history)}, not a list of [question, answer] pairs.")
    return [turn for question, answer in history for turn in _exchange(question, answer, row, options)]


def _question_column(row: TrackedRow) -> str | None:
    """An instruction is the question, unless another column holds one. `add_columns` then puts it in front."""
    question, instruction = row.column("question"), row.column("instruction")
    if row.named and (row.is_named("question") or row.is_named("instruction")):
        return question if row.is_named("question") else instruction
    if question is None or instruction is None:
        return question or instruction
    # A prompt that repeats the instruction may be the whole sample in some template, with the answer in it.
    is_repeat = not isinstance(row[instruction], str) or is_within(row[instruction], texts_in(row[question]))
    return instruction if is_repeat else question


def read_question_answer(row: TrackedRow, options: ReadOptions) -> list[Turn]:
    turns = _history(row, options) if "history" in row.meanings else []
    question = row.take((_question_column(row) or "",))
    if ("source" not in row.named or "input" in row.named) and (addition := row.take_meaning("input")) is not None:
        addition = as_text(addition, "the input")
        question = addition if question is None else f"{as_text(question, 'the question')}\n{addition}"
    if question is None and "source" in row.named:
        raise BadSampleError("the question, which `columns` names as source, is empty.")
    if question is not None or "question" in row.meanings or "instruction" in row.meanings:
        turns += read_column("user", question, row, options)
    elif "target" in row.named:
        turns.append(Turn("user", []))
    else:
        raise BadSampleError(f"the row has an answer but no question among {list(row)[:20]}. Name it with `columns`.")
    answered = answer_column(row) or ""
    turns += read_column("assistant", by_votes(row.take((answered,)), answered)[0], row, options)
    if "tool_calls" in row.meanings and "tool_calls" not in turns[-1].extras and row.column("tool_calls"):
        turns[-1].extras["tool_calls"] = read_tool_calls(row.take_meaning("tool_calls"), options.limits)
    return turns


def _read_texts(row: TrackedRow, options: ReadOptions) -> list[Turn]:
    texts = row.take_meaning("texts") or []
    if texts and is_list_of_texts(texts):
        return read_parallel_lists(texts, row)
    turns, row.has_messages = [], True
    for pair in as_records(texts, options.limits, "texts"):
        if "user" not in pair and "assistant" not in pair:
            raise BadSampleError(f"an entry of texts has no 'user' and 'assistant', only {list(pair)}.")
        turns += _exchange(pair.get("user"), pair.get("assistant"), row, options)
        others = row.without_ignored(pair, "texts")
        check_keys(others, [key for key in others if key not in ("user", "assistant")], "texts", row)
    return turns


def _read_caption(row: TrackedRow, options: ReadOptions) -> list[Turn]:
    """The media are the question, with the dataset's prefix and suffix as its words."""
    return [Turn("user", []), *read_column("assistant", row.take_meaning("caption"), row, options)]


def read_text_as_caption(row: TrackedRow, options: ReadOptions) -> list[Turn]:
    if isinstance(row["text"], str) and (tag := TAG.search(row["text"])) and f"</{tag[1]}>" not in row["text"]:
        raise BadSampleError(
            f"the text has the tag {tag[0]}, but media cannot be placed within plain text. Give the row messages, or "
            "set `columns: {caption: text}` to keep the tag as text."
        )
    return [Turn("user", []), *read_column("assistant", row.take(("text",)), row, options)]


CAULDRON = Dialect(meanings=("texts",), read=_read_texts)
QUESTION_ANSWER = Dialect(meanings=("instruction", "question", "answer"), read=read_question_answer)
CAPTION = Dialect(meanings=("caption",), read=_read_caption)
