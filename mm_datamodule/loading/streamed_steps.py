"""Steps that are made on the fly. Each worker measures its own shard of the rows, and packs them from a buffer."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, count, islice
from typing import NamedTuple

import numpy as np
import torch.utils.data

from mm_datamodule.batching.batch_info import BatchInfo
from mm_datamodule.batching.buffer import PackBuffer, unshared
from mm_datamodule.batching.divisors import label_total
from mm_datamodule.batching.lockstep import rank_count, steps_in_lockstep
from mm_datamodule.errors import BadSampleError, ConfigError, DataError, UserError
from mm_datamodule.index.bad_rows import BadRow, BadRowPolicy
from mm_datamodule.index.fitting import NO_LABEL, RowStatus, fit_row
from mm_datamodule.index.length_loss import length_loss
from mm_datamodule.index.measure import notices_of
from mm_datamodule.index.noticed import noticed_in
from mm_datamodule.loading.assembler import Assembler
from mm_datamodule.loading.batch_log import BatchLog
from mm_datamodule.loading.micro_batch import MicroBatch
from mm_datamodule.loading.samples import WantedSample, with_row
from mm_datamodule.loading.workers import in_workers, raise_sent_errors
from mm_datamodule.planning.steps import SampleKey
from mm_datamodule.run.left_out import LeftOut, left_out_sentences
from mm_datamodule.run.lost_labels import enforce_loss, report_loss
from mm_datamodule.run.ranks import Ranks, gather, is_first_process
from mm_datamodule.run.stream_progress import EpochStart, RankProgress, StreamProgress, WorkerProgress
from mm_datamodule.run.stream_rows import RowStream, StreamedRow
from mm_datamodule.run.streamed_split import StreamedSplit
from mm_datamodule.types.notices import Notice, NoticeCounts
from mm_datamodule.types.overlong import LengthLoss
from mm_datamodule.types.token_table import TokenTable

logger = logging.getLogger(__name__)
_BUFFER_SIZE = 200
_SHARE_PROGRESS_EVERY = 32  # micro-batches of a rank, rounded up to whole steps
_MOST_BAD_ROWS_BETWEEN_PACKS = 1000
_MOST_LEFT_OUT_AT_FIRST = 200_000  # rows of a worker before any other. A stream of only such rows may have no end.
_MOST_NOTICES = 1000
_LEFT_OUT = {
    RowStatus.EXCLUDED: Notice("it is left out, as are any others that `exclude` lists."),
    RowStatus.IN_EVALUATION: Notice("it is left out, as are any others that the validation or test data has too."),
}
_NO_ROW = (
    "The stream has no usable row. Check its files, its filters, `exclude` and max_length. To train on rows that the "
    "validation or test data has too, set allow_overlap=True."
)
_REPLAYED = MicroBatch({}, BatchInfo(samples=(), slots=0, cost=0.0))  # holds the place of a pack that was trained on


_Losses = defaultdict[str, LengthLoss]  # by dataset


class _Pack(NamedTuple):
    micro_batch: MicroBatch
    worker: int
    progress: WorkerProgress  # of that worker, once the pack is out of its buffer
    losses: _Losses  # of the rows that the worker has read since its last pack


class _End(NamedTuple):
    skipped: list[BadRow]  # after the worker's last pack
    left_out: Counter[RowStatus]  # in its whole pass
    losses: _Losses


@dataclass(kw_only=True)
class _Packer(torch.utils.data.IterableDataset[_Pack | _End | UserError]):
    """Runs in a worker. It yields packs, and then its `_End`.

    A resume must make the same packs as before. So a row that has been left out only since the epoch began is still
    packed, and then taken out of its pack.
    """

    rows: RowStream
    buffer: PackBuffer
    assembler: Assembler
    policy: BadRowPolicy
    token_table: TokenTable | None
    ranks: Ranks
    left_out: LeftOut
    left_out_at_start: LeftOut
    epoch: int
    start: RankProgress
    replayed: int  # how many of this rank's micro-batches from there on an earlier run has trained on
    met: dict[tuple[int, Notice], int] = field(init=False, default_factory=dict)  # by dataset, each notice's first row
    rows_left_out: Counter[RowStatus] = field(init=False, default_factory=Counter)
    losses: _Losses = field(init=False, default_factory=lambda: defaultdict(LengthLoss))
    has_kept_a_row: bool = field(init=False, default=False)

    def __iter__(self) -> Iterator[_Pack | _End | UserError]:
        info = torch.utils.data.get_worker_info()
        turn, workers = info.id if info else 0, len(self.start.workers)
        worker = (self.start.next_worker + turn) % workers  # a DataLoader always reads its first process first
        skipped: list[BadRow] = []
        notices_sent = 0
        try:
            for number, (pack, progress) in enumerate(self._packs(worker, skipped)):
                # Workers are read in turn, so this is the pack's place, or it comes sooner if some worker has ended.
                sent = _REPLAYED if number * workers + turn < self.replayed else self._assemble(pack, skipped)
                if notices_sent < len(self.met):
                    unsent = islice(self.met.items(), notices_sent, None)
                    new = tuple((place, row, notice) for (place, notice), row in unsent)
                    sent, notices_sent = sent._replace(notices=new), len(self.met)
                losses, self.losses = self.losses, defaultdict(LengthLoss)
                yield _Pack(sent, worker, progress, losses)
                skipped.clear()
            yield _End(skipped, self.rows_left_out, self.losses)
        except UserError as error:
            yield error

    def _packs(self, worker: int, skipped: list[BadRow]) -> Iterator[tuple[list[WantedSample], WorkerProgress]]:
        """Yield each pack with the progress after it. A resume first refills the buffer, so its packs are the same."""
        start, workers = self.start.workers[worker], len(self.start.workers)
        shard, shards = self.ranks.rank * workers + worker, self.ranks.count * workers
        again, next_place = list(dict.fromkeys(place for place, _ in start.waiting)), start.next_place
        rows = self.rows.rows(self.epoch, shard, shards, chain(again, count(next_place)))

        def samples_at(place: int, row: StreamedRow) -> dict[tuple[int, int], WantedSample]:
            return {(place, wanted.key.part): wanted for wanted in self._unless_left_out(row, skipped)}

        found = dict(entry for place in again for entry in samples_at(place, next(rows)).items())
        waiting = {key: found.pop(key) for key in start.waiting if key in found}  # less any that have become unreadable

        def arriving() -> Iterator[tuple[int, int]]:
            nonlocal next_place
            yield from list(waiting)
            for row in rows:
                waiting.update(samples := samples_at(next_place, row))
                next_place += 1
                yield from samples

        for keys in self.buffer.packs(arriving(), lambda key: waiting[key].key.length):
            pack = [waiting.pop(key) for key in keys]
            yield pack, WorkerProgress(next_place, tuple(waiting))

    def _unless_left_out(self, row: StreamedRow, skipped: list[BadRow]) -> list[WantedSample]:
        place = self.assembler.places[row.dataset.name]
        at_start = self.left_out_at_start.status(place, row.id)
        if not (status := at_start or self.left_out.status(place, row.id)):
            self.has_kept_a_row = True
            return self._measure(row, skipped)
        self.rows_left_out[status] += 1
        self.met.setdefault((place, _LEFT_OUT[status]), row.number)
        if not self.has_kept_a_row and self.rows_left_out.total() > _MOST_LEFT_OUT_AT_FIRST:
            raise DataError(_NO_ROW)
        if not at_start:
            with suppress(DataError):
                return self._measure(row, [])
        return []

    def _measure(self, streamed: StreamedRow, skipped: list[BadRow]) -> list[WantedSample]:
        """Return the row's usable samples with their token counts. Media are decoded only once they are in a pack."""
        dataset, number, row, layouts, row_id = streamed
        if row is None:
            return []
        place = self.assembler.places[dataset.name]
        for notice in notices_of(None if isinstance(row, BadSampleError) else row, layouts):
            if len(self.met) < _MOST_NOTICES:
                self.met.setdefault((place, notice), number)
        if isinstance(row, BadSampleError) or isinstance(layouts, BadSampleError):
            skipped.append(BadRow.at(dataset, number, str(layouts)))
        else:
            rules = self.assembler.length_rules.for_dataset(dataset)
            fitted = fit_row(layouts, rules, partial(dataset.describe, number))
            self.losses[dataset.name] += length_loss(fitted, np.zeros(1, np.int32))
            if (status := fitted.statuses[0]) <= RowStatus.CUT:
                if self.token_table:
                    self.token_table.check(fitted.index.highest_id[0], partial(dataset.describe, number))
                sizes = enumerate(zip(fitted.lengths.tolist(), fitted.label_tokens.tolist(), strict=True))
                keys = [SampleKey(place, number, length, labels, part, id=row_id) for part, (length, labels) in sizes]
                return with_row(dataset, [key for key in keys if fitted.usable[key.part]], row, layouts)
            if status == RowStatus.UNLABELLED:
                skipped.append(BadRow.at(dataset, number, rules.lost_by_cut(fitted.uncut_lengths[0]), too_long=True))
            elif status == RowStatus.BAD:
                skipped.append(BadRow.at(dataset, number, NO_LABEL))
        if len(skipped) >= _MOST_BAD_ROWS_BETWEEN_PACKS:  # the training process would wait long to hear of them
            self.policy.enforce(skipped, len(skipped), len(skipped))
        return []

    def _assemble(self, pack: list[WantedSample], skipped: list[BadRow]) -> MicroBatch:
        pack = [wanted for wanted in pack if not self.left_out.status(wanted.key.dataset, wanted.key.id)]
        micro_batch = self.assembler.assemble(pack, skipped, self.epoch)
        cannot_fill = self.ranks.syncs_gradients and self.assembler.encoder.processor is None
        if cannot_fill and micro_batch.has_media:
            raise ConfigError(
                "Streamed samples with media need fillers on several ranks. Set model_name_or_path, so that they can "
                "be made, or use a batching with an index."
            )
        return micro_batch


