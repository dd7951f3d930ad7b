"""What is left of each sample under `max_length`, from numbers alone. Every loader gets its verdicts here."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from mm_datamodule.errors import DataError
from mm_datamodule.index.measure import OpenDataset
from mm_datamodule.index.numbers import MeasuredRow, Numbers, RowIndex
from mm_datamodule.planning.arrays import Ints, ranges
from mm_datamodule.types.layout import Layout, cut_lengths, whole_answer_lengths
from mm_datamodule.types.overlong import Overlong, keeps_answers_whole

NO_LABEL = "none of its tokens is labelled."


class RowStatus(IntEnum):
    """What becomes of a row. Those up to CUT are used, and those from UNLABELLED on count as bad."""

    WHOLE = 0
    CUT = 1
    FILTERED = 2  # by the dataset's filters or length bounds
    DROPPED = 3  # by overlong="drop"
    EXCLUDED = 4  # by the dataset's `exclude`
    IN_EVALUATION = 5  # a training row that the validation or the test data has too
    UNLABELLED = 6  # a cut left no label or would break a prompt, or a group is lost for its length
    BAD = 7


@dataclass(frozen=True, kw_only=True)
class FittedGroups:
    """For rows whose samples are never parted. The arrays have an entry for every sample."""

    shared: Numbers  # the tokens that it takes in a pack from the sample before it in its row
    shared_media: Numbers  # those of them that stand for media
    needs: Ints  # the max_length under which its whole group would fit
    causes: dict[int, str]  # by row, why it is bad although each of its samples is sound


@dataclass(frozen=True, kw_only=True)
class FittedRows:
    """A source's rows and their samples. A row of which only some samples fit counts as cut."""

    index: RowIndex
    # An entry for every row
    statuses: NDArray[np.uint8]
    uncut_lengths: Numbers  # of its longest sample
    firsts: Numbers  # its first sample
    counts: Numbers  # of its samples
    # An entry for every sample of the index
    rows: Numbers
    within_bounds: NDArray[np.bool_]  # of the dataset's own
    usable: NDArray[np.bool_]
    lengths: Numbers
    label_tokens: Numbers
    media_tokens: Numbers
    media_kinds: NDArray[np.uint8]  # a bit for each of MEDIA_KINDS
    groups: FittedGroups | None = None  # for pairs and rated answers

    def samples_of(self, rows: Numbers) -> Ints:
        """Return the usable samples of these rows, in their order."""
        rows = rows[self.statuses[rows] <= RowStatus.CUT]
        samples = ranges(self.firsts[rows], self.counts[rows])
        return samples[self.usable[samples]]

    def overlong_among(self, rows: Numbers) -> Numbers:
        return rows[np.isin(self.statuses[rows], [RowStatus.CUT, RowStatus.UNLABELLED])]


@dataclass(frozen=True, kw_only=True)
class LengthRules:
    """How long a sample may be, and what becomes of one that is longer."""

    max_length: int
    overlong: Overlong
    prompts: bool = False  # the samples have no labels, and a cut would break them
    bounds: tuple[float, float] = (1, np.inf)  # a dataset's own min_length and max_length, which filter its rows
    has_pairs: bool = False  # a row's two samples must differ
    # If each row is one group, and packed: the most slots that one may take, and the tokens between two samples.
    group_slots: int | None = None
    separator: int = 0

    def for_dataset(self, dataset: OpenDataset) -> Self:
        spec = dataset.source.spec
        bounds = spec.min_length or 1, spec.max_length or np.inf
        return replace(self, prompts=dataset.options.prompt_only, has_pairs=dataset.has_pairs, bounds=bounds)

    def overlong_error(self, rows: FittedRows, among: Numbers, describe: Callable[[int], str]) -> DataError | None:
        """Return the error for the first of the rows `among` that is too long, if `overlong` is "raise"."""
        if self.overlong != "raise" or not len(found := rows.overlong_among(among)):
            return None
        if rows.groups and rows.uncut_lengths[found[0]] <= self.max_length:
            return DataError(f"{describe(int(found[0]))}: {rows.groups.causes[int(found[0])]}")
        return DataError(
            f"{describe(int(found[0]))}: the sample has {rows.uncut_lengths[found[0]]:,} tokens, and max_length is "
            f'{self.max_length}.\nRaise max_length, or set overlong="auto" or "drop".'
        )

    def lost_by_cut(self, length: int) -> str:
        loss = "leaves no whole answer" if keeps_answers_whole(self.overlong) else "leaves no label"
        loss = "would break the prompt" if self.prompts else loss
        cause = f"it has {length:,} tokens, and a cut to max_length={self.max_length} {loss}."
        return f"{cause} If images fill it, set image.max_tokens."


def fit_row(layouts: Sequence[Layout], rules: LengthRules, where: Callable[[], str]) -> FittedRows:
    """Fit the samples of one row, which `where` names in an error."""
    rows = fit_rows(RowIndex.from_rows([MeasuredRow(0, layouts)], has_video=False), 1, rules)
    if error := rules.overlong_error(rows, np.zeros(1, np.int32), lambda _: where()):
        raise error
    return rows


def status_of(layout: Layout, rules: LengthRules, where: Callable[[], str]) -> RowStatus:
    return RowStatus(fit_row([layout], rules, where).statuses[0])


