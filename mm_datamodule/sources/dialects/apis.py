"""The layouts of the large model APIs, as their tuning files and logs hold them, rewritten as OpenAI's chat messages.

Anthropic, Gemini and Bedrock have calls and results among a message's parts, and OpenAI's Responses has them among the
messages. A log has the prompt in a request, and the answer in a reply.
"""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from mm_datamodule.errors import BadSampleError
from mm_datamodule.sources.dialects.turns import ReadOptions
from mm_datamodule.sources.fields.values import as_records, as_text, first_key, first_of
from mm_datamodule.sources.fields.vocabulary import KIND_OF_TAG
from mm_datamodule.types.budgets import Limits

_CALLS = frozenset({"tool_use", "tool_call", "function_call"})
_RESULTS = frozenset({"tool_result", "tool_response", "function_response", "function_call_output"})
_OPAQUE = frozenset({"redacted_thinking", "cache_point"})  # these hold nothing that a model could read
_ID_KEYS = ("call_id", "tool_use_id", "tool_call_id", "id")
_RESULT_KEYS = ("content", "output", "response", "result", "value")
_REPLY_KEYS = ("body", "result", "choices", "candidates", "output", "message", "content")
_TOOL_LISTS = ("functionDeclarations", "function_declarations", "toolSpec")
_SCHEMA_KEYS = ("input_schema", "inputSchema", "parametersJsonSchema", "parameters_json_schema")


def without_request(stored: Mapping[str, Any], meanings: Mapping[str, tuple[str, ...]]) -> dict[str, Any] | None:
    """Return an API's row with the keys of its request as columns, under our names. Any other row gives None."""
    if "request" not in meanings and type(stored.get("input")) is str and type(stored.get("response")) is not dict:
        return None
    row = dict(stored)
    for column in (*meanings.get("request", ()), "input"):
        if isinstance(row.get(column), Mapping) and first_key(row[column], ("messages", "contents", "input", "tools")):
            row |= row.pop(column)
    if _is_list_of_objects(row.get("contents")) and "parts" in row["contents"][0]:  # Gemini's messages
        row["messages"] = row.pop("contents")
    # The Responses API calls the messages `input`, and the system prompt `instructions`.
    if _is_list_of_objects(row.get("input")) or ("input" in row and isinstance(row.get("response"), Mapping)):
        if not first_key(row, ("messages",)):
            asked = row.pop("input")
            row["messages"] = [{"role": "user", "content": asked}] if isinstance(asked, str) else asked
        if "instructions" in row and "system" not in row:
            row["system"] = row.pop("instructions")
    return None if row.keys() == stored.keys() else row


def reply_in(value: Any) -> Any:
    """Return the messages within an API's reply, such as {"choices": [{"message": ...}]}."""
    if isinstance(value, Mapping) and "role" not in value and (key := first_key(value, _REPLY_KEYS)):
        return reply_in(value[key]) if isinstance(value[key], Mapping | list) else value
    if _is_list_of_objects(value) and value[0].keys().isdisjoint(("role", "type", "from")):
        if len(value) > 1:
            raise BadSampleError(f"the reply has {len(value)} answers. Choose one with a `transform`.")
        return reply_in(value[0])
    return value


def is_reply(value: Any) -> bool:
    """Tell a reply's `choices` or `candidates` from those of a question."""
    return _is_list_of_objects(value) and isinstance(first_of(value[0], ("message", "content")), Mapping)


def system_text(value: Any) -> str:
    """Read a system prompt, which may be text parts, perhaps within a message."""
    if isinstance(value, Mapping) and (key := first_key(value, ("parts", "content", "text"))):
        return system_text(value[key])
    if isinstance(value, list):
        return "\n".join(
            system_text(part) for part in value if not (isinstance(part, Mapping) and "cachePoint" in part)
        )
    return as_text(value, "the system prompt")


def read_tools(value: Any, limits: Limits) -> list[Mapping[str, Any]]:
    """Return the tools as chat templates take them."""
    if isinstance(value, Mapping) and (key := first_key(value, _TOOL_LISTS)):
        return read_tools(value[key], limits)
    tools: list[Mapping[str, Any]] = []
    for tool in as_records(value, limits, "the list of tools"):
        if "function" in tool:
            tools.append(tool)
        elif first_key(tool, _TOOL_LISTS):
            tools += read_tools(tool, limits)
        else:
            function = {key: entry for key, entry in tool.items() if key != "cache_control"}
            if function.get("type") == "function":
                del function["type"]
            if key := first_key(function, _SCHEMA_KEYS):
                schema = function.pop(key)
                function["parameters"] = schema.get("json", schema) if isinstance(schema, Mapping) else schema
            tools.append({"type": "function", "function": function})
    return tools


