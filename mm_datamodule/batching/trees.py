"""Packs in which the tokens that samples begin with alike are computed once.

Three samples, `a b c d`, `a b c e` and `a f`, have `shared` 0, 3 and 1. Their pack is `a b c d | e | f`. Each sample is
one segment of queries, and its keys are its whole path: for the second, the slots of `a b c` and then that of `e`.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from mm_datamodule.encoding.rules import BatchRules
from mm_datamodule.errors import ConfigError, DataError
from mm_datamodule.types.sample import IGNORED, EncodedMedia, Sample


def has_builtin_adapt_pack(rules: BatchRules) -> bool:
    """Return whether `adapt_pack` is from this package.

    Ours change a pack only to suit stock attention, so a tree can skip them. A user's may do something that it needs.
    """
    return type(rules).adapt_pack.__module__.startswith("mm_datamodule.")


def check_rules_take_trees(rules: BatchRules) -> None:
    if not has_builtin_adapt_pack(rules):
        raise ConfigError(
            f"{type(rules).__name__} has an adapt_pack of its own. That expects whole samples, and in a tree they "
            "lack their shared tokens. Turn share_prefixes off."
        )


def without_shared_prefixes(samples: Sequence[Sample]) -> list[Sample]:
    """Check what each sample says that it shares, and return the samples without those tokens and media."""
    parts = []
    path: list[EncodedMedia] = []  # the media of the sample before, as they went into the batch
    for number, sample in enumerate(samples):
        shared = sample.shared
        if shared and (fault := sharing_fault(sample, samples[number - 1] if number else None, path)):
            raise DataError(f"Sample {number} of this pack cannot share its first {shared} tokens: {fault}.")
        own = [item for item in sample.media if not shared or item.end > shared]
        path = [item for item in path if shared and item.end <= shared] + own
        tokens = {name: values[..., shared:] for name, values in sample.tokens.items()}
        media = tuple(replace(item, start=item.start - shared, end=item.end - shared) for item in own)
        parts.append(replace(sample, tokens=tokens, media=media))
    return parts


def sharing_fault(sample: Sample, before: Sample | None, path: Sequence[EncodedMedia]) -> str | None:
    """Return why `sample.shared` is wrong, or None if it is right. `path` has the media of the sample before."""
    shared = sample.shared
    if before is None or not 0 < shared <= min(len(before), len(sample) - 1):
        return "it needs a sample before it that has as many, and at least one token of its own"
    if "labels" in sample.tokens and (sample.tokens["labels"][1 : shared + 1] != IGNORED).any():
        return "it must keep its labels, and the token that predicts the first of them"
    if any(item.start < shared < item.end for item in (*sample.media, *path)):
        return "they end inside a media item"
    for name in sorted((sample.tokens.keys() | before.tokens.keys()) - {"labels"}):
        if (_leading(sample, name, shared) != _leading(before, name, shared)).any():
            return f"its {name} differ from those of the sample before it"
    # A shared item need not be loaded again, but one that was must be the same.
    earlier = {(item.start, item.end, item.kind): item.tensors for item in path if item.start < item.end}
    for item in sample.media:
        for name, values in item.tensors.items() if item.start < item.end <= shared else ():
            other = earlier.get((item.start, item.end, item.kind), {}).get(name)
            if values is not other and not (other is not None and torch.equal(*map(torch.as_tensor, (values, other)))):
                return f"the {name} of its {item.kind} differ from those of the sample before it"
    return None


def _leading(sample: Sample, name: str, count: int) -> Tensor:
    if name in sample.tokens:
        return sample.tokens[name][..., :count]
    return torch.arange(count) if name == "position_ids" else torch.zeros(count)
