"""Digests of a sample's prefixes, by which the planner finds samples that begin alike.

A digest for every length would be larger than the data, so only some lengths are hashed: those at which samples are
likely to part, which are the edges of turns and of media items, and a grid between them. The grid is finer towards a
sample's end, so the tokens lost by stopping at a hashed length are few beside those that the sample computes anyway.
"""

from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mm_datamodule.types.layout import Content, Layout

_SHORTEST_PREFIX = 16  # of text; a shorter trunk would not pay
_LEAST_SPACING = 8
_MOST_SPACING = 64  # in the first 4,096 tokens; from there on it doubles with the depth
_MULTIPLIER = 0x9E3779B97F4A7C15


class SampleHashes(NamedTuple):
    limit: int  # the most tokens that the sample may take from another
    depths: list[int]  # the hashed lengths, ascending
    media_depths: list[int]  # the media tokens within each
    digests: NDArray[np.uint64]
    alike: int | None = None  # in a row that is one group: how many tokens it begins with like the sample before


def turn_tokens(tokenizer: Any) -> NDArray[np.bool_]:
    """Return a table by token id of those that may open or close a turn. Its last entry stands for all higher ids."""
    added = list(getattr(tokenizer, "added_tokens_decoder", ()))
    table = np.zeros(max(added, default=0) + 2, np.bool_)
    table[added] = True
    return table


def hash_row(samples: Sequence[tuple[Layout, Content]], is_turn_token: NDArray[np.bool_]) -> list[SampleHashes]:
    """Hash a row's samples. They are all at hand, so the exact length at which each parts from the next is hashed."""
    digests = [_running_digests(layout, content) for layout, content in samples]
    # A branch must hold the token that predicts its first label.
    limits = [
        _outside_media(min(layout.label_spans[0][0] - 1, len(own)), layout) if layout.label_spans else 0
        for (layout, _), own in zip(samples, digests, strict=True)
    ]
    partings = [0]
    for number, (before, own) in enumerate(pairwise(digests), 1):
        most = min(len(before), limits[number])
        differ = np.flatnonzero(before[:most] != own[:most])
        parting = _outside_media(int(differ[0]) if len(differ) else most, samples[number][0])
        partings.append(_outside_media(parting, samples[number - 1][0]))
    partings.append(0)

    hashes = []
    for number, ((layout, content), limit) in enumerate(zip(samples, limits, strict=True)):
        hashed = {*_likely_partings(layout, content, limit, is_turn_token), *partings[number : number + 2]}
        hashes.append(_hashes_at(sorted(hashed - {0}), limit, layout, digests[number]))
    return hashes


def hash_group(samples: Sequence[tuple[Layout, Content]], is_turn_token: NDArray[np.bool_]) -> list[SampleHashes]:
    """Hash a row that is one group. A later sample's limit is what it takes from the sample before it.

    The first one stands for the group. Its limit is the trunk of them all, since only that can be shared with others.
    """
    digests = [_running_digests(layout, content) for layout, content in samples]
    first, content = samples[0]
    later = []
    for ((before, _), theirs), ((layout, _), own) in pairwise(zip(samples, digests, strict=True)):
        most = min(len(theirs), len(own))
        differ = np.flatnonzero(theirs[:most] != own[:most])
        alike = int(differ[0]) if len(differ) else most
        shared = min(alike, before.label_spans[0][0] - 1, layout.label_spans[0][0] - 1)
        shared = _outside_media(_outside_media(shared, before), layout)
        later.append(_hashes_at([], shared, layout, own)._replace(alike=alike))
    alone = _outside_media(min(first.label_spans[0][0] - 1, len(digests[0])), first)
    trunk = min((one.limit for one in later), default=alone)
    depths = sorted({*_likely_partings(first, content, trunk, is_turn_token), trunk} - {0})
    return [_hashes_at(depths, trunk, first, digests[0])._replace(alike=0), *later]


def _hashes_at(depths: list[int], limit: int, layout: Layout, digests: NDArray[np.uint64]) -> SampleHashes:
    media = [0] * len(depths)
    for start, end, _ in layout.media_spans:
        media = [sofar + (end - start) * (end <= depth) for sofar, depth in zip(media, depths, strict=True)]
    return SampleHashes(limit, depths, media, digests[[depth - 1 for depth in depths]])


def _likely_partings(layout: Layout, content: Content, limit: int, is_turn_token: NDArray[np.bool_]) -> list[int]:
    depths, text_start = [], 0
    for start, end in [*((start, end) for start, end, _ in layout.media_spans if end <= limit), (limit, limit)]:
        depth = max(text_start, _SHORTEST_PREFIX)
        if depth < start:
            depths += (is_turn_token.take(content.ids[depth:start], mode="clip").nonzero()[0] + (depth + 1)).tolist()
        while depth < start:
            depths.append(depth)
            wanted = max(min((layout.length - depth) // 8, max(_MOST_SPACING, depth // 32)), _LEAST_SPACING)
            spacing = 1 << (wanted.bit_length() - 1)  # powers of two, so that a finer grid has a coarser one's lengths
            depth += spacing - depth % spacing
        if start >= _SHORTEST_PREFIX:
            depths.append(start)
        if start < end:
            depths.append(end)
        text_start = end
    return depths


def _outside_media(depth: int, layout: Layout) -> int:
    return next((start for start, end, _ in layout.media_spans if start < depth < end), depth)


def _running_digests(layout: Layout, content: Content) -> NDArray[np.uint64]:
    """Return the digest of each prefix: the sum of its tokens, each times a random number that its place has."""
    values = content.ids.astype(np.uint64)
    values += np.uint64(1) if content.salts is None else content.salts + np.uint64(1)
    for (start, end, _), identity in zip(layout.media_spans, content.media, strict=False):
        values[end - 1] = ((int(values[end - 1]) + start) * _MULTIPLIER + identity) % 2**64
    values *= _random_odd_numbers(len(values).bit_length())[: len(values)]
    return values.cumsum()


@cache
def _random_odd_numbers(count_in_bits: int) -> NDArray[np.uint64]:
    return np.random.PCG64(0).random_raw(1 << count_in_bits) | np.uint64(1)
