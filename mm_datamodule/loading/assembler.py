"""A worker's job: it reads and encodes a micro-batch's rows, adds any fillers, and collates them."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np
import torch

from mm_datamodule.batching.batch_info import BatchInfo
from mm_datamodule.batching.cached_media import join_new_media
from mm_datamodule.batching.collators import PackingCollator, PaddingCollator
from mm_datamodule.batching.divisors import with_divisors
from mm_datamodule.batching.fillers import fillers_for
from mm_datamodule.batching.num_items import teach_num_items
from mm_datamodule.encoding.families import Family
from mm_datamodule.encoding.fields import masks_in
from mm_datamodule.errors import BadSampleError, ConfigError, DataError
from mm_datamodule.index.bad_rows import BadRow
from mm_datamodule.loading.micro_batch import MicroBatch
from mm_datamodule.loading.samples import LoadedSample, SampleLoader, WantedSample
from mm_datamodule.planning import CostModel
from mm_datamodule.planning.steps import SampleKey
from mm_datamodule.run.split import OpenSplit
from mm_datamodule.types.conversation import EncodedRow, MediaKind
from mm_datamodule.types.sample import IGNORED, Sample


class Assembler:
    """Makes micro-batches. It copies what it needs from the split, so that the plan is not sent to the workers."""

    def __init__(self, split: OpenSplit) -> None:
        self.encoder, self.datasets = split.configured.encoder, split.datasets
        teach_num_items(self.encoder)
        self.places = {dataset.name: place for place, dataset in enumerate(self.datasets)}
        self.length_rules = split.configured.length_rules(split.name)
        self._samples = SampleLoader(
            self.datasets,
            split.piece_reader(),
            self.length_rules.max_length,
            split.settings.loss_mean,
            split.seed,
            split.features,
        )
        self._collator, self._budget = split.configured.collator(split.name), split.budget
        self._objective, self._has_weights = split.configured.objective(split.name), split.has_weights
        if split.features and isinstance(self._collator, PackingCollator | PaddingCollator):
            family = cast(Family, self.encoder.rules)
            self._collator.join_media = partial(join_new_media, family=family, calls=split.features.calls)
        # Sharded ranks all run the tower, whatever each finds in the cache, so these kinds always get a filler.
        self._always_filled = split.features.kinds if split.features and split.features.is_sharded else ()
        self._label_logits = split.configured.label_logits
        self._labelled, self._augments = split.name != "predict", split.name == "train"
        needs_fillers = split.ranks.syncs_gradients if split.name == "train" else split.ranks.shards_weights
        self._filler_kinds = split.media_kinds if needs_fillers else ()
        # Fillers are blank items where possible. Without a processor, or for a user's collator, which may know no other
        # shape of sample, they are the data's own shortest rows.
        self._spare_rows: dict[MediaKind | None, SampleKey | None] = {}
        if self.encoder.processor is None or split.settings.collator is not None:
            self._spare_rows = {kind: split.shortest(kind) for kind in (*split.media_kinds, None)}

    def assemble(
        self,
        wanted: Sequence[WantedSample],
        skipped: Sequence[BadRow] = (),
        epoch: int | None = None,
        upcoming: Sequence[SampleKey] = (),
    ) -> MicroBatch:
        """Return the micro-batch. A row that fails is left out, and joins `skipped` in the micro-batch's info."""
        loaded, failed = self._samples.load_all(wanted, epoch if self._augments else None, upcoming)
        samples = [entry.sample for entry in loaded]
        arguments, slots = self._collate(loaded)
        if self._label_logits and self._labelled:
            arguments = self._label_logits(arguments)
        if slots > self._budget:
            rows = "; ".join(f"{entry.info.file}, row {entry.info.row}" for entry in loaded)
            raise DataError(
                f"A micro-batch takes {slots} token slots, and its budget is {self._budget}. It holds {rows}."
            )
        info = BatchInfo(
            samples=tuple(entry.info for entry in loaded),
            slots=self._budget if isinstance(self._collator, PackingCollator) else slots,
            cost=_cost(samples, self.encoder.cost),
            skipped=(*skipped, *failed),
            starts=self._starts(samples, arguments.get("labels")),
            # A stream has no index, so it learns of weights only here.
            weighted=self._labelled and (self._has_weights or any(sample.weights for sample in samples)),
        )
        # These are the micro-batch's own divisors. A plan replaces them with those of the whole training step.
        labels = [sample.label_tokens for sample in info.samples]
        info = with_divisors(info, labels, 1, self._samples.loss_mean, self._objective)
        return MicroBatch(arguments, info, any(sample.media for sample in samples))

    def _collate(self, loaded: Sequence[LoadedSample]) -> tuple[dict[str, Any], int]:
        """Return the model's arguments, and the token slots that the samples take without the fillers."""
        samples = [entry.sample for entry in loaded]
        spare_rows: list[LoadedSample] = []

        def spare(kind: MediaKind | None) -> Sample | None:
            if (key := self._spare_rows.get(kind)) is None:
                return self.encoder.blank(kind)
            try:
                spare_rows.append(self._samples.load(key))
            except BadSampleError as error:
                where = self.datasets[key.dataset].describe(key.row)
                raise DataError(f"{where} is needed as a filler, but cannot be loaded: {error}") from error
            return spare_rows[-1].sample

        calling = [
            replace(one, media=tuple(m for m in one.media if m.kind not in self._always_filled)) for one in samples
        ]
        fillers = fillers_for(calling, self._filler_kinds, spare, self.encoder.rules, labelled=self._labelled)
        collator, longest = self._collator, max(map(len, samples), default=0)
        if isinstance(collator, PackingCollator):
            return collator([*samples, *fillers]), collator.segments(samples)[1][-1]
        if isinstance(collator, PaddingCollator):
            return collator([*samples, *fillers]), len(samples) * (longest + -longest % collator.pad_to_multiple_of)
        batch = collator([*map(self._fields, loaded), *(_without_loss(self._fields(row)) for row in spare_rows)])
        _check_users_batch(batch, samples)
        ids = batch.get("input_ids")
        return dict(batch), ids.numel() if isinstance(ids, torch.Tensor) and not fillers else len(samples) * longest

    def _starts(self, samples: Sequence[Sample], labels: object) -> tuple[int, ...] | None:
        """Return where each sample begins in the flattened labels, if that is known."""
        if isinstance(self._collator, PackingCollator):
            return tuple(self._collator.segments(samples)[0])
        if not isinstance(labels, torch.Tensor) or labels.ndim != 2:
            return None
        if not isinstance(self._collator, PaddingCollator) and not _has_a_row_each(labels, samples):
            return None
        return tuple(row * labels.shape[1] for row in range(len(samples)))

    def _fields(self, entry: LoadedSample) -> Mapping[str, Any]:
        """A row that came tokenised reaches the user's collator as it came, unless it was cut or masked."""
        row, max_length = entry.row, self.length_rules.max_length
        if isinstance(row, EncodedRow) and not row.is_piece and np.shape(row.fields["input_ids"])[-1] <= max_length:
            is_masked = any(name not in row.passed_on for name in masks_in(row.fields))
            if not is_masked:
                return row.fields
        return self.encoder.rules.to_fields(entry.sample)


