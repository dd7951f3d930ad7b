"""Makes a sample of a dataset's row that is already tokenised."""

import re
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from mm_datamodule.encoding.fields import MEDIA_FIELDS, TOKEN_FIELDS, masks_in, token_tensors
from mm_datamodule.encoding.rules import BatchRules
from mm_datamodule.errors import AmbiguousRowError, BadSampleError
from mm_datamodule.sources.fields.vocabulary import is_webdataset_row
from mm_datamodule.types.conversation import EncodedRow
from mm_datamodule.types.notices import WEIGHTED, Notice
from mm_datamodule.types.sample import IGNORED, Sample

_FOR_THE_MODEL = frozenset(TOKEN_FIELDS).union(*MEDIA_FIELDS.values())
_PROMPT_LENGTH = re.compile(r"(?:prompt|prefix|context|query|source)_(?:len|lens|length|lengths)")
_FEWEST_TO_SHOW_A_SHIFT = 8  # labels
_ALL_TOKENS = "To train on every token, set `columns: {input_ids: input_ids, labels: input_ids}` on the dataset."


@dataclass(frozen=True, kw_only=True)
class TokenisedPiece(EncodedRow):
    """One sample of a long tokenised row. It has been read already, so it has no fields."""

    sample: Sample


def read_tokenised(row: EncodedRow, rules: BatchRules, *, prompt: bool) -> tuple[Sample, tuple[Notice, ...]]:
    """Return the row's sample and its notices. Masks are applied, and stay in the sample like any per-token field."""
    if isinstance(row, TokenisedPiece):
        return row.sample, ()
    fields = {name: value for name, value in row.fields.items() if name not in row.passed_on}
    masks = masks_in(fields)
    per_token: dict[str, Tensor] = {}
    for name in (*row.token_fields, *masks):
        if name not in _FOR_THE_MODEL:
            per_token |= _token_field(row, name)
    sample = rules.adopt(fields)
    tokens = sample.tokens | {name: values for name, values in per_token.items() if name in sample.extras}
    # An ignored field stays in the sample as it is, but a loss_mask is still joined like the tokens.
    as_they_are = {name: row.fields[name] for name in row.passed_on if name not in _FOR_THE_MODEL}
    if "loss_mask" in row.passed_on:
        tokens |= token_tensors(row.fields, ["loss_mask"])
    weights = _weights(row.weight, {name: tokens[name] for name in masks if name in tokens}, len(sample))
    if not prompt and row.fields.get("labels") is not None:
        _check_labels(tokens["input_ids"], tokens["labels"])
    elif not prompt and not masks and tokens["labels"].equal(tokens["input_ids"]):
        for name in sample.extras:
            _check_chooses_no_labels(name, tokens.get(name))
    if isinstance(lengths := sample.extras.get("seq_lengths"), list) and len(lengths) > 1:
        raise BadSampleError("it has seq_lengths, as if already packed. Give one sample in each row.")
    sample = replace(sample, tokens=tokens, extras={k: v for k, v in sample.extras.items() if k not in tokens})
    structures = [name for name, value in sample.extras.items() if _is_structure(value)]
    spread = "json" if is_webdataset_row(row.fields) else None
    unread = [Notice(name, "unread", "column") for name in structures if name != spread]
    if prompt:
        return _as_prompt(sample), ()
    if not sample.label_tokens:
        raise BadSampleError("the row has no token to train on.")
    notices = [WEIGHTED, *unread] if weights else unread
    return replace(sample, extras=sample.extras | as_they_are, weights=weights), tuple(notices)


def _weights(weight: float, masks: dict[str, Tensor], length: int) -> tuple[tuple[int, int, float], ...]:
    """Return the spans whose weight is not 1. A mask's values other than 0 multiply the row's weight."""
    weights = torch.full((length,), weight, dtype=torch.float64)
    for name, mask in masks.items():
        if not (mask.isfinite() & (mask >= 0)).all():
            raise BadSampleError(f"its {name} holds a weight that is no number of at least 0. Mend it.")
        weights *= mask.double().masked_fill(mask == 0, 1)
    values, counts = weights.unique_consecutive(return_counts=True)
    spans = zip(counts.cumsum(0).tolist(), counts.tolist(), values.tolist(), strict=True)
    return tuple((end - count, end, value) for end, count, value in spans if value != 1)


def _token_field(row: EncodedRow, name: str) -> dict[str, Tensor]:
    try:
        return token_tensors(row.fields, [name])
    except BadSampleError as error:
        raise BadSampleError(f"{error} To pass over it, set `ignore: [{name}]` on the dataset.") from error


def _check_labels(ids: Tensor, labels: Tensor) -> None:
    """Refuse labels that another trainer would understand, and a transformers model does not."""
    is_other = (labels != IGNORED) & (labels != ids)
    if not is_other.any():
        return
    if (lowest := int(labels[is_other].min())) < 0:
        raise BadSampleError(f"its labels hold {lowest}. Write {IGNORED} at the tokens that are not to be trained on.")
    if is_other[:-1].sum() >= _FEWEST_TO_SHOW_A_SHIFT and (labels[:-1] == ids[1:])[is_other[:-1]].all():
        raise BadSampleError(
            "each of its labels is the next token, and the model would shift them again. Put each label at its own "
            f"token. {_ALL_TOKENS}"
        )


def _check_chooses_no_labels(name: str, values: Tensor | None) -> None:
    """Stop if an unknown field is a prompt's length, or has `values` for each token that are labels or a mask."""
    distinct = [] if values is None else values.unique().tolist()
    if _PROMPT_LENGTH.fullmatch(str(name)):
        remedy = f"If it does, have a `transform` write labels that are {IGNORED} in the prompt."
    elif IGNORED in distinct:
        remedy = f"If it holds the labels, set `columns: {{labels: {name}}}`."
    elif distinct == [0, 1] and name not in ("special_tokens_mask", "token_type_ids"):
        remedy = f"If it is 1 at the tokens to train on, set `columns: {{loss_mask: {name}}}`."
    else:
        return
    raise AmbiguousRowError(
        f"the tokenised row has no labels, and its column {name!r} may say which tokens to train on. {remedy} "
        + _ALL_TOKENS
    )


def _is_structure(value: object) -> bool:
    """The parser lists a row's unread texts and numbers. Tensors come from a user's code, for that code to read."""
    first = value[0] if isinstance(value, list) and value else None
    return bool(value) if isinstance(value, dict) else isinstance(first, int | float | list | dict)


def _as_prompt(sample: Sample) -> Sample:
    """Remove the labels, and the final answer too if the labels show where it starts."""
    spans = sample.layout().label_spans
    if spans and spans[-1][0] > 1:
        sample = sample.cut(spans[-1][0])
    if not len(sample):
        raise BadSampleError("nothing is left of the row without its final answer.")
    return sample.as_prompt()
