"""Reads from a model's processor and config which of its tokens belong to media, and which end generation."""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any, TypeAlias

import torch
from torch import Tensor

from mm_datamodule.encoding.fields import TOKEN_TYPES
from mm_datamodule.encoding.media.modality import Modality
from mm_datamodule.encoding.text.writer import MediaSpellings
from mm_datamodule.types.conversation import MEDIA_KINDS, MediaKind

PlaceholderIds: TypeAlias = dict[MediaKind, list[int]]

_MEDIA_TOKEN_ATTRIBUTE = re.compile(r"(\w+_)?(image|video|audio|vision|[be]o[ia])(_\w+)?_token")


def tokenizer_of(processor: Any) -> Any:
    """A text model's processor is its tokenizer."""
    return getattr(processor, "tokenizer", processor)


def placeholder_ids(processor: Any, config: Any, own: Mapping[MediaKind, str]) -> PlaceholderIds:
    """Collect each kind's placeholder ids from the processor, the config and a user's `own` placeholders."""
    found = {}
    for kind in MEDIA_KINDS:
        listed = getattr(processor, f"{kind}_token_ids", None)  # a tokenizer that names the token gives one id
        numbers = [
            *(listed if isinstance(listed, list | tuple) else [listed]),
            getattr(config, f"{kind}_token_id", None),
            tokenizer_of(processor).added_tokens_encoder.get(own[kind]) if kind in own else None,
        ]
        found[kind] = list(dict.fromkeys(number for number in numbers if isinstance(number, int)))
    return found


def media_spellings(processor: Any, modalities: Mapping[MediaKind, Modality], ids: PlaceholderIds) -> MediaSpellings:
    """Collect the text of all tokens that belong to media, which a row's own text may not spell."""
    tokenizer, each = tokenizer_of(processor), modalities.values()
    numbers = [number for own in ids.values() for number in own] if modalities else []
    named = vars(processor) | tokenizer.special_tokens_map
    return MediaSpellings(
        tags={kind: modality.tag for kind, modality in modalities.items()},
        tag_tokens=[text for one in each for text in (one.opening, one.placeholder, one.closing) if text],
        slots={*(one.placeholder for one in each), *filter(None, tokenizer.convert_ids_to_tokens(numbers))},
        others=[str(token) for name, token in named.items() if _MEDIA_TOKEN_ATTRIBUTE.fullmatch(name)],
    )


def eos_tokens(tokenizer: Any, config: Any) -> list[str]:
    """Return the tokenizer's EOS token, and then those that the config names."""
    named = [getattr(one, "eos_token_id", None) for one in (config, config and config.get_text_config())]
    ids = [number for one in named for number in (one if isinstance(one, list | tuple) else [one])]
    added = tokenizer.added_tokens_decoder
    return [*filter(None, [tokenizer.eos_token]), *(added[number].content for number in ids if number in added)]


def find_token_type_field(processor: Any) -> str | None:
    """Run the processor on a short text, to see in which field, if any, it marks the media tokens."""
    fields: Collection[str] = ()
    with suppress(Exception):  # from a processor that takes no text without media
        fields = processor(text=["a"])
    return next((name for name in ("mm_token_type_ids", "token_type_ids") if name in fields), None)


def token_types(processor: Any, input_ids: Tensor, ids: PlaceholderIds) -> Tensor:
    """Return the values of that field: 0 for text, and for a placeholder the number of its kind."""
    from transformers import ProcessorMixin

    types = torch.zeros_like(input_ids)
    usual = getattr(ProcessorMixin, "create_mm_token_type_ids", None)
    # A processor may have a rule of its own. GLM's frames are image tokens, which count as video inside a video.
    if getattr(type(processor), "create_mm_token_type_ids", usual) is not usual:
        return types.add_(torch.as_tensor(processor.create_mm_token_type_ids([input_ids.tolist()])[0]))
    for kind, numbers in ids.items():
        for number in numbers:
            types.masked_fill_(input_ids == number, TOKEN_TYPES[kind])
    return types
