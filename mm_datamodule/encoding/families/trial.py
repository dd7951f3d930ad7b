"""Compares what we make of an unknown model's media, one item at a time, with what its processor makes of many."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from mm_datamodule.encoding.families.base import Family
from mm_datamodule.encoding.families.stock import Call, media_fields
from mm_datamodule.encoding.fields import TOKEN_FIELDS
from mm_datamodule.encoding.rules import join_tensors
from mm_datamodule.errors import DataError
from mm_datamodule.types.sample import Sample

_BEFORE, _AFTER = "a:", "?"


def difference(family: Family, calls: Sequence[Call]) -> str | None:
    """Return how our batch of these items, which are of one kind, differs from the processor's, if it does."""
    try:
        ours = join_tensors([call.tensors for call in calls])
    except DataError as error:
        return str(error).partition(". ")[0]
    tag = calls[0].modality.tag
    try:
        apart = _process(family, [_BEFORE + tag + _AFTER] * len(calls), _in_one_call(calls))
    except Exception as error:  # whatever a processor that we do not know raises
        return f"its processor fails on a batch of them ({error!r})"
    for name, theirs in media_fields(apart).items():
        if not _alike(name, ours.get(name), theirs):
            return f"its processor batches {name} in a way of its own"
    for number, call in enumerate(calls):
        if field := _token_field_that_differs(family, apart, number, _BEFORE + call.text + _AFTER):
            return f"its processor writes {field} in a way of its own"
    return _difference_in_one_sample(family, calls[:2]) if len(calls) > 1 else None


def _difference_in_one_sample(family: Family, calls: Sequence[Call]) -> str | None:
    media = _in_one_call(calls)
    media |= {name: [[item for [item] in media[name]]] for name in ("images", "videos") if name in media}
    try:
        together = _process(family, [_BEFORE.join(call.modality.tag for call in calls)], media)
    except Exception:  # some processors take one item for each text, so there is nothing to compare with
        return None
    if _token_field_that_differs(family, together, 0, _BEFORE.join(call.text for call in calls)):
        return "an item's tokens depend on the other items of its sample"
    return None


def _in_one_call(calls: Sequence[Call]) -> dict[str, Any]:
    return {
        name: [entry for call in calls for entry in call.media[name]] if isinstance(value, list) else value
        for name, value in calls[0].media.items()
    }


def _process(family: Family, texts: list[str], media: Mapping[str, Any]) -> Any:
    tokenizer = family.tokenizer
    pad_token = tokenizer.pad_token
    tokenizer.pad_token = pad_token or tokenizer.eos_token
    try:
        text_options = {"add_special_tokens": False, "padding": True}  # as plain options, they would pad sounds too
        return family.processor(text=texts, text_kwargs=text_options, return_tensors="pt", **media)
    finally:
        tokenizer.pad_token = pad_token


def _alike(name: str, ours: Any, theirs: Any) -> bool:
    """Features and masks are compared by shape alone, since a processor's own padding changes them at the edge."""
    if not (isinstance(ours, Tensor) and isinstance(theirs, Tensor)):
        return isinstance(ours, list) and isinstance(theirs, list | tuple) and len(ours) == len(theirs)
    return ours.shape == theirs.shape and (
        ours.is_floating_point() or name.endswith("_mask") or torch.equal(ours, theirs)
    )


def _token_field_that_differs(family: Family, fields: Any, row: int, text: str) -> str | None:
    ids = torch.tensor(family.tokenizer(text, add_special_tokens=False)["input_ids"])
    ours = family.complete(Sample({"input_ids": ids})).tokens
    real = fields["attention_mask"][row].bool() if "attention_mask" in fields else slice(None)
    for name in (name for name in TOKEN_FIELDS if name in fields and name != "labels"):
        if name not in ours or fields[name].ndim != 2 or not torch.equal(ours[name], fields[name][row, real].long()):
            return name
    return None
