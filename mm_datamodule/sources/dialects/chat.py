"""Lists of messages: LLaVA, ShareGPT, LLaMA-Factory, ms-swift, and OpenAI's and Hugging Face's content parts."""

import json
from collections.abc import Mapping
from types import NoneType
from typing import Any, cast

from mm_datamodule.errors import BadSampleError
from mm_datamodule.sources.dialects.message_keys import TEXT_EXTRAS, read_message_keys, read_tool_calls
from mm_datamodule.sources.dialects.parts import Reasoning, read_part
from mm_datamodule.sources.dialects.turns import Dialect, Part, ReadOptions, Turn
from mm_datamodule.sources.fields.tracked_row import TrackedRow
from mm_datamodule.sources.fields.unread import check_keys
from mm_datamodule.sources.fields.values import as_records, as_text, describe, first_key, is_missing
from mm_datamodule.sources.fields.vocabulary import CHAT_COLUMNS
from mm_datamodule.types.budgets import Limits
from mm_datamodule.types.conversation import Role

_NEEDS_NO_CONTENT = frozenset({*TEXT_EXTRAS, "loss", "weight"})


def _read(row: TrackedRow, options: ReadOptions) -> list[Turn]:
    columns = [column for column in CHAT_COLUMNS if column in options.named_columns] if options.named_columns else ()
    return read_messages(row.take(columns or CHAT_COLUMNS) or [], row, options)


def read_messages(messages: Any, row: TrackedRow, options: ReadOptions) -> list[Turn]:
    turns: list[Turn] = []
    turn: Turn | None
    for number, message in enumerate(as_records(messages, options.limits, "the conversation"), 1):
        if row.ignore:
            message = row.without_ignored(message, "message", options.role_keys + options.content_keys)
        elif len(message) == 2 and (turn := _usual_turn(message, options)):
            turns.append(turn)
            continue
        role_key, content_key = first_key(message, options.role_keys), first_key(message, options.content_keys)
        if role_key is None and "human" in message and "assistant" in message:
            turns += _exchange(message, row)
            continue
        role, content = _role(message, role_key, number, options), content_key and message[content_key]
        if role == "function_call":
            turn = Turn("assistant", [], extras={"tool_calls": read_tool_calls(content, options.limits)})
        elif type(content) is str:
            turn = Turn(cast(Role, role), [content])
        else:
            turn = _turn_of_parts(cast(Role, role), content, number, row, options)
        if content is None:
            _check_needs_no_content(message, number, options)
        if len(message) > 2 or content is None:
            read_message_keys(turn, message, (role_key or "", content_key or ""), row, options)
        if role == "function_call" and turns and _is_trained_alike(turns[-1], turn):
            _join_call(turns[-1], turn)
        else:
            turns.append(turn)
    return turns


def _exchange(entry: Mapping[str, Any], row: TrackedRow) -> list[Turn]:
    """Read ms-swift's form of ShareGPT, in which one entry holds both a question and its answer."""
    check_keys(entry, [key for key in entry if key not in ("human", "assistant")], "message", row)
    return [
        Turn("user", [as_text(entry["human"], "the question")]),
        Turn("assistant", [as_text(entry["assistant"], "the answer")]),
    ]


def _join_call(answer: Turn, call: Turn) -> None:
    """ms-swift gives each call a message of its own, where a template wants one turn."""
    answer.extras.setdefault("tool_calls", []).extend(call.extras["tool_calls"])
    if reasoning := call.extras.get("reasoning_content"):
        earlier = answer.extras.get("reasoning_content")
        answer.extras["reasoning_content"] = f"{earlier}\n{reasoning}" if earlier else reasoning


def _is_trained_alike(one: Turn, other: Turn) -> bool:
    return (one.role, one.loss, one.weight) == (other.role, other.loss, other.weight)


def _usual_turn(message: Mapping[str, Any], options: ReadOptions) -> Turn | None:
    """Quickly read a message that has only a role, spelt in lower case, and a text."""
    (role_key, name), (content_key, text) = message.items()
    if type(name) is type(text) is str and role_key in options.role_keys and content_key in options.content_keys:
        role = options.roles.get(name, "function_call")
        if role != "function_call" and text and not text.isspace():
            return Turn(cast(Role, role), [text])
    return None


def _role(message: Mapping[str, Any], key: str | None, number: int, options: ReadOptions) -> str:
    if key is None:
        raise BadSampleError(
            f"message {number} has no 'role' or 'from', only {list(message)}. Set `message_keys` to say which key "
            "holds the role, as in `message_keys: {role: speaker}`."
        )
    if (role := options.roles.get(str(message[key]).strip().lower())) is None:
        raise BadSampleError(
            f"message {number} has the unknown role {message[key]!r}. Say what it means with `roles`, which maps it to "
            "system, user, assistant or tool, as in `roles: {alice: user}`."
        )
    return role


def _check_needs_no_content(message: Mapping[str, Any], number: int, options: ReadOptions) -> None:
    if first_key(message, ("tool_calls", "function_call")) or not message.keys().isdisjoint(options.content_keys):
        return
    if others := [key for key in message if key not in options.role_keys and key not in _NEEDS_NO_CONTENT]:
        raise BadSampleError(
            f"message {number} has no 'content' or 'value', only {others}. Set `message_keys` to say which key holds "
            "the text, as in `message_keys: {content: says}`."
        )


def _turn_of_parts(role: Role, content: Any, number: int, row: TrackedRow, options: ReadOptions) -> Turn:
    if not isinstance(content, (list, tuple, Mapping)):
        return Turn(role, [as_text(content, f"message {number}")])
    entries = content if isinstance(content, (list, tuple)) else [content]
    typed = role != "tool" or all(isinstance(entry, Mapping) and "type" in entry for entry in entries)
    parts = [read_part(entry, role, row, options) for entry in entries] if typed else [None]
    if not (kinds := set(map(type, parts))) & {Reasoning, NoneType}:
        return Turn(role, cast(list[Part], parts))
    if NoneType not in kinds:
        reasoning = "\n".join(part.text for part in parts if isinstance(part, Reasoning) and part.text)
        others = [part for part in parts if part is not None and not isinstance(part, Reasoning)]
        return Turn(role, others, extras={"reasoning_content": reasoning} if reasoning else {})
    if role == "tool":  # a result that was saved as a structure
        return Turn(role, [json.dumps(content, ensure_ascii=False, default=str)])
    raise BadSampleError(
        f"message {number} holds {describe(entries[parts.index(None)])}, which is no text, image, video or audio part."
    )


def read_tools(value: Any, limits: Limits) -> tuple[Mapping[str, Any], ...]:
    if is_missing(value):
        return ()
    tools = as_records(value, limits, "the list of tools")
    return tuple(tool if "function" in tool else {"type": "function", "function": tool} for tool in tools)


CHAT = Dialect(key_columns=CHAT_COLUMNS, read=_read)
