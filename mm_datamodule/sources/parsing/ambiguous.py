"""The rule for a column that nothing has read: if it may belong in the sample, setup stops and asks.

    In any row, that is a column whose name means an input, such as `question`, and a `weight` that is a number.
    In a row that we assemble from columns, it is also any column of prose that is no bookkeeping, a list that
    may be the question's options, and a label beside a `text` that would be trained on in its place.

A column whose text is already in the sample stops nothing.
"""

import re
from collections.abc import Sequence
from functools import lru_cache

from mm_datamodule.errors import AmbiguousRowError
from mm_datamodule.mixture.values import as_loss_weight
from mm_datamodule.sources.dialects.turns import Turn
from mm_datamodule.sources.fields.meanings import INPUTS, MEANINGS, meaning_of
from mm_datamodule.sources.fields.tracked_row import TrackedRow
from mm_datamodule.sources.fields.unread import describes_the_row
from mm_datamodule.sources.fields.values import in_yaml, is_within, texts_in
from mm_datamodule.types.text import yaml_list

_WORD = r"[^\W\d_]{2}"
_PROSE = re.compile(
    rf"{_WORD}\S{{0,40}}+\s.{{0,80}}?{_WORD}\S{{0,40}}+\s.{{0,80}}?{_WORD}"  # three words
    rf"|{_WORD}[.?!\u3002\uff1f\uff01]\s*\Z"  # or a shorter sentence
    r"|[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u9fff]{6}",  # or a phrase in a script that has no spaces
    re.DOTALL,
)
_NAMES_OPTIONS = re.compile("choice|option|candidate|alternative", re.IGNORECASE)
_CHARACTERS_JUDGED = 2000
_MOST_TEMPLATE_CHARACTERS = 400  # Alpaca's template has about 200


def check_ambiguous(row: TrackedRow, unread: Sequence[str], turns: Sequence[Turn]) -> None:
    suspects = _suspects(tuple(unread), row.has_messages)
    ambiguous = suspects and [column for column in suspects if _is_ambiguous(column, row, turns)]
    if ambiguous:
        column = ambiguous[0]
        others = f" So may {', '.join(map(repr, ambiguous[1:]))}." * (len(ambiguous) > 1)
        raise AmbiguousRowError(
            f"the column {column!r} is not read, and may belong in the sample. It holds {row[column]!r:.120}.{others} "
            f"{_how_to_read(column, row, turns)} To train without, set `ignore: {yaml_list(ambiguous)}`."
        )


def check_weight(row: TrackedRow) -> None:
    if (column := row.column("weight")) is None or column in row.read:
        return
    is_for_each_token = "input_ids" in row and (isinstance(row[column], list) or getattr(row[column], "ndim", 0) > 0)
    if is_for_each_token or as_loss_weight(row[column]) not in (None, 1):
        raise AmbiguousRowError(
            f"its {column} is {row[column]!s:.80}, which may or may not be a loss weight. If it is, set "
            f"{_setting(_free_name('loss_weight', row), column)}. If not, set `ignore: [row.{column}]`."
        )


@lru_cache(maxsize=1024)
def _suspects(columns: tuple[str, ...], has_messages: bool) -> tuple[str, ...]:
    """Return the columns that their names do not clear."""
    if has_messages:
        return tuple(column for column in columns if meaning_of(column) in (*INPUTS, "other_input"))
    return tuple(column for column in columns if meaning_of(column) in INPUTS or not describes_the_row(column))


