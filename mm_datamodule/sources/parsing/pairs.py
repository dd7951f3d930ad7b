"""Reading a preference row as two lists of turns, in which only what follows the common prompt is trained on.

A side is stored as its answer alone, which follows the row's prompt, or as a whole conversation:

    {"prompt": ..., "chosen": ..., "rejected": ...}       TRL, and LLaMA-Factory with its usual prompt columns
    {"chosen": [messages], "rejected": [messages]}        TRL; LLaMA-Factory's chosen_messages and rejected_messages
    {"messages": [messages], "rejected_response": ...}    ms-swift, also with rejected_messages or rejected_images
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import takewhile
from operator import eq
from typing import Any, NamedTuple

from mm_datamodule.errors import BadSampleError
from mm_datamodule.sources.dialects import read_turns
from mm_datamodule.sources.dialects.chat import read_messages
from mm_datamodule.sources.dialects.question_answer import read_column, read_question_answer
from mm_datamodule.sources.dialects.turns import ReadOptions, Turn
from mm_datamodule.sources.fields.tracked_row import TrackedRow
from mm_datamodule.sources.fields.training_columns import side_columns
from mm_datamodule.sources.fields.values import is_missing
from mm_datamodule.sources.fields.vocabulary import KIND_OF_COLUMN, MEDIA_COLUMNS, numbered_column

_ANSWERS = ("answer", "choice", "label", "tool_calls", "caption")
SFT = 'To train on single answers, set objective="sft".'
_NO_ANSWER = "its {} side has no answer after the prompt that both sides have in common."
UNPAIRED = f'it has no chosen and rejected answer, which objective="preference" needs. {SFT}'


class Side(NamedTuple):
    row: TrackedRow  # with the side's own media, tools and the like under their usual names
    turns: list[Turn]
    where: str  # what an error in it begins with
    reward: float | None = None


def read_sides(row: TrackedRow, options: ReadOptions) -> tuple[Side, Side]:
    """Return the chosen side and the rejected one."""
    chosen_columns, rejected_columns = side_columns(row, "chosen"), side_columns(row, "rejected")
    if not rejected_columns or (
        "answer" in chosen_columns and "answer" not in rejected_columns and not has_media(rejected_columns)
    ):
        for name in ("output", "response", "answer", "completion"):  # as LLaMA-Factory once kept its pairs
            if isinstance(row.get(name), list) and [type(one) for one in row[name]] == [str, str]:
                raise BadSampleError(
                    f"its {name} is a list of two answers. If the first is the better one, set "
                    f"`columns: {{chosen: {name}.0, rejected: {name}.1}}`."
                )
        raise BadSampleError(
            f'it has no rejected answer, which objective="preference" needs. {SFT}' if chosen_columns else UNPAIRED
        )
    row.read.update(chosen_columns.values(), rejected_columns.values())
    chosen, rejected = (
        read_answer(row[columns["answer"]], row, options) if "answer" in columns else None
        for columns in (chosen_columns, rejected_columns)
    )
    if chosen is None:
        first, second, prompt = _beside_a_conversation(rejected, row, options)
    else:
        with_media = has_media(row) or has_media(chosen_columns)
        first, second, prompt = _after_the_prompt(chosen, rejected or chosen, row, options, with_media)
    return (
        Side(row_of_side(row, chosen_columns), trained_after(prompt, first, _NO_ANSWER.format("chosen")), ""),
        Side(
            row_of_side(row, rejected_columns),
            trained_after(prompt, second, _NO_ANSWER.format("rejected")),
            "on its rejected side, ",
        ),
    )


def read_answer(value: Any, row: TrackedRow, options: ReadOptions) -> list[Turn]:
    if isinstance(value, Mapping):
        return read_messages(value, row, options)
    return read_column("assistant", value, row, options)


def _beside_a_conversation(
    rejected: list[Turn] | None, row: TrackedRow, options: ReadOptions
) -> tuple[list[Turn], list[Turn], int]:
    """Return both sides and the prompt's length, for a row whose own conversation is the chosen side."""
    chosen = read_turns(row, options, has_media=has_media(row)) or []
    if not chosen or chosen[-1].is_empty() or chosen[0].plain:
        raise BadSampleError(f'it has no chosen answer, which objective="preference" needs. {SFT}')
    if rejected and _is_whole(rejected):
        return chosen, rejected, _common_prompt(chosen, rejected)
    prompt = before_last_answer(chosen)
    return chosen, chosen[:prompt] + rejected if rejected else chosen, prompt


