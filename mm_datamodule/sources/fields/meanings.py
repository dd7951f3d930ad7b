"""What a column means, judging by its name. Case, spaces, hyphens and underscores in a name make no difference.

Dialects and the parser ask a row for a meaning, never for a name, so a new spelling is one word in this table.
"""

import re
from collections.abc import Mapping
from functools import lru_cache

from mm_datamodule.sources.fields.vocabulary import CHAT_COLUMNS, REASONING_WORDS

# How an answer that is a number picks one of the row's choices. A dataset says which by naming its column so.
FROM_0, FROM_1, BY_TEXT = COUNTINGS = ("choice_from_0", "choice_from_1", "choice_text")

# Where a row has several columns of one meaning, the earlier name is preferred.
MEANINGS: dict[str, tuple[str, ...]] = {
    meaning: tuple(names.split())
    for meaning, names in {
        "messages": " ".join(CHAT_COLUMNS),
        "texts": "texts",
        "caption": "caption",
        "system": "system system_prompt system_message system_instruction system_msg system_content sys_prompt",
        "tools": "tools functions available_tools",
        "history": "history",
        "instruction": "instruction",
        "passage": "context passage hint paragraph article story contexts passages hints paragraphs",
        "question": "prompt question query problem",
        "input": "input",
        "choices": "choices options answer_choices answer_options endings",
        "reasoning": "reasoning_content reasoning_trace chain_of_thought cot complex_cot " + " ".join(REASONING_WORDS),
        "answer": "output response completion answer solution answers " + " ".join(COUNTINGS),
        "tool_calls": "tool_calls function_call function_calls",
        # The answer of a row that has choices, if no column above holds it.
        "choice": "answer_key answer_idx answer_index correct_answer correct_option correct_choice gold cop",
        "label": "label correct",  # likewise; in a row with no choices, it is a rating
        "rating": "kto_tag is_correct desirable is_desirable",  # false marks an answer to avoid
        "completions": "completions responses",  # rated answers
        "rewards": "rewards reward",
        "loss_weight": "loss_weight loss_scale sample_weight example_weight",
        "weight": "weight weights",  # may be a loss weight, or that of a patient
        "split": "split data_split dataset_split split_name set set_name partition subset fold",
        "request": "request body params tool_config contents",  # where an API may hold the messages or the tools
        # These are often part of the prompt, and often something else, so only `columns` has them read.
        "other_input": "instructions input_text inputs document documents background evidence ctx table scenario",
        # Beside a lone `text`, these make it a question.
        "other_answer": "labels label_text label_name target targets sentiment intent emotion ground_truth",
    }.items()
}
# The model is meant to see these, so none may be left out, whatever else the row holds.
INPUTS = frozenset({"system", "tools", "history", "instruction", "passage", "question", "input", "choices", "option"})

_SUBJECT = "(?:response|answer|completion|output|message|conversation|text|image|video|audio)s?"
_SIDE = "(?:chosen|rejected|dispreferred|nonpreferred)"
_PATTERNS = {
    # One of the choices, in a column of its own.
    "option": re.compile(r"(?:option|opt|op|choice|answer)?[a-j]|(?:option|opt|choice|ending|sol|a)\d"),
    "other_input": re.compile(r"\w+(?:context|passage)s?"),
    # One side of a preference pair.
    "side": re.compile(
        rf"{_SIDE}(?:{_SUBJECT})?|{_SUBJECT}{_SIDE}|preferred{_SUBJECT}|negative(?:response|answer|messages)"
    ),
}
_READ_TOGETHER = frozenset({"passage", "option", "side", "loss_weight"})


def _squashed(name: str) -> str:
    return re.sub(r"[\s_-]", "", str(name)).lower()


_MEANING = {_squashed(name): meaning for meaning, names in MEANINGS.items() for name in names}
_RANK = {name: rank for rank, name in enumerate(_MEANING)}
# A file's own "source" says where a row came from, so these two count only as keys of `columns`.
NAMED_ONLY = {"source": "question", "target": "answer"}


@lru_cache(maxsize=4096)
def meaning_of(column: str) -> str | None:
    name = _squashed(column)
    return _MEANING.get(name) or next((meaning for meaning, form in _PATTERNS.items() if form.fullmatch(name)), None)


@lru_cache(maxsize=1024)
def by_meaning(columns: tuple[str, ...], named: frozenset[str]) -> Mapping[str, tuple[str, ...]]:
    """Return a row's columns under their meanings. A `named` one displaces others that mean the same."""
    found: dict[str, list[str]] = {}
    for column in sorted(columns, key=lambda column: (_RANK.get(_squashed(column), -1), _squashed(column))):
        if meaning := NAMED_ONLY.get(column, meaning_of(column)) if column in named else meaning_of(column):
            found.setdefault(meaning, []).append(column)
    for meaning in found.keys() - _READ_TOGETHER:
        found[meaning] = [column for column in found[meaning] if column in named] or found[meaning]
    if options := _options_among(found.pop("option", [])):
        found["option"] = options
    return {meaning: tuple(names) for meaning, names in found.items()}


def _options_among(columns: list[str]) -> list[str]:
    """Return the first run of columns such as A, B, C or option1, option2. A lone `a` or `i` is no option."""
    by_name = {_squashed(column): column for column in columns}
    for stem, first in ((name[:-1], ord(name[-1])) for name in by_name if name[-1] in "a01"):
        run: list[str] = []
        while column := by_name.get(stem + chr(first + len(run))):
            run.append(column)
        if len(run) > 1:
            return run
    return []