class StreamedSteps:
    """Takes this rank's packs from its workers, a whole step at a time, since the loss is a mean over the step.

    At the end it adds fillers, until every rank has run out.
    """

    def __init__(self, split: StreamedSplit, log: BatchLog) -> None:
        self._split, self._log = split, log
        self._assembler = Assembler(split)

    def micro_batches(self, epoch: int, first_step: int) -> Iterator[MicroBatch]:
        empty = not first_step
        for micro_batch in self._from_step(epoch, first_step):
            empty = False
            yield micro_batch
        if empty:
            raise DataError(_NO_ROW)

    def close(self) -> None:
        """A stream's workers end with their pass."""

    def _from_step(self, epoch: int, first_step: int) -> Iterator[MicroBatch]:
        """Start from the latest shared progress, or else at the start, and pass over the steps before `first_step`."""
        split, accumulation = self._split, self._split.accumulation
        epoch_start, left_out = split.start_of(epoch), Counter[RowStatus]()
        start, progress = epoch_start["step"], RankProgress([WorkerProgress()] * max(split.workers, 1))
        if shared := split.progress_at(epoch, first_step):
            start, progress = shared["step"], RankProgress.from_text(shared["ranks"][split.ranks.rank])
        losses: _Losses = defaultdict(LengthLoss)
        packs = self._packs(epoch_start, progress, (first_step - start) * accumulation, left_out, losses)
        period = -(-_SHARE_PROGRESS_EVERY // accumulation)
        for step, (own, totals) in enumerate(steps_in_lockstep(packs, accumulation, self._label_totals), start):
            for _ in range(accumulation if step >= first_step else 0):
                micro_batch = own.pop(0) if own else self._assembler.assemble([])
                yield self._with_divisors(micro_batch, *totals)
            # This runs as the next step is asked for, which is when the ranks wait for each other anyway.
            if (step + 1) % period == 0 and split.name == "train" and split.rows.can_seek:
                self._share_progress(epoch, step + 1, progress)
        by_rank = dict(gather((split.ranks.rank, left_out)))
        if (sentences := left_out_sentences(sum(by_rank.values(), Counter()))) and is_first_process():
            logger.warning("A pass over the %s data has ended. %s", split.name, " ".join(sentences))
        self._judge_losses(losses, is_whole_pass=start == 0)

    def _judge_losses(self, own: _Losses, *, is_whole_pass: bool) -> None:
        """Add up what all ranks have lost in a pass. All must call this together."""
        split = self._split
        by_rank = dict(gather((split.ranks.rank, own)))
        for dataset in split.datasets:
            loss = LengthLoss.total(losses[dataset.name] for losses in by_rank.values())
            enforce_loss(split, dataset.name, loss, so_far=not is_whole_pass)
            report_loss(split, dataset.name, loss)

    def _label_totals(self, step: list[MicroBatch]) -> tuple[int, float]:
        """Return the number of labels in this rank's part of a step, and what they count for under `loss_mean`."""
        labels = [sample.label_tokens for micro_batch in step for sample in micro_batch.info.samples]
        return sum(labels), label_total(self._split.settings.loss_mean, labels)

    def _with_divisors(self, micro_batch: MicroBatch, labels: float, weighted_labels: float) -> MicroBatch:
        """Add what the micro-batch's summed loss is divided by, given its step's totals over all processes.

        DDP will divide the gradients by the ranks, and Lightning the loss by the batches of a step. Tensor-parallel
        peers repeat each other's labels, which dividing by the processes undoes too.
        """
        split, arguments, info = self._split, micro_batch.arguments, micro_batch.info
        later = rank_count() * split.batches_per_step
        if split.name != "train":
            labels, later = info.label_tokens, 1
        elif info.divisor is not None:
            info = replace(info, divisor=(weighted_labels or 1) / later)
        if "labels" in arguments:
            arguments["num_items_in_batch"] = (labels or 1) / later  # a mean over no labels would be NaN
        return micro_batch._replace(info=info)

    def _share_progress(self, epoch: int, step: int, progress: RankProgress) -> None:
        """Tell every rank where all stand, so that any one of them can save the run's state at any time."""
        ranks = self._split.ranks
        texts = dict(gather((ranks.rank, progress.to_text())))
        if len(texts) == ranks.count:  # with `data_parallel`, some ranks may be outside the process group
            self._split.add_progress(
                StreamProgress(epoch=epoch, step=step, ranks=[texts[n] for n in range(ranks.count)])
            )

    def _packs(
        self, start: EpochStart, progress: RankProgress, replayed: int, left_out: Counter[RowStatus], losses: _Losses
    ) -> Iterator[MicroBatch]:
        """Yield this rank's packs from `progress` on, and move it along. Add to `left_out` and `losses`."""
        split, epoch = self._split, start["epoch"]
        settings = split.configured.plan_settings(split.name)
        packer = _Packer(
            rows=split.rows_from(start),
            buffer=PackBuffer(settings.longest_pack, _BUFFER_SIZE, settings.separator),
            assembler=self._assembler,
            policy=split.settings.bad_row_policy,
            token_table=split.token_table,
            ranks=split.ranks,
            left_out=split.left_out,
            left_out_at_start=LeftOut.read(start["left_out"]),
            epoch=epoch,
            start=replace(progress, workers=list(progress.workers)),
            replayed=replayed,
        )
        seed = hash((split.seed, epoch, split.ranks.rank)) % 2**63
        # A step is taken whole, so the workers must have the next one ready by the time that this one is trained.
        ahead = max(2, -(-split.accumulation // split.workers)) if split.workers else None
        for sent in raise_sent_errors(in_workers(packer, split, seed, prefetch_factor=ahead)):
            for dataset, loss in sent.losses.items():
                losses[dataset] += loss
                enforce_loss(split, dataset, losses[dataset], so_far=True)
            if isinstance(sent, _Pack):
                progress.workers[sent.worker] = sent.progress
                progress.next_worker = (sent.worker + 1) % len(progress.workers)
                if sent.micro_batch.notices and is_first_process():
                    self._report(sent.micro_batch.notices)
                arguments = sent.micro_batch.arguments
                yield sent.micro_batch._replace(arguments=unshared(arguments) if split.accumulation > 1 else arguments)
            else:
                self._log.add_skipped(sent.skipped)
                left_out.update(sent.left_out)

    def _report(self, notices: Sequence[tuple[int, int, Notice]]) -> None:
        for place, dataset in enumerate(self._split.datasets):
            counts = NoticeCounts((notice, 1, row) for owner, row, notice in notices if owner == place)
            self._split.configured.notice_log.say(dataset.name, noticed_in(dataset, counts, whole=False))
