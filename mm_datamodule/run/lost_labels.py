"""Saying what `max_length` costs a split's datasets, and stopping if that is too much."""

import logging

from mm_datamodule.run.ranks import is_first_process
from mm_datamodule.run.split import OpenSplit
from mm_datamodule.types.overlong import LengthLoss, LossPolicy, lost_shares

log = logging.getLogger(__name__)


def enforce_loss(split: OpenSplit, dataset: str, loss: LengthLoss, *, so_far: bool = False, example: str = "") -> None:
    """Raise if a dataset loses too many of its labels, with the ways on that suit this data."""
    settings, encoder, ways = split.settings, split.configured.encoder, []
    if split.configured.has_groups(split.name):
        ways.append("If a row's answers do not fit side by side in a pack, raise micro_batch_size.")
    elif settings.overlong == "auto" and encoder.train_on != "all" and encoder.processor is not None:
        ways.append('Or set overlong="window", under which a conversation goes on in further samples.')
    if loss.media:
        ways.append("If media fill the samples, fit them with image.max_tokens or video.max_tokens.")
    most_lost = settings.max_bad_fraction
    ways.append(f'To accept the loss, raise max_bad_fraction from {most_lost}, or set overlong="truncate" or "drop".')
    policy = LossPolicy(
        overlong=settings.overlong,
        max_length=settings.max_length,
        most_lost=most_lost,
        pad_to_multiple_of=settings.pad_to_multiple_of,
        other_ways=" ".join(ways),
    )
    policy.enforce(_subject(split, dataset), loss, so_far=so_far, example=example)


def report_loss(split: OpenSplit, dataset: str, loss: LengthLoss) -> None:
    if (lost := lost_shares(loss.label_share, loss.media_share)) and is_first_process():
        log.warning("%s: max_length=%d loses %s.", _subject(split, dataset), split.settings.max_length, lost)


def _subject(split: OpenSplit, dataset: str) -> str:
    return f"Dataset {dataset!r}, in the {split.name} data"
