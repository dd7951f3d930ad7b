"""Reading and encoding a micro-batch's samples, and making sure that each is what the plan counted on."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch

from mm_datamodule.batching.batch_info import SampleInfo
from mm_datamodule.batching.divisors import LossMean, label_share
from mm_datamodule.batching.sample_digest import sample_digest
from mm_datamodule.batching.trees import sharing_fault
from mm_datamodule.encoding.media.augment import Augmentation
from mm_datamodule.encoding.media.cached_features import FeatureLookup, FeatureMemory
from mm_datamodule.encoding.media.same_media import MediaMemory
from mm_datamodule.errors import BadSampleError, ConfigError, DataError
from mm_datamodule.index.bad_rows import BadRow
from mm_datamodule.index.measure import OpenDataset
from mm_datamodule.index.piece_reader import PieceReader
from mm_datamodule.index.row_ids import id_as_text
from mm_datamodule.planning.steps import SampleKey
from mm_datamodule.sources.read_ahead import RowsAhead
from mm_datamodule.types.conversation import MEDIA_KINDS, ParsedRow
from mm_datamodule.types.layout import Layout
from mm_datamodule.types.sample import EncodedMedia, Sample


class WantedSample(NamedTuple):
    key: SampleKey
    row: ParsedRow | None = None  # a stream has already read it; of a row that is divided, the sample's piece


def with_row(
    dataset: OpenDataset, keys: Sequence[SampleKey], row: ParsedRow, layouts: Sequence[Layout]
) -> list[WantedSample]:
    """Give the keys of a row's samples the row that has been read, or each its own piece of it."""
    if not (places := [piece for key in keys if (piece := layouts[key.part].piece)]):
        return [WantedSample(key, row) for key in keys]
    row_id, pieces = keys[0].id or dataset.identify(keys[0].row, row).id, dataset.encoder.pieces(row, places)
    return [WantedSample(key._replace(id=row_id), piece) for key, piece in zip(keys, pieces, strict=True)]


class LoadedSample(NamedTuple):
    sample: Sample
    info: SampleInfo
    row: ParsedRow


