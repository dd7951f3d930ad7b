"""Lists of messages: LLaVA, ShareGPT, LLaMA-Factory, ms-swift, and OpenAI's and Hugging Face's content parts."""

import json
from collections.abc import Mapping
from types import NoneType
from typing import Any, cast

from mm_datamodule.errors import BadSampleError
from mm_datamodule.sources.dialects.apis import as_chat_messages, is_reply, reply_in
from mm_datamodule.sources.dialects.message_keys import TEXT_EXTRAS, read_message_keys, read_tool_calls
from mm_datamodule.sources.dialects.parts import Reasoning, read_part
from mm_datamodule.sources.dialects.turns import Dialect, Part, ReadOptions, Turn
from mm_datamodule.sources.fields.tracked_row import TrackedRow
from mm_datamodule.sources.fields.unread import check_keys
from mm_datamodule.sources.fields.values import as_records, as_text, describe, first_key
from mm_datamodule.sources.fields.vocabulary import KIND_OF_TAG
from mm_datamodule.types.conversation import Role

_ITEM_KEYS = ("type", "output", "arguments")  # these make up a call or a result that stands among the messages
_USUAL_PARTS = ("text", *KIND_OF_TAG)
_NEEDS_NO_CONTENT = frozenset({*TEXT_EXTRAS, "loss", "weight"})


def _read(row: TrackedRow, options: ReadOptions) -> list[Turn]:
    turns = read_messages(row.take_meaning("messages") or [], row, options)
    if turns and turns[-1].role != "assistant" and (column := _reply_column(row)):
        reply = row.take((column,))
        messages = reply_in(reply) if isinstance(reply, Mapping | list) else {"role": "assistant", "content": reply}
        turns += read_messages(messages, row, options)
    return turns


def _reply_column(row: TrackedRow) -> str | None:
    """Return the column in which a log has the answer to its messages."""
    replies = [column for column in ("choices", "candidates") if is_reply(row.get(column))]
    return first_key(row, (*replies, "response", "output", "completion"))


def read_messages(messages: Any, row: TrackedRow, options: ReadOptions) -> list[Turn]:
    turns: list[Turn] = []
    for number, stored in enumerate(as_records(messages, options.limits, "the conversation"), 1):
        if row.ignore:
            stored = row.without_ignored(stored, "message", options.role_keys + options.content_keys + _ITEM_KEYS)
        if len(stored) == 2 and not (turns and turns[-1].extras) and (turn := _usual_turn(stored, row, options)):
            turns.append(turn)
        elif "human" in stored and "assistant" in stored and not first_key(stored, options.role_keys):
            turns += _exchange(stored, row)
        else:
            for message in as_chat_messages(stored, options):
                _append(turns, _turn(message, number, row, options))
    if turns and turns[0].role != "assistant":
        row.has_messages = True
    return turns


def _turn(message: Mapping[str, Any], number: int, row: TrackedRow, options: ReadOptions) -> Turn:
    role_key, content_key = first_key(message, options.role_keys), first_key(message, options.content_keys)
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
    return turn


def _append(turns: list[Turn], turn: Turn) -> None:
    """Some layouts give reasoning and each call a message of its own, where a template wants one turn."""
    last = turns[-1] if turns and turn.role == "assistant" and _is_trained_alike(turns[-1], turn) else None
    is_call = not turn.parts and "tool_calls" in turn.extras
    if last is None or not (is_call or ("reasoning_content" in last.extras and last.is_empty())):
        turns.append(turn)
        return
    for key, separator in (("tool_calls", []), ("reasoning_content", "\n")):
        if key in last.extras and key in turn.extras:
            turn.extras[key] = last.extras[key] + separator + turn.extras[key]
    last.parts += turn.parts
    last.extras |= turn.extras
    last.media |= turn.media


def _exchange(entry: Mapping[str, Any], row: TrackedRow) -> list[Turn]:
    """Read ms-swift's form of ShareGPT, in which one entry holds both a question and its answer."""
    check_keys(entry, [key for key in entry if key not in ("human", "assistant")], "message", row)
    return [
        Turn("user", [as_text(entry["human"], "the question")]),
        Turn("assistant", [as_text(entry["assistant"], "the answer")]),
    ]


def _is_trained_alike(one: Turn, other: Turn) -> bool:
    return (one.role, one.loss, one.weight) == (other.role, other.loss, other.weight)


def _usual_turn(message: Mapping[str, Any], row: TrackedRow, options: ReadOptions) -> Turn | None:
    """Quickly read a message that has only a role, spelt in lower case, and a text or the usual parts."""
    (role_key, name), (content_key, content) = message.items()
    if type(name) is not str or role_key not in options.role_keys or content_key not in options.content_keys:
        return None
    role: Any = options.roles.get(name, "function_call")
    if role == "function_call" or not content:
        return None
    if type(content) is str:
        return None if content.isspace() else Turn(role, [content])
    if type(content) is list and all(type(part) is dict and part.get("type") in _USUAL_PARTS for part in content):
        return Turn(role, cast(list[Part], [read_part(part, role, row, options) for part in content]))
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


CHAT = Dialect(meanings=("messages",), read=_read)