def as_chat_messages(message: Mapping[str, Any], options: ReadOptions) -> list[Mapping[str, Any]]:
    """Return the message with its calls under `tool_calls`, after a message for each result that it holds."""
    role_key, key = first_key(message, options.role_keys), first_key(message, options.content_keys)
    if role_key is None:
        return _item_as_messages(message, options)
    entries = message[key] if key else None
    if key is None or not isinstance(entries, list):
        return [message]
    role = options.roles.get(str(message[role_key]).strip().lower())
    parts, calls = [], []
    results: list[Mapping[str, Any]] = []
    for entry in entries:
        part = _typed(entry) if isinstance(entry, Mapping) and "type" not in entry else entry
        kind = str(part.get("type")) if isinstance(part, Mapping) else None
        if kind in _CALLS and role == "assistant":
            calls.append(_call(part))
        elif kind in _RESULTS and role in ("user", "tool"):
            results.append(_result(part))
        elif kind not in _OPAQUE:
            parts.append(entry if role in ("tool", "function_call") else part)
    own = {**message, key: parts, **({"tool_calls": calls} if calls else {})}
    return [*results, own] if parts or not results else results


def _item_as_messages(item: Mapping[str, Any], options: ReadOptions) -> list[Mapping[str, Any]]:
    """Give a role to an entry of the messages that has none."""
    kind = str(item.get("type"))
    if kind in _RESULTS:
        return [_result(item)]
    if kind in _CALLS or "function" in item or item.keys() >= {"name", "arguments"}:
        return [{"role": "function_call", "content": [_call(item)]}]
    if kind == "reasoning":
        reasoning = system_text(first_of(item, ("content", "summary")))
        return [{"role": "assistant", "content": "", "reasoning_content": reasoning}] if reasoning else []
    return as_chat_messages({**item, "role": "user"}, options) if "parts" in item else [item]


def _typed(entry: Mapping[str, Any]) -> Mapping[str, Any]:
    """Give a type to a part of Gemini's or Bedrock's, which is named by its key. Any other comes back as it is."""
    part = _in_snake_case(entry)
    part.pop("thought_signature", None)
    if isinstance(part.get("thought"), bool):
        return {"type": "thinking" if part.pop("thought") else "text", **part}
    for key, value in part.items():
        if not isinstance(value, Mapping):
            continue
        inner = _in_snake_case(value)
        others = {other: _in_snake_case(part[other]) for other in part if other != key}
        if key in _CALLS | _RESULTS | _OPAQUE:
            return {**inner, "type": key}
        if key == "reasoning_content":
            return {"type": "thinking", "text": system_text(inner.get("reasoning_text"))}
        if key in ("inline_data", "file_data"):
            kind = str(inner.pop("mime_type", "")).partition("/")[0]
            return {"type": kind, "url": inner.pop("file_uri", None), **inner, **others}
        if key in KIND_OF_TAG and isinstance(source := inner.get("source"), Mapping):
            place = first_of(source, ("bytes", "s3Location"))
            return {"type": key, "url": place.get("uri") if isinstance(place, Mapping) else place}
    return part if "text" in part and "thoughtSignature" in entry else entry


def _call(part: Mapping[str, Any]) -> Any:
    """Return a call as `read_tool_calls` takes it."""
    if (inner := first_of(part, ("value", "tool_call"))) is not None:
        return inner
    return {**part, "id": first_of(part, _ID_KEYS)}


def _result(part: Mapping[str, Any]) -> dict[str, Any]:
    content = first_of(part, _RESULT_KEYS)
    if isinstance(content, list):  # Bedrock's parts have no type
        content = [_as_result_part(entry) for entry in content]
        content = content[0]["json"] if len(content) == 1 and _is_json_part(content[0]) else content
    others = {key: part[key] for key in part if key not in ("type", *_ID_KEYS, *_RESULT_KEYS) and part[key]}
    return {**others, "role": "tool", "content": content, "tool_call_id": first_of(part, _ID_KEYS)}


def _as_result_part(entry: Any) -> Any:
    if not isinstance(entry, Mapping) or len(entry) > 1:
        return entry
    return {"type": "text", **entry} if "text" in entry else _typed(entry)


def _is_json_part(entry: Any) -> bool:
    return isinstance(entry, Mapping) and entry.keys() == {"json"}


def _is_list_of_objects(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(entry, Mapping) for entry in value)


def _in_snake_case(value: Any) -> Any:
    """Respell an object's own keys, and drop the empty ones. What lies deeper may be a tool's data, so it stays."""
    if not isinstance(value, Mapping):
        return value
    return {_snake_case(str(key)): entry for key, entry in value.items() if entry is not None}


@lru_cache(maxsize=1024)
def _snake_case(key: str) -> str:
    return re.sub(r"(?<=[a-z])[A-Z]", r"_\g<0>", key).lower()