def _after_the_prompt(
    chosen: list[Turn], rejected: list[Turn], row: TrackedRow, options: ReadOptions, with_media: bool
) -> tuple[list[Turn], list[Turn], int]:
    """Return both sides and the prompt's length, for a row that has a column for each side."""
    read_so_far = set(row.read)
    prompt = read_prompt(row, options)
    if _is_whole(chosen) and _is_whole(rejected):
        said = {_content(turn) for turn in chosen}
        if all(_content(turn) in said for turn in prompt):  # the sides repeat it
            prompt = []
        elif prompt[-1].role == "user":  # it cannot come before another question, so it is listed as unread
            prompt, row.read = [], read_so_far
        return prompt + chosen, prompt + rejected, len(prompt) + _common_prompt(chosen, rejected)
    if _is_whole(chosen) or _is_whole(rejected):
        first, second = (side if _is_whole(side) else prompt + side for side in (chosen, rejected))
        return first, second, _common_prompt(first, second)
    if prompt and prompt[-1].role == "assistant":
        answered = before_last_answer(prompt)
        if list(map(_content, prompt[answered:])) != list(map(_content, chosen)):
            raise BadSampleError(
                "its prompt ends with an answer, so the chosen and rejected ones cannot follow it. End the prompt "
                "with the user's message."
            )
        prompt = prompt[:answered]
    if not prompt and not with_media:
        return *_split_texts(chosen, rejected), 1
    prompt = prompt or [Turn("user", [""] if "question" in row.meanings else [])]  # as with captions, the media ask
    return prompt + chosen, prompt + rejected, len(prompt)


def read_prompt(row: TrackedRow, options: ReadOptions) -> list[Turn]:
    """Read the row's usual columns. A reference answer among them is none of those compared, and stays unread."""
    answers = [column for meaning in _ANSWERS for column in row.meanings.get(meaning, ())]
    references = {column: row.pop(column) for column in (*answers, "text") if column in row}
    turns = read_turns(row, options, has_media=False)
    if turns is None and not is_missing(row.get("input")):
        turns = read_question_answer(row, options)
    row.update(references)
    return [turn for turn in turns or () if not turn.is_empty() or turn.media]


def _split_texts(chosen: list[Turn], rejected: list[Turn]) -> tuple[list[Turn], list[Turn]]:
    """Split two whole texts where they part. They are documents, since no roles can be told in them."""
    texts = ["".join(text for turn in side for text in turn.texts()) for side in (chosen, rejected)]
    prompt = texts[0][: _alike(*texts)].removesuffix(" ")  # a word's token begins with its space
    if len(chosen) > 1 or len(rejected) > 1 or not prompt.strip():
        raise BadSampleError(
            "it has no prompt, and its two sides do not begin with one. Name its column, as in "
            "`columns: {prompt: that_name}`."
        )
    first, second = (
        [Turn("assistant", [part], plain=True) for part in (prompt, text[len(prompt) :])] for text in texts
    )
    return first, second


def has_media(columns: Mapping[str, Any]) -> bool:
    return any((name in KIND_OF_COLUMN or numbered_column(name)) and not is_missing(columns[name]) for name in columns)


def _is_whole(turns: list[Turn]) -> bool:
    return bool(turns) and turns[0].role in ("system", "user")


def _content(turn: Turn) -> tuple[str, ...]:
    """Media are left out, so that sides that differ only in an image still have their earlier answers in common."""
    return turn.role, "".join(turn.texts()), repr(sorted(turn.extras.items()))


def _alike(one: Iterable[object], other: Iterable[object]) -> int:
    """Return how many entries both begin with."""
    return sum(takewhile(bool, map(eq, one, other)))


def _common_prompt(chosen: list[Turn], rejected: list[Turn]) -> int:
    common = _alike(map(_content, chosen), map(_content, rejected))
    return before_last_answer(chosen) if common == len(chosen) == len(rejected) else common


def before_last_answer(turns: list[Turn]) -> int:
    return max((number for number, turn in enumerate(turns, 1) if turn.role != "assistant"), default=0)


def trained_after(prompt: int, turns: list[Turn], if_empty: str) -> list[Turn]:
    """Return copies, since the sides have turns in common and each puts its own media into them."""
    answers = [turn for turn in turns[prompt:] if turn.role == "assistant" and (turn.plain or not turn.is_empty())]
    if not answers:
        raise BadSampleError(if_empty)
    if any(turn.weight != 1 for turn in answers):
        raise BadSampleError(
            "a message has a weight, and only a whole pair or a whole rated row can have one. Give the row a "
            "loss_weight instead, or drop the message's key, as in `ignore: [message.weight]`."
        )
    return [
        replace(turn, parts=list(turn.parts), loss=turn.loss and number >= prompt) for number, turn in enumerate(turns)
    ]


def row_of_side(row: TrackedRow, columns: Mapping[str, str]) -> TrackedRow:
    values = dict(row)
    for name, column in columns.items():
        if name != "answer":
            for replaced in MEDIA_COLUMNS[KIND_OF_COLUMN[name]] if name in KIND_OF_COLUMN else ():
                values.pop(replaced, None)
            values[name] = row[column]
    side = TrackedRow(values, row.ignore, row.named)
    side.read, side.notices, side.has_messages = set(row.read), row.notices, row.has_messages
    return side
