"""A message's keys beside its role and its content: reasoning, whether to train on it, tool calls and its own media."""

from collections.abc import Collection, Mapping
from typing import Any

from mm_datamodule.errors import BadSampleError
from mm_datamodule.mixture.values import as_loss_weight
from mm_datamodule.sources.dialects.turns import ReadOptions, Turn
from mm_datamodule.sources.fields.meanings import INPUTS, by_meaning, meaning_of
from mm_datamodule.sources.fields.media_values import media_in
from mm_datamodule.sources.fields.tracked_row import TrackedRow
from mm_datamodule.sources.fields.unread import check_keys
from mm_datamodule.sources.fields.values import (
    as_flag,
    as_records,
    as_text,
    describe,
    first_of,
    from_json_text,
    is_missing,
    is_nan,
    is_within,
    texts_in,
)
from mm_datamodule.sources.fields.vocabulary import KIND_OF_COLUMN
from mm_datamodule.types.budgets import Limits
from mm_datamodule.types.notices import Notice

TEXT_EXTRAS = ("reasoning_content", "name", "tool_call_id")
_SEEN_BY_THE_MODEL = INPUTS - {"option"}
_ARGUMENT_KEYS = ("arguments", "parameters", "input", "args")
_WEIGHT_KEYS = ("weight", "loss_weight", "loss_scale")  # these take any number
_LABEL_KEYS = ("label", "labels")  # Axolotl's. Only true and false count, since a number may be a class or a rating.
_TRAIN_KEYS = ("train", "training", "trainable", "do_train", "train_on", "train_on_turn", "compute_loss", *_LABEL_KEYS)
# Every key that says whether to train on a message, with the value that means yes.
_LOSS_KEYS = {
    **dict.fromkeys(("loss", "loss_mask", "step_loss_mask", *_WEIGHT_KEYS, *_TRAIN_KEYS), True),
    **dict.fromkeys(("masked", "no_loss", "ignore_loss", "skip_loss"), False),
}
_SPAN_KEYS = ("train_detail", "training_detail", "train_details", "training_details")
_ASKS_FOR_LABELS = Notice(
    'a message that is no answer asks to be trained on, and only train_on="all" labels such messages.'
)


def read_message_keys(
    turn: Turn, message: Mapping[str, Any], already_read: Collection[str], row: TrackedRow, options: ReadOptions
) -> None:
    left = {
        key: value
        for key, value in message.items()
        if key not in already_read and (not is_missing(value) or (key in _WEIGHT_KEYS and is_nan(value)))
    }
    if not left:
        return
    if key := next((key for key in _of_meaning("tool_calls", left) if left[key]), None):
        turn.extras["tool_calls"] = read_tool_calls(left.pop(key), options.limits)
    for key in TEXT_EXTRAS:
        if key in left:
            turn.extras[key] = as_text(left.pop(key), key)
    for key in _of_meaning("reasoning", left) if turn.role == "assistant" else ():
        # Some servers return the same reasoning under two names.
        if isinstance(text := left.get(key), str) and turn.extras.setdefault("reasoning_content", text) == text:
            del left[key]
    _read_loss(turn, left, row)
    for key in [key for key in left if key in KIND_OF_COLUMN and any(media_in(left[key]))]:
        for item in options.media.items(KIND_OF_COLUMN[key], left.pop(key), row):
            turn.media.setdefault(item.kind, []).append(item)
    if turn.role != "assistant":
        _refuse_inputs(turn, left, row)
    check_keys(left, left, "message", row)


def _of_meaning(meaning: str, keys: Mapping[str, Any]) -> tuple[str, ...]:
    return by_meaning(tuple(keys), frozenset()).get(meaning, ())


def _refuse_inputs(turn: Turn, left: Mapping[str, Any], row: TrackedRow) -> None:
    """Refuse a key such as `context` or `functions`, whose text the model should see, and the message lacks."""
    for key in [key for key in left if meaning_of(key) in _SEEN_BY_THE_MODEL]:
        if not all(is_within(text, turn.texts()) for text in texts_in(left[key])):
            cause = f"a message has {key}, which the model would not see. Make it a column of the row."
            row.refuse(cause, "message", key)


def _loss_keys(keys: Mapping[str, Any]) -> list[str]:
    found = [key for key in keys if key in _LOSS_KEYS]
    return [key for key in found if key not in _LABEL_KEYS or str(keys[key]).lower() in ("true", "false")]


def _read_loss(turn: Turn, left: dict[str, Any], row: TrackedRow) -> None:
    for key in _loss_keys(left):
        if (flag := as_flag(value := left.pop(key))) is None and key in _WEIGHT_KEYS:
            _read_weight(turn, key, value, row)
        elif flag is None:
            cause = f"the {key} of a message is {describe(value)}, and only 0 and 1, or false and true, can be applied."
            row.refuse(cause, "message", key)
        elif flag != _LOSS_KEYS[key]:
            turn.loss = False
        elif key in _TRAIN_KEYS and turn.role != "assistant":
            row.notices.append(_ASKS_FOR_LABELS)
    for key in _SPAN_KEYS:
        if left.pop(key, None) is not None:
            row.refuse(f"a message has {key}, and the loss cannot be set for a piece of a message.", "message", key)
    if as_flag(left.get("mask")) is not None:
        del left["mask"]
        cause = (
            "a message has a mask, which is ambiguous: true means train in some tools and skip in others. Rename the "
            "key to `loss` if true means train, or to `masked` if it means skip."
        )
        row.refuse(cause, "message", "mask")


def _read_weight(turn: Turn, key: str, value: Any, row: TrackedRow) -> None:
    if (weight := as_loss_weight(value)) is None:
        cause = f"the {key} of a message is {describe(value)}, and a weight must be a number of at least 0."
        row.refuse(cause, "message", key)
        return
    turn.loss, turn.weight = turn.loss and weight > 0, turn.weight * (weight or 1)


def check_part_loss(part: Mapping[str, Any], row: TrackedRow) -> list[str]:
    """Refuse a text part that asks for a loss of its own. Return the keys that were looked at."""
    keys = [key for key in _loss_keys(part) if not is_missing(part[key])]
    for key in keys:
        if as_flag(part[key]) != _LOSS_KEYS[key]:
            row.refuse(f"a part has {key}, and the loss can be set only for a whole message.", "text", key)
    return keys


def read_tool_calls(value: Any, limits: Limits) -> list[dict[str, Any]]:
    """Return the calls as chat templates take them. Arguments become an object, or they would be quoted twice."""
    calls = []
    for call in as_records(value, limits, "the tool call"):
        function = call.get("function") or call
        if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
            raise BadSampleError(f"a tool call has no name: it is {describe(call)}.")
        arguments = from_json_text(first_of(function, _ARGUMENT_KEYS) or {}, limits, "a tool's arguments")
        if not isinstance(arguments, Mapping):
            raise BadSampleError(f"the arguments of {function['name']} are {describe(arguments)}, not an object.")
        identity = {} if call.get("id") is None else {"id": str(call["id"])}
        calls.append(identity | {"type": "function", "function": {"name": function["name"], "arguments": arguments}})
    if not calls:
        raise BadSampleError(
            "a function_call message calls nothing. Its content must be {name, arguments}, or a list of those."
        )
    return calls
