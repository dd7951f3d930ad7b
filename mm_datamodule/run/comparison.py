"""Describing the training data in a few plain values, and saying in words how it differs from a saved description."""

from collections.abc import Iterator, Mapping
from typing import Any

from mm_datamodule.run.split import OpenSplit

PER_STEP = "micro-batches per step"
LIMIT = "limit_train_batches, in steps,"


def describe(train: OpenSplit) -> dict[str, Any]:
    """Return all that decides which samples make up each step, or digests of it."""
    return {
        "settings": _settings(train) | {LIMIT: train.step_limit},
        "datasets": [[name, own] for name, own in train.digests.items()],
        "mixture": train.mixture_digest,
    }


def compare(state: Mapping[str, Any], train: OpenSplit) -> list[str]:
    """Return a sentence for each difference between a saved run's data and this."""
    train, saved = train.set_up_like(state), state["settings"]
    changes = list(state.get("known_changes", ()))
    for name, present in _settings(train).items():
        if saved.get(name, present) != present:
            changes.append(f"{name} was {saved[name]!r} and is {present!r}.")
            if name == PER_STEP:
                changes[-1] += " " + _setting_that_works(saved[name], saved["micro_batch_size"], train.ranks.count)
    if (saved["batching"] == "stream") != (train.settings.batching == "stream"):
        return changes
    datasets = list(_changed_datasets(dict(state["datasets"]), train.digests, train.mended_since(state)))
    if not datasets and state["mixture"] != train.mixture_digest:
        datasets.append("The mixture differs in its weights, its repeats or the order of its datasets' names.")
    if not changes and not datasets and saved[LIMIT] != (limit := train.step_limit_like(state)):
        changes.append(f"{LIMIT} was {saved[LIMIT]!r} and is {limit!r}.")
    return changes + datasets


def _settings(train: OpenSplit) -> dict[str, Any]:
    """Return the settings that order the data, as plain values under the names that a user knows."""
    return train.ordering | {PER_STEP: train.micro_batches_per_step}


def _setting_that_works(per_step: int, micro_batch_size: int, ranks: int) -> str:
    setting = f"global_batch_size={per_step * micro_batch_size}"
    if per_step % ranks == 0:
        return f"Set {setting}, or accumulate_grad_batches={per_step // ranks} alone."
    return f"Set {setting} and use a number of ranks that divides {per_step}, which {ranks} does not."


def _changed_datasets(
    saved: Mapping[str, Mapping[str, str]], present: Mapping[str, Mapping[str, str]], mended: set[str]
) -> Iterator[str]:
    """A dataset that only has another name, as a file that has moved may, is no change."""
    if list(saved.values()) == list(present.values()):
        return
    for name, own in present.items():
        if name not in saved:
            yield f"Dataset {name!r} is new."
            continue
        differing = [what for what in own if own[what] != saved[name].get(what)]
        if name in mended:
            differing = [what for what in differing if what not in ("rows", "token counts")]
        if differing:
            yield f"Dataset {name!r} has other {differing[0]}."
    yield from (f"Dataset {name!r} is no longer in the mixture." for name in saved if name not in present)
