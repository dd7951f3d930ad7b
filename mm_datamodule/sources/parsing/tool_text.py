"""Tools, calls and results that a row holds as text, which become the structures that chat templates write.

Left as text, they would be in another model's format, or be written twice.

    tools      JSON schemas in the system prompt: within <tools>, or repeating those of the row's column
    calls      an answer that is the JSON of calls to the row's tools, or that ends with <tool_call> blocks
    results    a message that consists of <tool_response> blocks
"""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from mm_datamodule.errors import BadSampleError
from mm_datamodule.sources.dialects.apis import read_tools
from mm_datamodule.sources.dialects.message_keys import read_tool_calls
from mm_datamodule.sources.fields.values import structure_in
from mm_datamodule.types.budgets import Limits
from mm_datamodule.types.conversation import Conversation, Message

_TOOLS = re.compile(r"<tools>\s*([\[{].*?)</tools>", re.DOTALL)
# What Qwen's and Hermes's prompts say about the tags. The template says it anew, for the tags of its own model.
_ABOUT_THE_TAGS = re.compile(
    r"<tool_call>\s*\{.*?</tool_call>|^# Tools$|You may call one or more functions to assist with the user query\."
    r"|(?:^|(?<=[.!?] ))[^.!?\n]*</?tool(?:s|_call|_response)>[^.!?\n]*[.!?]?",
    re.DOTALL | re.MULTILINE,
)
_SCHEMA_START = re.compile(r'(?:\[\s*)?\{\s*"(?:name|type)"')
_CALL_START = re.compile(r"<(?:tool_call|function_?call)>")
_CALL_END = re.compile(r"</(?:tool_call|function_?call)>\s*\Z")
_RESULT = re.compile(r"\s*<tool_response>\s*(.*?)\s*</tool_response>\s*", re.DOTALL)
_CALL_KEYS = frozenset({"name", "arguments", "parameters", "function", "type", "id"})


def with_tool_use(conversation: Conversation, limits: Limits) -> Conversation:
    tagged = [message for message in conversation.messages if "<tool" in (_only_text(message) or "")]
    if not tagged and not conversation.tools:
        return conversation
    messages, tools = list(conversation.messages), conversation.tools
    if messages[0].role == "system" and (text := _only_text(messages[0])):
        text, tools = _without_tools(text, tools, limits)
        messages[:1] = [replace(messages[0], parts=(text,))] if text else []
    # With no tools for the template to describe, a prompt that asks for a format of its own must get that format.
    reads_calls = tools or (
        all(message.role in ("assistant", "tool") for message in tagged) and any(m.role == "tool" for m in messages)
    )
    read: list[Message] = []
    for message in messages:
        if message.role == "assistant":
            read.append(_with_calls(message, _names(tools), limits) if reads_calls else message)
        elif message.role == "tool" or (read and "tool_calls" in read[-1].extras):
            read += _as_results(message)
        else:
            read.append(message)
    return replace(conversation, messages=tuple(read), tools=tools) if read else conversation


def _without_tools(
    text: str, tools: tuple[Mapping[str, Any], ...], limits: Limits
) -> tuple[str, tuple[Mapping[str, Any], ...]]:
    """Return what a system prompt says apart from tools, and the row's tools together with those that it lists."""
    block = _TOOLS.search(text)
    if block and (listed := _tools_in(block[1].strip(), limits)):
        new = [tool for tool in listed if not _names((tool,)) <= _names(tools)]
        return _ABOUT_THE_TAGS.sub("", text.replace(block[0], "")).strip(), (*tools, *new)
    rest = text
    for source in _json_texts(text) if tools else ():
        if (listed := _tools_in(source, limits)) and _names(listed) <= _names(tools):
            rest = rest.replace(source, "").strip()
    return rest, tools


def _json_texts(text: str) -> Iterator[str]:
    end = 0
    while start := _SCHEMA_START.search(text, end):
        end = start.end()
        with suppress(ValueError, RecursionError):
            end = json.JSONDecoder().raw_decode(text, start.start())[1]
            yield text[start.start() : end]


def _tools_in(text: str, limits: Limits) -> tuple[Mapping[str, Any], ...]:
    """Read a list of schemas, or a schema on each line. Any other text gives nothing."""
    value = structure_in(text, limits) or [structure_in(line, limits) for line in text.splitlines() if line.strip()]
    with suppress(BadSampleError):
        tools = tuple(read_tools(value, limits))
        if all(_names((tool,)) and not {"description", "parameters"}.isdisjoint(tool["function"]) for tool in tools):
            return tools
    return ()


def _names(tools: tuple[Mapping[str, Any], ...]) -> set[str]:
    functions = [tool["function"] for tool in tools if isinstance(tool["function"], Mapping)]
    return {str(function["name"]) for function in functions if "name" in function}


def _with_calls(answer: Message, names: set[str], limits: Limits) -> Message:
    if not (text := _only_text(answer)):
        return answer
    words, *blocks = _CALL_START.split(text)
    if blocks:
        found = [_calls_in(_CALL_END.sub("", block), limits) for block in blocks]
        calls = [call for some in found for call in some] if all(found) else []
    else:
        words, calls = "", _calls_in(text, limits)
        calls = calls if all(call["function"]["name"] in names for call in calls) else []
    # A message may hold its calls twice, as text and under `tool_calls`.
    if not calls or len(answer.extras.get("tool_calls", calls)) != len(calls):
        return answer
    parts = (words.rstrip(),) if words.strip() else ()
    return replace(answer, parts=parts, extras={"tool_calls": calls, **answer.extras})


def _calls_in(text: str, limits: Limits) -> list[dict[str, Any]]:
    value = structure_in(text, limits)
    entries = value if isinstance(value, list) else [value]
    if all(isinstance(entry, Mapping) and entry.keys() <= _CALL_KEYS for entry in entries):
        with suppress(BadSampleError):
            return read_tool_calls(entries, limits)
    return []


def _as_results(message: Message) -> list[Message]:
    """Return a tool's message for each block, if the message holds nothing else."""
    text = _only_text(message)
    if not text or "<tool_response>" not in text or _RESULT.sub("", text):
        return [message]
    return [replace(message, role="tool", parts=(result,) if result else ()) for result in _RESULT.findall(text)]


def _only_text(message: Message) -> str | None:
    return message.parts[0] if len(message.parts) == 1 and isinstance(message.parts[0], str) else None
