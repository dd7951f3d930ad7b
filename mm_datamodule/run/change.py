"""`on_changed_data="continue"`: planning a resumed run anew, from where each of its datasets stands."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from mm_datamodule.run.identity import Recognised
from mm_datamodule.run.planned_split import PlannedSplit
from mm_datamodule.run.stages import StagedCourse
from mm_datamodule.run.standing import Origin
from mm_datamodule.run.tally import LostLineError
from mm_datamodule.types.text import counted

_OWN_ROWS = "its own rows have changed"
_LOST = "its token counts have changed, and the checkpoint had no room to list its rows"


def continue_from(train: PlannedSplit, saved: Origin, trained_on: Sequence[str]) -> list[str]:
    """Plan the run from `saved` on, and return a sentence on each dataset. The saved run had those in `trained_on`."""
    known = Recognised(train.table, saved.standings)
    standings, afresh = known.kept(saved.standings), dict.fromkeys(known.edited, _OWN_ROWS)
    while True:
        train.plan_from(replace(saved, standings=tuple(one for one in standings if one.dataset not in afresh)))
        try:
            course = train.course
            break
        except LostLineError as error:
            if error.dataset in afresh:
                raise
            afresh[error.dataset] = _LOST
    assert isinstance(course, StagedCourse)
    lines = list(_describe(train, course, afresh, known, trained_on))
    if train.settings.val_fraction:
        leak = "is chosen by row number, so it may now have rows that were trained on"
        lines += (f"The validation part of {name!r} {leak}." for name in known.edited)
    return lines


def _describe(
    train: PlannedSplit, course: StagedCourse, afresh: dict[str, str], known: Recognised, before: Sequence[str]
) -> Iterator[str]:
    planner, noun = course.stages[0].planner, "pair" if train.table.has_pairs else "sample"
    trained: Counter[str] = Counter()
    to_come: Counter[str] = Counter()
    for supply, count in zip(planner.supplies, planner.rates.taken(planner.rates.epoch_size), strict=True):
        trained[train.datasets[supply.dataset].name] += supply.trained
        to_come[train.datasets[supply.dataset].name] += count
    for name, count in to_come.items():
        old = known.old_names.get(name)
        title = f"{name!r}" + (f", which was {old!r}," if old not in (None, name) else "")
        takes = f"This epoch takes {counted(count, noun)} of it."
        if name in afresh:
            yield f"{title} starts afresh, since {afresh[name]}. {takes}"
        elif old is None:
            yield f"{title} is new. {takes}"
        elif not trained[name]:
            yield f"{title} goes on where it stood. {takes}"
        else:
            had, more = counted(trained[name], noun), f"{count:,}" if count else "no"
            yield f"{title} goes on where it stood. This epoch has had {had} of it, and takes {more} more."
    for name in (name for name in afresh if name not in to_come):
        yield f"{name!r} will start afresh, since {afresh[name]}."
    for old in (old for old in before if known.name(old) not in to_come):
        yield f"{known.name(old)!r} is no longer trained on."
    epoch = course.origin.epoch
    if later := [one.origin.total_steps for one in course.stages[1:] if one.origin.epoch == epoch]:
        yield f"That holds until step {later[0]:,}, where mixture_schedule changes the rest of the epoch."
    if course.trained_in(epoch) < course.steps_in(epoch):
        yield "limit_train_batches ends the epoch before all of those have come."