@dataclass(frozen=True)
class SampleLoader:
    """Reads and encodes the samples that keys name."""

    datasets: Sequence[OpenDataset]
    pieces: PieceReader
    max_length: int
    loss_mean: LossMean = "token"
    seed: int = 0
    features: FeatureLookup | None = None
    _prefetched: dict[tuple[SampleKey, ...], RowsAhead] = field(default_factory=dict, init=False)  # for the next call

    def load_all(
        self, wanted: Sequence[WantedSample], epoch: int | None = None, upcoming: Sequence[SampleKey] = ()
    ) -> tuple[list[LoadedSample], list[BadRow]]:
        """Return the samples that could be loaded, and the rows that could not.

        If a sample that held a trunk is left out, the next one computes the trunk, in the slots that were freed. If
        part of a group fails, all of it is left out. Images are augmented only if there is an `epoch`. `upcoming` names
        the samples of the next call, whose remote bytes are fetched while these are decoded.
        """
        unread = tuple(key for key, row in wanted if row is None)
        ahead = self._prefetched.pop(unread, None) or self._ahead(unread)
        while self._prefetched:
            self._prefetched.popitem()[1].close()
        for key, row in wanted:
            if self.datasets[key.dataset].source.may_be_remote:
                ahead.add_parsed(row)
        if upcoming:
            self._prefetched[tuple(upcoming)] = self._ahead(upcoming)
        with ahead.in_use():
            return self._load_in_order(wanted, ahead, epoch)

    def _ahead(self, keys: Sequence[SampleKey]) -> RowsAhead:
        rows = ((self.datasets[key.dataset].source, key.row) for key in keys if not self.pieces.holds(key))
        return RowsAhead(rows, whole=MEDIA_KINDS)

    def _load_in_order(
        self, wanted: Sequence[WantedSample], ahead: RowsAhead, epoch: int | None
    ) -> tuple[list[LoadedSample], list[BadRow]]:
        loaded: list[LoadedSample] = []
        skipped = []
        memory = MediaMemory() if any(key.shared or key.part for key, _ in wanted) else None
        memory = FeatureMemory(self.features) if self.features else memory
        shareable = 0  # how many tokens of the sample before this one are really in the pack
        for (key, row), *others in self._groups(wanted):
            shared = min(key.shared, shareable)
            try:
                row = row or self.pieces.read(key, ahead.read)
                first = self._encode(key, row, memory, epoch)
                entries = [_sharing(first, loaded[-1], shared) if shared else first]
                for key, _ in others:
                    entry = self._encode(key, first.row, memory, epoch)
                    entries.append(_sharing(entry, entries[-1], key.shared) if key.shared else entry)
                if loaded:
                    entries = [one._replace(info=replace(one.info, group=loaded[-1].info.group + 1)) for one in entries]
                loaded += entries
                shareable = key.length
            except BadSampleError as error:
                skipped.append(BadRow.at(self.datasets[key.dataset], key.row, str(error)))
                shareable = shared
        return loaded, skipped

    def _groups(self, wanted: Sequence[WantedSample]) -> list[list[WantedSample]]:
        groups: list[list[WantedSample]] = []
        for one in wanted:
            if groups and one.key.part and self.datasets[one.key.dataset].has_groups:
                groups[-1].append(one)
            else:
                groups.append([one])
        return groups

    def load(self, key: SampleKey) -> LoadedSample:
        with self._ahead([key]).in_use() as ahead:
            return self._encode(key, self.pieces.read(key, ahead.read), None, None)

    def _encode(
        self, key: SampleKey, row: ParsedRow | None, memory: MediaMemory | None, epoch: int | None
    ) -> LoadedSample:
        """Encode a sample. It must come out as it was measured, or the budget and the loss would be wrong."""
        dataset = self.datasets[key.dataset]
        if row is None:
            raise _changed(dataset, key, "it has changed since it was indexed, and is now left out.")
        part, augment = dataset.part(row, key.part), self._augmentation(dataset, key, epoch)
        if isinstance(memory, FeatureMemory):
            memory.begin_row(dataset.name, key.row)
        try:
            sample = dataset.encoder.encode(part, dataset.options, self.max_length, memory, augment)
        except ConfigError as error:
            if augment is None:
                raise
            raise ConfigError(f"Dataset {dataset.name!r}, {dataset.describe(key.row)}: {error}") from error
        tokens, labels = len(sample), sample.label_tokens
        if tokens > key.length or labels != key.label_tokens:
            raise _changed(
                dataset,
                key,
                f"it has {tokens} tokens and {labels} labels, but was measured at {key.length} and "
                f"{key.label_tokens}. If its media were replaced, run `mm-datamodule index --clear`.",
            )
        file, in_file = dataset.source.locate(key.row)
        info = SampleInfo(
            id=id_as_text(key.id or dataset.identify(key.row, row).id),
            columns={name: row.columns.get(name) for name in dataset.source.spec.keep},
            dataset=dataset.name,
            index=key.row,
            file=file,
            row=in_file,
            tokens=tokens,
            label_tokens=labels,
            part=key.part,
            reward=dataset.reward(row, key.part),
            references=dataset.encoder.references(row, dataset.options) if dataset.options.prompt_only else (),
            preferred=key.part == 0 if dataset.has_pairs else None,
            digest=sample_digest(sample) if dataset.has_pairs else 0,
            label_weights=sample.label_weights(dataset.source.spec.loss_weight * label_share(self.loss_mean, labels)),
        )
        return LoadedSample(sample, info, row)

    def _augmentation(self, dataset: OpenDataset, key: SampleKey, epoch: int | None) -> Augmentation | None:
        if epoch is None or (augment := dataset.source.spec.augment) is None:
            return None
        # Where rows may share an image, the draws must not depend on the row.
        return Augmentation(augment).seeded(self.seed, epoch, -1 if dataset.options.with_content else key.row)


def _changed(dataset: OpenDataset, key: SampleKey, cause: str) -> BadSampleError | DataError:
    """Return the error for a changed row, which skips it. Under a transform, the likely cause, it stops the run."""
    if (transform := dataset.source.spec.transform) is None:
        return BadSampleError(cause)
    return DataError(
        f"{dataset.describe(key.row)}: {cause} Otherwise the {transform} is not repeatable: it must give the same in "
        "every process, and draw from its rng argument alone. If something that it reads has changed, clear the index."
    )


def _sharing(entry: LoadedSample, before: LoadedSample, shared: int) -> LoadedSample:
    """Mark a sample's first tokens as shared. The plan's digests may be days old, so the content is compared here."""
    sample = replace(entry.sample, shared=shared)
    mine, theirs = ([item for item in one.media if item.end <= shared] for one in (sample, before.sample))
    same_media = len(mine) == len(theirs) and all(map(_same_item, mine, theirs))
    if not same_media or sharing_fault(sample, before.sample, before.sample.media):
        raise BadSampleError(
            f"it began with the same {shared} tokens and media as {before.info.file}, row {before.info.row} when they "
            "were indexed, and no longer does. If the media of either were replaced, run `mm-datamodule index --clear`."
        )
    return LoadedSample(sample, replace(entry.info, shared_tokens=shared), entry.row)


def _same_item(one: EncodedMedia, other: EncodedMedia) -> bool:
    if (one.kind, one.start, one.end, one.tensors.keys()) != (other.kind, other.start, other.end, other.tensors.keys()):
        return False
    if one.features or other.features:
        return one.entry is other.entry
    pairs = ((values, other.tensors[name]) for name, values in one.tensors.items())
    return all(pair[0] is pair[1] or torch.equal(*map(torch.as_tensor, pair)) for pair in pairs)
