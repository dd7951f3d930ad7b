"""Rows that hold questions and answers in columns: The Cauldron, Alpaca and its like, and captions."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from mm_datamodule.errors import BadSampleError
from mm_datamodule.sources.dialects.chat import read_messages
from mm_datamodule.sources.dialects.documents import is_list_of_texts, read_parallel_lists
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
)
from mm_datamodule.sources.fields.vocabulary import TAG
from mm_datamodule.types.conversation import Role

_QUESTIONS = ("instruction", "prompt", "question", "query")
_ANSWERS = ("output", "response", "completion", "answer")
ANSWER_COLUMNS = (*_ANSWERS, "solution", "answers", "target", "reasoning_content")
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
            name = next((name for name in row if row[name] is value and name not in options.named_columns), "NAME")
            ours = "source" if role == "user" else "target"
            raise BadSampleError(
                f"{what} is a list of {len(value)}. Choose one, as in `columns: {{{ours}: {name}.0}}`."
            )
        value = value[0]
    return [Turn(role, [as_text(value, what)])]


def _exchange(question: Any, answer: Any, row: TrackedRow, options: ReadOptions) -> list[Turn]:
    return read_column("user", question, row, options) + read_column("assistant", answer, row, options)


def _pick(row: TrackedRow, columns: Sequence[str], options: ReadOptions) -> str | None:
    """Return the column to read, of several that mean the same."""
    named = [column for column in columns if column in options.named_columns] if options.named_columns else ()
    return first_key(row, named or columns)


def _commonest(answers: Any, column: str) -> Any:
    """Choose among several people's answers, as in VQA. Any other value comes back as it is."""
    if type(answers) is str:
        return answers
    is_for_votes = column == "answers"
    if isinstance(answers, Mapping):  # SQuAD's, and Hugging Face's way to store a list of objects
        inner = first_of(answers, _VOTE_KEYS)
        is_for_votes = is_for_votes or isinstance(inner, list)
        answers = inner if is_for_votes and inner else answers
    if not isinstance(answers, list):
        return answers
    if not is_for_votes and len(answers) == 1 and not isinstance(answers[0], Mapping):
        return answers
    if any(isinstance(one, Mapping) and first_key(one, ("role", "from")) for one in answers):
        return answers
    votes = [first_of(one, _VOTE_KEYS) if isinstance(one, Mapping) else one for one in answers]
    counts = Counter(as_text(vote, "an answer") for vote in votes if not is_missing(vote))
    # Under another name, a list in which nothing repeats may be one answer in several pieces.
    if not counts or not (is_for_votes or max(counts.values()) > 1):
        return answers
    return counts.most_common(1)[0][0]


def _history(row: TrackedRow, options: ReadOptions) -> list[Any]:
    history = from_json_text(row.take(("history",)) or [], options.limits, "the history")
    if not isinstance(history, list) or not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in history):
        raise BadSampleError(f"the history is {describe(history)}, not a list of [question, answer] pairs.")
    return history


def _read_question_answer(row: TrackedRow, options: ReadOptions) -> list[Turn]:
    """A row's own "source" only says where it came from, so that and "target" are read only if `columns` names them."""
    named = options.named_columns
    history = _history(row, options) if "history" in row else []
    asked = "source" if "source" in named else _pick(row, (*_QUESTIONS, "problem"), options)
    question = row.take((asked or "",))
    if (asked != "source" or "input" in named) and (addition := row.take(("input",))) is not None:
        addition = as_text(addition, "the input")
        question = addition if question is None else f"{as_text(question, 'the question')}\n{addition}"
    if question is None and asked == "source":
        raise BadSampleError("the question, which `columns` names as source, is empty.")
    if question is None and "target" not in named and row.keys().isdisjoint(_QUESTIONS):
        raise BadSampleError(f"the row has an answer but no question among {list(row)[:20]}. Name it with `columns`.")
    if not named and ("choices" in row or "options" in row or "context" in row):
        _check_nothing_is_left_out(row)
    # Beside a problem, `answer` is only the result that its solution ends with.
    columns = (*_ANSWERS[:-1], "solution", "answer") if asked == "problem" else (*_ANSWERS, "solution")
    answered = "target" if "target" in named else _pick(row, (*columns, "answers"), options) or ""
    exchanges = [*history, (question, _commonest(row.take((answered,)), answered))]
    turns = [turn for question, answer in exchanges for turn in _exchange(question, answer, row, options)]
    if turns and turns[-1].role == "assistant" and (reasoning := row.take(("reasoning_content",))) is not None:
        turns[-1].extras.setdefault("reasoning_content", as_text(reasoning, "the reasoning"))
    return turns


def _check_nothing_is_left_out(row: TrackedRow) -> None:
    confirm = "confirm the columns to read, as in `columns: {source: question, target: answer}`"
    if column := first_key(row, ("choices", "options")):
        raise BadSampleError(
            f"the row has choices, which would be left out. Write them into the question, set `ignore: [{column}]`, "
            f"or {confirm}."
        )
    if first_key(row, ("context",)):
        raise BadSampleError(
            "the row has a context, which would be left out. Add it to the question with `columns: {input: context}`, "
            f"set `ignore: [context]`, or {confirm}."
        )


def _read_texts(row: TrackedRow, options: ReadOptions) -> list[Turn]:
    if row["texts"] and is_list_of_texts(row["texts"]):
        return read_parallel_lists(row, options)
    turns = []
    for pair in as_records(row.take(("texts",)) or [], options.limits, "texts"):
        if "user" not in pair and "assistant" not in pair:
            raise BadSampleError(f"an entry of texts has no 'user' and 'assistant', only {list(pair)}.")
        turns += _exchange(pair.get("user"), pair.get("assistant"), row, options)
        others = row.without_ignored(pair, "texts")
        check_keys(others, [key for key in others if key not in ("user", "assistant")], "texts", row)
    return turns


def _read_caption(row: TrackedRow, options: ReadOptions) -> list[Turn]:
    """The media are the question, with the dataset's prefix and suffix as its words."""
    return _exchange(None, row.take(("caption",)), row, options)


def read_text_as_caption(row: TrackedRow, options: ReadOptions) -> list[Turn]:
    if isinstance(row["text"], str) and (tag := TAG.search(row["text"])) and f"</{tag[1]}>" not in row["text"]:
        raise BadSampleError(
            f"the text has the tag {tag[0]}, but media cannot be placed within plain text. Give the row messages, or "
            "set `columns: {caption: text}` to keep the tag as text."
        )
    return _exchange(None, row.take(("text",)), row, options)


SOURCE_TARGET = Dialect(key_columns=("source", "target"), read=_read_question_answer)
CAULDRON = Dialect(key_columns=("texts",), read=_read_texts)
QUESTION_ANSWER = Dialect(
    key_columns=_QUESTIONS + _ANSWERS,
    other_columns=("input", "history", "solution", "answers", "reasoning_content"),
    read=_read_question_answer,
)
PROBLEM = Dialect(key_columns=("problem",), read=_read_question_answer)
CAPTION = Dialect(key_columns=("caption",), read=_read_caption)