def _cost(samples: Sequence[Sample], model: CostModel) -> float:
    whole = [(len(sample), sample.media_tokens) for sample in samples]
    shared = [(one.shared, one.cut(one.shared).media_tokens) for one in samples if one.shared]
    whole_cost, saved = (model.cost(*np.reshape(sizes, (-1, 2)).T).sum() for sizes in (whole, shared))
    return float(whole_cost - saved)


def _without_loss(fields: Mapping[str, Any]) -> Mapping[str, Any]:
    if "labels" not in fields:
        return fields
    blank = torch.full_like(torch.as_tensor(fields["input_ids"]), IGNORED)
    return {**fields, "labels": blank if isinstance(fields["input_ids"], torch.Tensor) else blank.tolist()}


def _has_a_row_each(labels: torch.Tensor, samples: Sequence[Sample]) -> bool:
    """Tell whether a user's collator has given each sample a row of its own, with its labels unchanged."""

    def targets(row: torch.Tensor) -> list[int]:
        return row[1:][row[1:] != IGNORED].tolist()

    expected = [targets(sample.tokens["labels"]) for sample in samples if "labels" in sample.tokens]
    return list(map(targets, labels)) == expected + [[]] * (len(labels) - len(samples))


def _check_users_batch(batch: object, samples: Sequence[Sample]) -> None:
    if not isinstance(batch, Mapping):
        raise ConfigError(f"The collator must return a mapping, not a {type(batch).__name__}.")
    if isinstance(labels := batch.get("labels"), torch.Tensor) and any("labels" in one.tokens for one in samples):
        surplus = int((labels != IGNORED).sum()) - sum(sample.label_tokens for sample in samples)
        if not 0 <= surplus <= len(samples):  # it may keep each sample's first label, which nothing predicts
            warnings.warn(
                "The collator changes which tokens are labelled, so num_items_in_batch, which is counted before "
                "it, does not give the token mean. Set the labels in the dataset, and cut with max_length.",
                stacklevel=1,
            )
