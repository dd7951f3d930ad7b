"""Which rows a checkpoint of 0.1.0 had trained. It holds only a step and some digests, so its plan is made again."""

import math
from collections import Counter
from collections.abc import Iterator

import numpy as np

from mm_datamodule.index.selection import Part
from mm_datamodule.migrations.first_planner import FirstPlanner, Group, SampleSizes
from mm_datamodule.migrations.old_data import LostPositionError, OldComponent, OldData
from mm_datamodule.planning.arrays import Ints, running_totals
from mm_datamodule.planning.groups import Samples
from mm_datamodule.storage.digests import digest

_MOST_LISTED = 100_000_000  # past this, an epoch that samples_per_epoch bounded was listed without common repeats


def components_of(old: OldData) -> list[OldComponent]:
    state, shares = old.state, old.selection.shares
    parts = [part for share in shares for part in share.parts]
    too_many = sum(part.numbered.count * part.repeats for part in parts) > _MOST_LISTED
    if too_many and not old.settings.samples_per_epoch:
        raise _lost(state["total_steps"])
    groups, pieces, count = [], [], 0
    for share in shares:
        start, common = count, math.gcd(*(part.repeats for part in share.parts)) if too_many else 1
        for part in share.parts:
            samples = old.samples(old.indexed[part.dataset], part.numbered.distinct().mask())
            samples = samples.repeat(np.bincount(part.numbered.array())[samples["row"]])
            samples["component"] = part.dataset
            pieces.append(np.tile(samples, part.repeats // common if len(samples) else 1))
            count += len(pieces[-1])
        if count > start or share.weight is not None:
            groups.append(Group(name=share.name, start=start, stop=count, weight=share.weight, repeats=common))
    listed = np.concatenate(pieces)

    spans = [(one.start, one.start + (one.stop - one.start) * one.repeats, one.weight) for one in groups]
    numbers = sorted({part.dataset for part in parts})
    datasets = (_digest(old.samples(old.indexed[n], old.selection.rows_of(n).mask())) for n in numbers)
    if digest(*datasets, digest(repr(spans), listed["component"], listed["row"])) != state["data"]:
        raise _lost(state["total_steps"])
    sizes = SampleSizes(
        lengths=listed["length"], label_tokens=listed["label_tokens"], media_tokens=listed["media_tokens"]
    )
    planner, times = FirstPlanner(sizes, groups, old.plan_settings), np.zeros((2, len(listed)), np.int64)
    if state["step"]:
        plan = planner.epoch(state["epoch"])
        if plan.digest() != state["plan"]:
            raise _lost(state["total_steps"])
        times += np.bincount(
            plan.sample_ids[: plan.offsets[state["step"] * plan.micro_batches_per_step]], None, len(listed)
        )
    times[0] += planner.times_before(state["epoch"])

    firsts = running_totals(np.array(list(map(len, pieces))))
    layers = [
        layer
        for part, start, stop in zip(parts, firsts, firsts[1:], strict=False)
        for layer in _by_layer(part, listed["row"][start:stop], times[:, start:stop])
    ]
    ranks: Counter[int] = Counter()
    components = []
    for part, by_row in sorted(layers, key=lambda layer: -layer[0].numbered.count):
        dataset, rows = old.indexed[part.dataset], part.numbered.mask()
        components.append(OldComponent(dataset=dataset, rank=ranks[part.dataset], rows=rows, times=by_row[:, :, None]))
        ranks[part.dataset] += 1
    return components


def _by_layer(part: Part, rows: Ints, times: Ints) -> Iterator[tuple[Part, Ints]]:
    """Share out the rows' counts among the layers of a dataset that is drawn more than once, the smallest first."""
    by_row = np.array([np.bincount(rows, own, part.numbered.size) for own in times], np.int64)
    layers = part.numbered.layers()
    for number, (layer, repeats) in reversed(list(enumerate(layers))):
        own = by_row * layer.mask().array() * repeats // sum(times for _, times in layers[: number + 1])
        by_row -= own
        yield Part(dataset=part.dataset, rows=layer), own


def _digest(samples: Samples) -> str:
    return digest(*(samples[name] for name in ("row", "length", "label_tokens", "media_tokens")))


def _lost(total_steps: int) -> LostPositionError:
    return LostPositionError(
        "This checkpoint of release 0.1.0 has only a position in the order of its samples, and these are other "
        "samples: the mixture or its rows have changed, or some rows are now read differently. If you have changed "
        f"the mixture, undo that, and give the new one as mixture_schedule=[{{step: {max(total_steps, 1)}, mixture: "
        "...}]. If not, docs/upgrading.md lists the options that read rows as that release did."
    )
