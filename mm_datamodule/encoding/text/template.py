"""Runs a model's Jinja chat template, and passes it messages in a form that it understands."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from functools import partial
from itertools import count
from typing import Any, Literal, TypeAlias

from jinja2 import TemplateError

from mm_datamodule.errors import BadSampleError, ConfigError
from mm_datamodule.types.conversation import MediaKind, Message

# A message's content is always a list of parts, a list only if it has media, or always a string.
ContentForm: TypeAlias = Literal["lists", "mixed", "strings"]
Tools: TypeAlias = Sequence[Mapping[str, Any]]
Render: TypeAlias = Callable[[Sequence[Message], bool], str]  # the flag asks for the generation prompt

SLOT = re.compile(r"@@(\d+)@@")  # replaces a message's text when we render only to learn what the template writes
_TODAY = datetime(2024, 7, 26)  # some templates write the date, and a sample must be the same on every day of a run


class Template:
    """A compiled chat template. `tags` is the text written for each kind of media when content is a string."""

    def __init__(self, source: str, tokenizer: Any, tags: Mapping[MediaKind, str], **variables: Any) -> None:
        self._render, self._tags = partial(_compile(source, tokenizer), **variables), tags

    def render(self, messages: Sequence[Message], prompt: bool, *, form: ContentForm, tools: Tools = ()) -> str:
        turns = [self._turn(message, form) for message in messages]
        try:
            return self._render(messages=turns, tools=list(tools) or None, add_generation_prompt=prompt)
        except (TemplateError, TypeError, ValueError, LookupError) as error:  # all raised by the template's own code
            raise BadSampleError(f"the chat template rejects the conversation: {error}") from error

    def choose_form(
        self, slotted: Sequence[Message], prompt: bool, forms: Sequence[ContentForm], tools: Tools = ()
    ) -> tuple[ContentForm, str]:
        """Return the first form in which the template writes every slot of `slotted`, and the text that it writes."""
        errors = []
        for form in forms:
            try:
                text = self.render(slotted, prompt, form=form, tools=tools)
                _check_slots(slotted, text)
                return form, text
            except BadSampleError as error:
                errors.append(error)
        raise errors[0]

    def _turn(self, message: Message, form: ContentForm) -> dict[str, Any]:
        parts = message.parts or ("",)
        content: str | list[dict[str, str]]
        if form == "strings" or (form == "mixed" and all(isinstance(part, str) for part in parts)):
            content = "".join([part if isinstance(part, str) else self._tags[part.kind] for part in parts])
        else:
            content = [{"type": "text", "text": p} if isinstance(p, str) else {"type": p.kind} for p in parts]
        turn = {"role": message.role, "content": content}
        if message.extras:
            turn |= {name: value for name, value in message.extras.items() if value is not None}
            if "reasoning_content" in turn:
                turn.setdefault("thinking", turn["reasoning_content"])  # as some templates call it
        return turn


def with_slots(messages: Sequence[Message]) -> list[Message]:
    """Return the same messages with their texts replaced by the slots @@0@@, @@1@@ and so on."""
    slots = (f"@@{number}@@" for number in count())
    return [replace(m, parts=tuple(next(slots) if isinstance(p, str) else p for p in m.parts)) for m in messages]


def try_render(render: Render, messages: Sequence[Message], prompt: bool) -> str | None:
    """Return None if the template rejects the messages, as it may for the beginning of a valid conversation."""
    try:
        return render(messages, prompt)
    except BadSampleError:
        return None


def left_out(what: str) -> BadSampleError:
    return BadSampleError(f"the chat template leaves out {what}. Set chat_template to one that writes it.")


def _compile(source: str, tokenizer: Any) -> Callable[..., str]:
    """`apply_chat_template` spends longer on checking its arguments than on rendering, so we skip it where we can."""
    try:
        from transformers.utils.chat_template_utils import _compile_jinja_template

        compiled = _with_remembered_checks(_compile_jinja_template("").environment).from_string(source)
    except (ImportError, AttributeError):  # the function is private, so a later transformers may not have it
        if "strftime_now" in source:  # the public interface cannot fix the date
            raise ConfigError("The chat template writes today's date. Set chat_template to one without.") from None
        public = partial(tokenizer.apply_chat_template, chat_template=source, tokenize=False)
        return lambda messages, **options: public(messages, **options)
    except TemplateError as error:
        raise ConfigError(f"chat_template is not valid Jinja: {error}") from error
    compiled.globals = dict(compiled.globals)  # each render copies them, and a ChainMap is slow to copy
    return partial(compiled.render, tokenizer.special_tokens_map | {"documents": None, "strftime_now": _TODAY.strftime})


def _with_remembered_checks(sandbox: Any) -> Any:
    """Copy a Jinja sandbox so that it judges each attribute of a type once. That check is much of a render's time."""
    verdicts: dict[tuple[type, str], bool] = {}

    def is_safe_attribute(owner: Any, name: str, value: Any) -> bool:
        if (key := (type(owner), name)) not in verdicts:
            verdicts[key] = sandbox.is_safe_attribute(owner, name, value)
        return verdicts[key]

    copy = sandbox.overlay()
    copy.is_safe_attribute = is_safe_attribute
    return copy


def _check_slots(slotted: Sequence[Message], text: str) -> None:
    written = {slot[0] for slot in SLOT.finditer(text)}
    for number, message in enumerate(slotted, start=1):
        if not written.issuperset(part for part in message.parts if isinstance(part, str)):
            raise left_out(f"the text of message {number} ({message.role})")
    if re.search(r"""['"]text['"]: ['"]@@\d+@@['"]|\{'type': '(image|video|audio)'\}""", text):
        raise BadSampleError(
            "the chat template prints a message's list of parts as Python text, which the model would be trained on. "
            "Set chat_template to one that writes each part."
        )