def _is_ambiguous(column: str, row: TrackedRow, turns: Sequence[Turn]) -> bool:
    meaning, value = meaning_of(column), row[column]
    if _may_answer_the_text(column, row, turns) or _may_be_options(column, row, turns):
        return True
    if meaning in INPUTS and (meaning != "option" or column in row.meanings.get("option", ())):
        texts = texts_in(value, numbers=meaning in ("choices", "option") and not isinstance(value, dict))
        # The model is to see an input before it answers, so it is not enough that the last answer has it.
        known = [text for turn in turns[: -1 if turns[-1].role == "assistant" else None] for text in turn.texts()]
    elif (row.has_messages and meaning == "option") or not (texts := list(filter(_is_prose, texts_in(value)))):
        return False
    else:
        known = [text for turn in turns for text in (*turn.texts(), turn.extras.get("reasoning_content", ""))]
        known += [text for name in row.read for text in texts_in(row.get(name))]
    return any(not is_within(text, known) and not _is_the_sample_in_a_template(text, turns) for text in texts)


def _may_answer_the_text(column: str, row: TrackedRow, turns: Sequence[Turn]) -> bool:
    is_label = meaning_of(column) in ("label", "other_answer") and not isinstance(row[column], dict)
    return is_label and row.is_lone_text("".join(turns[-1].texts()))


def _may_be_options(column: str, row: TrackedRow, turns: Sequence[Turn]) -> bool:
    """Whether the column lists what the answer, a letter or a number, may pick from, and the question lacks that."""
    if row.has_messages or row.has_choices or not isinstance(row[column], list) or meaning_of(column) == "answer":
        return False
    answer = "".join(turns[-1].texts()).strip()
    is_a_pick = re.fullmatch(r"[A-J]|\d{1,2}" if _NAMES_OPTIONS.search(column) else "[A-J]", answer)
    options = texts_in(row[column], numbers=True) if is_a_pick else []
    prompts = [text for turn in turns[:-1] for text in turn.texts()]
    return len(set(options)) > 1 and not all(is_within(option, prompts) for option in options)


def _is_prose(text: str) -> bool:
    return bool(_PROSE.search(text, 0, _CHARACTERS_JUDGED))


def _is_the_sample_in_a_template(text: str, turns: Sequence[Turn]) -> bool:
    """Recognise a column such as Alpaca's `text`, which has the question and the answer under headings."""
    said = [own for turn in turns if turn.role != "system" for own in turn.texts() if own]
    is_short = len(text) < sum(map(len, said)) + _MOST_TEMPLATE_CHARACTERS
    return len(said) > 1 and is_short and all(line.strip() in text for own in said for line in own.splitlines())


def _how_to_read(column: str, row: TrackedRow, turns: Sequence[Turn]) -> str:
    meaning = meaning_of(column)
    if turns[0].plain or _may_answer_the_text(column, row, turns):
        if "text" not in row.read or row.named:
            return "To train on it, write it into the document with a `transform`."
        name = in_yaml(column)
        return (
            f"If it answers the text, set `columns: {{source: text, target: {name}}}`. If the text answers it, set "
            f"`columns: {{source: {name}, target: text}}`."
        )
    if meaning == "option" and column in row.meanings.get("option", ()):
        options = ", ".join(f"{name}: {name}" for name in map(in_yaml, row.meanings["option"]))
        return f"To add the options to the question, set `columns: {{{options}}}`."
    if meaning == "choices" or _may_be_options(column, row, turns):
        return f"To add the options to the question, set {_setting('choices', column)}."
    if meaning == "input" and not row.has_messages:
        return f"To add it to the question, set {_setting('input', column)}."
    before = f"If it goes before the question, set {_setting(_free_name('passage', row), column)}."
    if row.has_messages or meaning in INPUTS or "side" in row.meanings:
        return before
    return (
        f"{before} If it is the answer, set {_setting('target', column)}, and if it is the answer's reasoning, "
        f"{_setting(_free_name('reasoning', row), column)}."
    )


def _free_name(meaning: str, row: TrackedRow) -> str:
    """Return a name that the row lacks, since a key of `columns` replaces the row's own column of that name."""
    return next((name for name in MEANINGS[meaning] if name not in row), MEANINGS[meaning][-1])


def _setting(ours: str, theirs: str) -> str:
    return f"`columns: {{{ours}: {in_yaml(theirs)}}}`"
