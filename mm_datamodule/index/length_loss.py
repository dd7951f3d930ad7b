"""Counting the labels and media that `max_length` costs some fitted rows."""

from collections import Counter

import numpy as np
from numpy.typing import NDArray

from mm_datamodule.index.fitting import FittedRows, RowStatus
from mm_datamodule.index.numbers import Numbers
from mm_datamodule.types.layout import answer_ends
from mm_datamodule.types.overlong import LengthLoss

_SOUND = np.isin(list(RowStatus), [RowStatus.WHOLE, RowStatus.CUT, RowStatus.DROPPED, RowStatus.UNLABELLED])


def length_loss(fitted: FittedRows, rows: Numbers) -> LengthLoss:
    """Of `rows`, those that are bad or are left out on purpose do not count."""
    is_counted = np.zeros(len(fitted.statuses), np.bool_)
    is_counted[rows] = _SOUND[fitted.statuses[rows]]
    counted = is_counted[fitted.rows] & fitted.within_bounds
    kept = fitted.lengths * fitted.usable
    spans = fitted.index.label_spans[counted[fitted.index.label_spans[:, 0]]]
    owners, starts, ends = spans.T
    lost = ends - np.maximum(np.minimum(kept[owners], ends), starts)
    loss = LengthLoss(labels=int((ends - starts).sum(dtype=np.int64)))
    loss.media, loss.lost_media = _media_items(fitted, counted, kept)
    if loss.lost_media:
        is_bare_piece = counted & np.isin(fitted.rows, fitted.index.pieces[:, 0])
        is_bare_piece[owners] = False  # these have labels
        loss.lost_in_documents = int(is_bare_piece[fitted.index.media_spans[:, 0]].sum())
    if (is_lost := lost > 0).any():
        owners, lost = owners[is_lost], lost[is_lost]
        needs = fitted.groups.needs[owners] if fitted.groups else answer_ends(spans[is_lost], fitted.index.media_spans)
        lengths, places = np.unique(needs, return_inverse=True)
        loss.needs = Counter(dict(zip(lengths.tolist(), np.bincount(places, lost).astype(int).tolist(), strict=True)))
        loss.lost_labels, loss.rows = loss.needs.total(), len(np.unique(fitted.rows[owners]))
    return loss


def _media_items(fitted: FittedRows, counted: NDArray[np.bool_], kept: Numbers) -> tuple[int, int]:
    """Return how many items there are, and how many are lost. A row's samples repeat items, unless they are pieces."""
    owners, _, ends, _ = fitted.index.media_spans.T
    if not len(owners):
        return 0, 0
    firsts = fitted.firsts[fitted.counts > 0]
    has_pieces = np.isin(fitted.rows[firsts], fitted.index.pieces[:, 0])

    def total(items: NDArray[np.bool_]) -> int:
        counts = np.bincount(owners[items], minlength=len(counted)) * counted
        return int(np.where(has_pieces, np.add.reduceat(counts, firsts), np.maximum.reduceat(counts, firsts)).sum())

    items = total(counted[owners])
    return items, items - total(ends <= kept[owners])
