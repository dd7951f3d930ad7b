"""The columns that add to the turns of any dialect: system prompt, instruction, passages, choices, reasoning.

A question is written in this order, and a text that it already holds is not written again:

    instruction

    passages

    question
    A. first choice
    B. second choice
"""

import re
from typing import Any

from mm_datamodule.errors import AmbiguousRowError, BadSampleError
from mm_datamodule.mixture.spec import DatasetSpec
from mm_datamodule.sources.dialects.apis import system_text
from mm_datamodule.sources.dialects.question_answer import answer_column
from mm_datamodule.sources.dialects.turns import Turn
from mm_datamodule.sources.fields.meanings import BY_TEXT, COUNTINGS, FROM_0, FROM_1
from mm_datamodule.sources.fields.media_values import media_in
from mm_datamodule.sources.fields.tracked_row import TrackedRow
from mm_datamodule.sources.fields.values import in_yaml, is_within, texts_in
from mm_datamodule.sources.fields.vocabulary import TAG
from mm_datamodule.sources.parsing.choices import are_written_in, as_lines, as_whole_number, read_choices, readings
from mm_datamodule.sources.parsing.whole_dataset import WholeDataset
from mm_datamodule.types.class_label import ClassLabel

_ADDED = frozenset({"system", "passage", "choices", "option", "reasoning"})

_EFFORTS = ("on", "off", "true", "false", "none", "minimal", "low", "medium", "high")  # these say how much to reason
_OPENING_TAGS = re.compile(rf"(?:{TAG.pattern}\s*)*")


def add_columns(turns: list[Turn], row: TrackedRow, spec: DatasetSpec, dataset: WholeDataset) -> None:
    has_two_prompts = "instruction" in row.meanings and "question" in row.meanings
    if not (spec.system_prompt or has_two_prompts) and _ADDED.isdisjoint(row.meanings):
        return
    _add_system_prompt(turns, row, spec.system_prompt)
    questions = [turn for turn in turns if turn.role == "user"]
    if questions and (has_two_prompts or "passage" in row.meanings):
        passages = [text for column in row.meanings.get("passage", ()) for text in _take_texts(row, column)]
        _add_before(questions[0], _instruction(row) + passages, turns)
    if questions and (choices := _choices(row, spec)):
        if not are_written_in("".join(questions[-1].texts()), choices):
            questions[-1].parts.append("\n" * any(questions[-1].texts()) + as_lines(choices))
        if spec.reads == "answers" and not row.has_messages and turns[-1].role == "assistant":
            _answer_by_letter(turns, choices, row, dataset)
    if "reasoning" in row.meanings and spec.reads == "answers" and turns[-1].role == "assistant":
        _add_reasoning(turns[-1], row)


def _add_system_prompt(turns: list[Turn], row: TrackedRow, default: str | None) -> None:
    if turns[0].role != "system" and (system := system_text(row.take_meaning("system")) or default):
        turns.insert(0, Turn("system", [system]))


def _instruction(row: TrackedRow) -> list[str]:
    """Return an instruction that stands beside the question. Beside one that `columns` names, it must be named too."""
    column, asked = row.column("instruction"), row.column("question")
    if row.has_messages or not column or not isinstance(row[column], str):
        return []
    if asked not in row.read or (asked in row.named and column not in row.named):
        return []
    return [row.take((column,))]


def _take_texts(row: TrackedRow, column: str) -> list[str]:
    """Read a text or a list of texts. The texts within any other structure are read if `columns` names it."""
    value = row.get(column)
    is_text = all(isinstance(entry, str) for entry in (value if isinstance(value, list) else [value]))
    if column not in row.named and (not is_text or any(media_in(value))):
        return []
    row.read.add(column)
    return texts_in(value)


def _add_before(question: Turn, texts: list[str], turns: list[Turn]) -> None:
    """Put the texts that no prompt holds before the question's words, and after any media that open it."""
    prompts = [text for turn in turns if turn.role != "assistant" for text in turn.texts()]
    if not (new := [text.strip() for text in dict.fromkeys(texts) if not is_within(text, prompts)]):
        return
    for at, part in enumerate(question.parts):
        if isinstance(part, str) and (tags := _OPENING_TAGS.match(part)) and tags.end() < len(part):
            question.parts[at] = tags[0] + "\n\n".join([*new, part[tags.end() :]])
            return
    question.parts.append("\n\n".join(new))


def _choices(row: TrackedRow, spec: DatasetSpec) -> dict[str, str]:
    """Messages may leave the options out on purpose, so beside them the options are read only if `columns` says so."""
    columns = row.meanings.get("choices", ()) + row.meanings.get("option", ())
    if not columns or (row.has_messages and row.named.isdisjoint(columns)):
        return {}
    return read_choices(row, spec.limits)


def _answer_by_letter(turns: list[Turn], choices: dict[str, str], row: TrackedRow, dataset: WholeDataset) -> None:
    """Replace an answer that is an option's number with that option's letter. Any other answer stays as it is."""
    column, answer = answer_column(row), "".join(turns[-1].texts())
    if column is None or answer in choices:
        return
    stored: Any = row[column]
    if isinstance(stored, ClassLabel) and answer.upper() not in choices and answer not in choices.values():
        answer, column = str(int(stored)), FROM_0
    if (number := as_whole_number(answer)) is None:
        is_a_choice = "" in choices or answer.lower() in choices or answer in choices.values()
        if re.fullmatch("[A-Z]", answer) and not is_a_choice:
            raise BadSampleError(f"its answer is {answer}, and its choices are only {', '.join(choices)}.")
        return
    possible = readings(answer, choices)
    if not possible and number == -1:  # as test sets say that there is no answer
        turns.pop()
    elif possible or "" not in choices or answer not in choices[""]:
        turns[-1].parts = [_only_reading(possible, answer, column, dataset)]


def _only_reading(possible: dict[str, str], answer: str, column: str, dataset: WholeDataset) -> str:
    if column in COUNTINGS:
        possible = {column: possible[column]} if column in possible else {}
    if not possible:
        raise BadSampleError(f"its answer is {answer}, and that is neither one of its choices nor the number of one.")
    allowed = {possible[counting] for counting in possible if column in COUNTINGS or counting in dataset.countings}
    if len(allowed) == 1:
        return allowed.pop()
    from_0, from_1, by_text = (f"`columns: {{{key}: {in_yaml(column)}}}`" for key in (FROM_0, FROM_1, BY_TEXT))
    raise AmbiguousRowError(
        f"its {column} is {answer}, and the dataset's answers do not show which choice that means. If the first choice "
        f"is 0, set {from_0}. If it is 1, set {from_1}. If the number is a choice's own text, set {by_text}."
    )


def _add_reasoning(answer: Turn, row: TrackedRow) -> None:
    column = row.column("reasoning")
    if column and "reasoning_content" not in answer.extras and str(row[column]).lower() not in _EFFORTS:
        reasoning = "\n".join(_take_texts(row, column))
        if reasoning and not is_within(reasoning, answer.texts()):
            answer.extras["reasoning_content"] = reasoning
