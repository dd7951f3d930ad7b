"""The chat template to export, with which stock transformers writes the text that training saw.

Training passes a template strings if it cannot take lists of parts, and ends the answers that it leaves open. Stock
transformers does neither, so such a template gets a few lines in front that change the messages in the same way.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from mm_datamodule.encoding.text.answers import common_prefix
from mm_datamodule.encoding.text.template import ContentForm, Template, with_slots
from mm_datamodule.encoding.text.writer import TextWriter
from mm_datamodule.errors import BadSampleError
from mm_datamodule.types.conversation import Conversation, MediaItem, MediaKind, Message

QUESTION, ANSWER = Message("user", ("What is it?",)), Message("assistant", ("A cat.",))
SYSTEM = Message("system", ("Be brief.",))
_FORMS: tuple[ContentForm, ...] = ("lists", "mixed", "strings")

_START = """\
{%- set served = namespace(messages=[], content=none) -%}
{%- for message in messages -%}
  {%- set served.content = message['content'] if 'content' in message else none -%}
"""
_AS_STRING = """\
  {%- if served.content and served.content is not string<ONLY_TEXT> -%}
    {%- set served.content = '' -%}
    {%- for part in message['content'] -%}
      {%- set served.content = served.content ~ (part['text'] if part['type'] == 'text' else '') -%}
      {%- for kind, tag in <TAGS>.items() if kind in part['type'] -%}
        {%- set served.content = served.content ~ tag -%}
      {%- endfor -%}
    {%- endfor -%}
  {%- endif -%}
"""
_ONLY_TEXT = " and not served.content | rejectattr('type', 'eq', 'text') | list"
_ENDED = """\
  {%- if message['role'] == 'assistant' and served.content<ONLY_LAST> -%}
    {%- set text = served.content if served.content is string else served.content[-1].get('text') -%}
    {%- if text is string and not text.rstrip().endswith(<END>) -%}
      {%- set text = text.rstrip() ~ <END> ~ text[text.rstrip() | length:] -%}
      {%- set last_part = [{'type': 'text', 'text': text}] -%}
      {%- set served.content = text if served.content is string else served.content[:-1] + last_part -%}
    {%- endif -%}
  {%- endif -%}
"""
_FINISH = """\
  {%- set served.messages = served.messages + [dict(message, content=served.content) if served.content else message] -%}
{%- endfor -%}
{%- set messages = served.messages %}
"""


def served_template(source: str, tokenizer: Any, tags: Mapping[MediaKind, str], end: str, *, only_last: bool) -> str:
    """Return the template to export. `end` is added to the answers, or with `only_last` to a final one."""
    lines = ""
    if tags and (form := _form_needed(Template(source, tokenizer, tags), tags)) != "lists":
        lines += _AS_STRING.replace("<ONLY_TEXT>", _ONLY_TEXT * (form == "mixed")).replace("<TAGS>", _literal(tags))
    if end:
        lines += _ENDED.replace("<ONLY_LAST>", " and loop.last" * only_last).replace("<END>", _literal(end))
    return _START + lines + _FINISH + source if lines else source


def added_end(writer: TextWriter) -> tuple[str, bool]:
    """Return the token that training adds to an answer, if any, and whether it adds that to the last one alone."""

    def written(*messages: Message) -> tuple[str, str]:
        chat = Conversation(messages)
        ended = writer.write(chat, "assistant", prompt=False, special_tokens="auto").text
        return ended, writer.write(chat, "assistant", prompt=False, special_tokens="auto", end_token="none").text

    try:
        ended, bare = written(QUESTION, ANSWER)
        start = len(common_prefix(ended, bare))
        end = ended[start : start + len(ended) - len(bare)]
        ended, bare = written(QUESTION, ANSWER, QUESTION, ANSWER)
    except BadSampleError:  # the template takes no conversation as plain as these
        return "", False
    return end, len(ended) - len(bare) == len(end)


def _form_needed(template: Template, tags: Mapping[MediaKind, str]) -> ContentForm:
    """Return the plainest form of content that some usual conversation needs."""
    asked = [Message("user", (MediaItem(kind, None), *QUESTION.parts)) for kind in tags]
    forms: list[ContentForm] = ["lists"]
    for question in (QUESTION, *asked):
        for messages in ([question, ANSWER], [SYSTEM, question, ANSWER]):
            with suppress(BadSampleError):
                forms.append(template.choose_form(with_slots(messages), False, _FORMS)[0])
    return max(forms, key=_FORMS.index)


def _literal(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
