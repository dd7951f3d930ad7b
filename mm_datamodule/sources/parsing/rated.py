"""Reading a row of rated answers as a list of turns for each answer, in which only that answer is trained on.

{"prompt": ..., "completions": [...], "rewards": [...]}
{"prompt": ..., "completion": ..., "label": true}          TRL
{"messages": [messages], "label": false}                   ms-swift, and LLaMA-Factory with its kto_tag
"""

import math
from contextlib import suppress
from numbers import Real
from typing import Any

from mm_datamodule.errors import BadSampleError
from mm_datamodule.sources.dialects import read_turns
from mm_datamodule.sources.dialects.turns import ReadOptions, Turn
from mm_datamodule.sources.fields.tracked_row import TrackedRow
from mm_datamodule.sources.fields.values import as_flag, describe
from mm_datamodule.sources.parsing.pairs import (
    SFT,
    Side,
    before_last_answer,
    has_media,
    read_answer,
    read_prompt,
    row_of_side,
    trained_after,
)
from mm_datamodule.types.class_label import class_name
from mm_datamodule.types.text import counted

UNRATED = (
    'it has no reward, which objective="rated" needs. Give it `rewards`, or a `label` of true or false, or name that '
    f"column, as in `columns: {{rewards: scores}}`. {SFT}"
)


def read_rated(row: TrackedRow, options: ReadOptions) -> list[Side]:
    rewards = _take_rewards(row)
    if (completions := row.take_meaning("completions")) is None:
        turns = read_turns(row, options, has_media=has_media(row)) or []
        start = before_last_answer(turns)
        prompt, answers = turns[:start], [turns[start:]]
    elif isinstance(completions, list | tuple):
        prompt, answers = read_prompt(row, options), [read_answer(one, row, options) for one in completions]
    else:
        raise BadSampleError(f"its completions are {describe(completions)}, not a list of answers.")
    if len(answers) != len(rewards):
        raise BadSampleError(
            f"it has {counted(len(answers), 'answer')} and {counted(len(rewards), 'reward')}. List the answers in "
            "`completions`, and give each one reward."
        )
    if not prompt and has_media(row):  # as with captions, the media ask
        prompt = [Turn("user", [""] if "question" in row.meanings else [])]
    if not prompt or prompt[-1].role == "assistant":
        raise BadSampleError(
            "it has no prompt that its answers could follow. End the prompt with the user's message, or name its "
            "column, as in `columns: {prompt: that_name}`."
        )
    sides = []
    for number, (answer, reward) in enumerate(zip(answers, rewards, strict=True), 1):
        turns = trained_after(len(prompt), prompt + answer, f"its answer {number} is empty.")
        sides.append(Side(row_of_side(row, {}), turns, f"in its answer {number}, ", reward))
    return sides


def pass_over_rewards(row: TrackedRow) -> None:
    """Leave out what only training needs, so that the row can serve as a prompt."""
    for meaning in ("completions", "rewards", "rating", *(() if row.has_choices else ("label",))):
        for column in row.meanings.get(meaning, ()):
            row.pop(column, None)


def _take_rewards(row: TrackedRow) -> list[float]:
    """The column leaves the row, or a false rating would be refused later as an answer to avoid."""
    if column := row.column("rewards"):
        stored = row.pop(column)
        return [_as_reward(one, column) for one in (stored if isinstance(stored, list | tuple) else [stored])]
    if not (column := row.column("rating") or row.column("label")):
        raise BadSampleError(UNRATED)
    if (flag := as_flag(stored := class_name(row.pop(column)))) is None:
        raise BadSampleError(
            f"its {column} is {describe(stored)}, not true or false. If that is the reward, set "
            f"`columns: {{rewards: {column}}}`."
        )
    return [float(flag)]


def _as_reward(stored: Any, column: str) -> float:
    value = class_name(stored)
    if (flag := as_flag(value)) is not None:
        return float(flag)
    with suppress(ValueError, OverflowError):
        if isinstance(value, Real | str) and math.isfinite(reward := float(value)):
            return reward
    raise BadSampleError(f"its {column} has {describe(value)}, and a reward must be a finite number.")