def fit_rows(index: RowIndex, count: int, rules: LengthRules) -> FittedRows:
    max_length, (shortest, longest) = rules.max_length, rules.bounds
    rows, uncut, _ = index.samples.T
    owners, starts, ends, kinds = index.media_spans.T
    whole_answers = keeps_answers_whole(rules.overlong) and not rules.prompts
    if whole_answers:
        lengths = whole_answer_lengths(uncut, index.label_spans, index.media_spans, max_length)
    else:
        lengths = cut_lengths(uncut, owners, starts, ends, max_length)
    labels = _tokens_kept(index.label_spans, lengths)
    kept = ends <= lengths[owners]
    media_kinds = np.zeros(len(rows), np.uint8)
    for kind in np.unique(kinds).tolist():
        media_kinds[owners[kept & (kinds == kind)]] |= 1 << kind

    too_long = uncut > max_length
    statuses = np.where(too_long, np.uint8(RowStatus.CUT), np.uint8(RowStatus.WHOLE))
    if rules.prompts:
        statuses[too_long] = RowStatus.UNLABELLED
    else:
        statuses[labels == 0] = RowStatus.BAD
        statuses[too_long & (labels == 0)] = RowStatus.UNLABELLED
    if whole_answers and len(index.alike):  # such a sample is judged as a whole, so it must keep all its answers
        statuses[labels < _tokens_kept(index.label_spans, uncut)] = RowStatus.UNLABELLED
    if rules.overlong == "drop":
        statuses[too_long] = RowStatus.DROPPED
    undivided = uncut.copy()
    if len(index.pieces):
        undivided[np.isin(rows, index.pieces[:, 0])] = index.pieces[:, 4]
    statuses[(undivided < shortest) | (undivided > longest)] = RowStatus.FILTERED
    groups = _fit_groups(index, lengths, statuses, rules) if len(index.alike) else None

    starts = np.flatnonzero(np.diff(rows, prepend=-1))

    def by_row(values: NDArray[Any], blank: int = 0) -> NDArray[Any]:
        spread = np.full(count, blank, values.dtype)
        spread[rows[starts]] = values
        return spread

    row_statuses = np.minimum.reduceat(statuses, starts)
    within_bounds = statuses != RowStatus.FILTERED
    loses_some = np.logical_or.reduceat(within_bounds & (statuses != RowStatus.WHOLE), starts)
    row_statuses[(row_statuses == RowStatus.WHOLE) & loses_some] = RowStatus.CUT
    row_statuses = by_row(row_statuses, RowStatus.FILTERED)
    row_statuses[list(index.causes)] = RowStatus.BAD
    return FittedRows(
        index=index,
        statuses=row_statuses,
        uncut_lengths=by_row(np.maximum.reduceat(uncut, starts)),
        firsts=by_row(starts.astype(np.int32)),
        counts=by_row(np.diff(starts, append=len(rows)).astype(np.int32)),
        rows=rows.copy(),
        within_bounds=within_bounds,
        usable=statuses <= RowStatus.CUT,
        lengths=lengths,
        label_tokens=labels,
        media_tokens=np.minimum(_tokens_kept(index.media_spans, lengths), lengths),
        media_kinds=media_kinds,
        groups=groups,
    )


def _fit_groups(index: RowIndex, lengths: Numbers, statuses: NDArray[np.uint8], rules: LengthRules) -> FittedGroups:
    """Give all the samples of each row one status, in `statuses`: a group is used whole or not at all."""
    rows, uncut, limits = index.samples.T
    is_later = np.diff(rows, prepend=-1) == 0
    starts, shared = np.flatnonzero(~is_later), limits * is_later
    sizes = np.diff(starts, append=len(rows))
    extra = rules.separator * (is_later & (shared == 0)) - shared
    slots, uncut_slots = (np.add.reduceat(own + extra, starts, dtype=np.int64) for own in (lengths, uncut))
    side_by_side = -(-uncut_slots * rules.max_length // rules.group_slots) if rules.group_slots else 0
    needs = np.repeat(np.maximum(np.maximum.reduceat(uncut, starts), side_by_side), sizes)
    joint = np.maximum.reduceat(statuses, starts)
    joint[np.logical_or.reduceat(statuses == RowStatus.FILTERED, starts)] = RowStatus.FILTERED
    alike, causes = np.maximum.reduceat(index.alike, starts), {}
    is_same = rules.has_pairs & (np.maximum.reduceat(lengths, starts) <= alike)
    for group in np.flatnonzero((joint <= RowStatus.CUT) & is_same).tolist():
        first = starts[group]
        was_cut = uncut[first : first + 2].max() > alike[group]
        when = f" after the cut to max_length={rules.max_length}" if was_cut else ""
        causes[int(rows[first])] = f"its chosen and rejected sides are the same{when}, so it has nothing to teach."
        joint[group] = RowStatus.UNLABELLED if was_cut else RowStatus.BAD
    for group in np.flatnonzero((joint <= RowStatus.CUT) & (slots > (rules.group_slots or np.inf))).tolist():
        causes[int(rows[starts[group]])] = (
            f"its prompt and its {sizes[group]} answers take {slots[group]:,} token slots, and a micro-batch has "
            f"{rules.group_slots:,}. Raise micro_batch_size, so that they fit side by side."
        )
        joint[group] = RowStatus.DROPPED if rules.overlong == "drop" else RowStatus.UNLABELLED
    statuses[:] = np.repeat(joint, sizes)
    return FittedGroups(shared=shared, shared_media=_tokens_kept(index.media_spans, shared), needs=needs, causes=causes)


def _tokens_kept(spans: Numbers, lengths: Numbers) -> Numbers:
    owners, starts, ends = spans.T[:3]
    kept = np.maximum(np.minimum(ends, lengths[owners]) - starts, 0)
    return np.bincount(owners, kept, len(lengths)).astype(np.int32)
