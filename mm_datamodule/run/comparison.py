"""Describing the training data in a few plain values, and saying in words how it differs from a saved description."""

from collections.abc import Mapping
from typing import Any

from mm_datamodule.run.settings import NAMED_IF_SET
from mm_datamodule.run.split import OpenSplit
from mm_datamodule.run.standing import SavedCourse
from mm_datamodule.run.streamed_split import StreamedSplit
from mm_datamodule.storage.digests import digest

PER_STEP = "micro-batches per step"
_LIMIT = "limit_train_batches, in steps,"
_DIGEST_LENGTH = 4  # these only name a changed dataset: the longer "data" digest is what notices it
_MOST_DIGESTS = 64


def describe(train: OpenSplit, epoch: int, step: int) -> dict[str, Any]:
    """Return all that decides which samples make up each step, or digests of it."""
    digests = list(train.digests.values())
    return {
        "planner": train.planner,
        "settings": _settings(train) | {_LIMIT: train.step_limit},
        "data": _data_digest(train),
        "dataset_count": len(digests),
        "datasets": "".join(map(short, digests[:_MOST_DIGESTS])),
        "plan": train.plan_digest(epoch, step),
    }


def changes(state: Mapping[str, Any], now: OpenSplit, *, with_limit: bool = True) -> list[str]:
    """Return a sentence for each difference from a saved run's data. First call `now.go_on_from(state)`."""
    found = []
    if state["planner"] != now.planner:
        found.append(f"It was planned by planner version {state['planner']}, and this is version {now.planner}.")
    for name, (before, current) in changed_settings(state, now).items():
        found.append(f"{name} was {before!r} and is {current!r}.")
        if name == PER_STEP:
            found[-1] += " " + _setting_that_works(before, state["settings"]["micro_batch_size"], now.ranks.count)
    if state["data"] != _data_digest(now):
        found += _data_changes(state, now)
    # The rest needs the saved run's plan, which only the same data can give.
    if not found and with_limit:
        found += changed_limit(state, now)
    if not found and state["plan"] != now.plan_digest(state["epoch"], state["step"]):
        found.append("The same data is planned in another order, as with another model or version of numpy.")
    return found


def changed_settings(state: Mapping[str, Any], now: OpenSplit) -> dict[str, tuple[Any, Any]]:
    """Return each setting that differs, with its saved value and its present one."""
    saved, present = NAMED_IF_SET | state["settings"], NAMED_IF_SET | _settings(now)
    return {name: (before, present[name]) for name, before in saved.items() if present.get(name, before) != before}


def changed_limit(state: Mapping[str, Any], now: OpenSplit) -> list[str]:
    before, present = state["settings"][_LIMIT], now.step_limit
    return [f"{_LIMIT} was {before!r} and is {present!r}."] * (before != present)


def short(whole: str) -> str:
    return whole[:_DIGEST_LENGTH]


def _settings(train: OpenSplit) -> dict[str, Any]:
    """Return the settings that order the data, as plain values under the names that a user knows."""
    values = train.settings.ordering | {PER_STEP: train.micro_batches_per_step}
    if isinstance(train, StreamedSplit):
        values |= {"ranks": train.ranks.count, "num_workers": train.workers} | train.encoding_settings
    return values


def _data_digest(train: OpenSplit) -> str:
    return digest(*train.digests.values(), train.mixture_digest)


def _setting_that_works(per_step: int, micro_batch_size: int, ranks: int) -> str:
    setting = f"global_batch_size={per_step * micro_batch_size}"
    if per_step % ranks == 0:
        return f"Set {setting}, or accumulate_grad_batches={per_step // ranks} alone."
    return f"Set {setting} and use a number of ranks that divides {per_step}, which {ranks} does not."


def saved_digests(state: Mapping[str, Any]) -> set[str]:
    return {state["datasets"][at : at + _DIGEST_LENGTH] for at in range(0, len(state["datasets"]), _DIGEST_LENGTH)}


def _data_changes(state: Mapping[str, Any], now: OpenSplit) -> list[str]:
    saved = saved_digests(state)
    found = [
        f"Dataset {name!r} is new, or its rows or their token counts differ."
        for name, whole in list(now.digests.items())[:_MOST_DIGESTS]
        if short(whole) not in saved
    ]
    if found:
        found[-1] += " The counts also follow the tokenizer, the template, train_on and the media budgets."
        found[-1] += " With share_prefixes, what the rows have in common counts too." * now.settings.share_prefixes
    before = SavedCourse.read(state["course"]).trained_on if "course" in state else ()
    found += [f"Dataset {name!r} is no longer in the mixture." for name in before if name not in now.digests]
    if state["dataset_count"] != len(now.digests):
        found.append(f"The number of datasets was {state['dataset_count']} and is {len(now.digests)}.")
    return found or ["The mixture differs in its weights, its repeats or the order of its datasets' names."]
