"""What a run says of its plan: as training starts, and as it goes on with changed data."""

from collections import Counter
from collections.abc import Sequence

from mm_datamodule.index.fitting import RowStatus
from mm_datamodule.index.split_index import SplitIndex
from mm_datamodule.planning.epochs import LEAST_WINDOW
from mm_datamodule.planning.groups import Groups
from mm_datamodule.run.left_out import left_out_sentences
from mm_datamodule.run.plans import Plans
from mm_datamodule.run.settings import Settings
from mm_datamodule.types.counts import Mask
from mm_datamodule.types.text import counted


def summary_of(index: SplitIndex, plans: Plans, settings: Settings, remarks: Sequence[str]) -> str:
    # Going through a large epoch would hold up the first batch, so its first steps stand for it.
    count, steps = plans.first.rates.epoch_size, plans.steps_in(0)
    first = plans.first_steps(0, 4 * LEAST_WINDOW if count <= LEAST_WINDOW else 1)
    tokens, shared = (int(first.samples[name].sum(dtype="i8")) for name in ("length", "shared"))
    if len(first) == steps or settings.schedule:
        count = int((~first.samples["attached"]).sum()) * steps // len(first)
    noun = _noun(index)
    when = "In the first epoch" if settings.schedule else "Per epoch"
    sentences = [
        f"{when}: {counted(count, noun)}, {counted(steps, 'step')}.",
        f"Per step: {count / steps:,.1f} {noun}s and {tokens / len(first):,.0f} tokens, in "
        f"{counted(first.micro_batches_per_step, 'micro-batch')}.",
    ]
    if settings.schedule:
        sentences.append(f"The mixture changes {settings.mixture_schedule}.")
    if shared:
        sentences.append(f"{shared / tokens:.1%} of the tokens are shared, and are not computed.")
    elif settings.share_prefixes:
        sentences.append("No samples begin alike for long enough to share.")
    return " ".join([*sentences, *remarks, *_rows_left_out(index)])


def _noun(index: SplitIndex) -> str:
    return "pair" if index.has_pairs else "row" if index.has_groups else "sample"


def _groups_in(samples: Mask, groups: Groups) -> int:
    return sum(int(samples[block.samples["number"][block.offsets[:-1]]].sum()) for block in groups.blocks())


def _rows_left_out(index: SplitIndex) -> list[str]:
    rows, sentences = sum((Counter(one.statuses) for one in index.statistics), Counter[RowStatus]()), []
    cut, dropped = rows[RowStatus.CUT], rows[RowStatus.DROPPED] + rows[RowStatus.UNLABELLED]
    if cut + dropped:
        sentences.append(f"Rows past max_length: {cut:,} cut, {dropped:,} dropped.")
    return sentences + left_out_sentences(rows)


def outlook_of(index: SplitIndex, plans: Plans) -> list[str]:
    """Return a sentence on each dataset of the present mixture, and on the epoch."""
    plan, noun, progress = plans.first, _noun(index), plans.first.progress
    trained, total = Counter[int](), Counter[int]()
    for one in plan.components:
        if one.rank == 0:
            times = progress.datasets[one.dataset].components[0].times
            come = times.nonzero() & one.filtered.usable
            trained[one.dataset] = _groups_in(come, one.filtered.groups.groups) if index.has_groups else come.count()
            total[one.dataset] = one.filtered.groups.sample_count
    sentences = [
        f"{index.datasets[number].name!r}: {trained[number]:,} of its {counted(count, noun)} are done in this pass."
        for number, count in total.items()
    ]
    epoch, step = plans.locate(progress.total_steps)
    if epoch > progress.epoch:
        sentences.append(f"Epoch {progress.epoch} has nothing left.")
    done = f", of which {step:,} {'is' if step == 1 else 'are'} done" if step else ""
    return [*sentences, f"Epoch {epoch} now has {counted(plans.trained_in(epoch), 'step')}{done}."]
