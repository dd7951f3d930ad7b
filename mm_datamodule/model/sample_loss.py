"""Losses that tell a batch's samples apart, whether it is a pack, a tree or padded."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mm_datamodule.batching.batch_info import BatchInfo
from mm_datamodule.batching.device import on_device
from mm_datamodule.batching.label_logits import LabelLogits, label_positions, next_labels
from mm_datamodule.batching.loss_use import NOT_SUPERVISED
from mm_datamodule.batching.num_items import loss_sum
from mm_datamodule.errors import ConfigError
from mm_datamodule.model.context_parallel import peers_of, split_between_peers
from mm_datamodule.model.loss import has_own_loss
from mm_datamodule.model.output_layer import run_for_losses
from mm_datamodule.model.peers import Peers
from mm_datamodule.types.sample import IGNORED

_FOR_THE_STOCK_LOSS = ("labels", "shift_labels", "logits_to_keep", "num_items_in_batch")
_CHANGED = (
    "The batch does not have the number of labels that its info counts. Pass this batch's own info, and choose what "
    "to label in the dataset, not by editing the batch."
)
_heeds_logits_to_keep: dict[type, bool] = {}  # by the config's class, since finding out may take seconds


class BatchLoss(NamedTuple):
    loss: Tensor  # what a training step returns
    # Each sample's summed loss, without weights or gradient, and its number of labels. If the samples cannot be told
    # apart, there is one entry for them all.
    sums: Tensor
    labels: Tensor


class _Labels(NamedTuple):
    """Has an entry for each label, in the batch's order. A batch of fillers has one entry, which is no label."""

    losses: Tensor
    is_label: Tensor
    weights: Tensor
    owners: Tensor  # the sample of each
    samples: int
    router_loss: Tensor | None  # what a mixture of experts adds to the mean loss

    def by_sample(self, values: Tensor) -> Tensor:
        return values.new_zeros(max(self.samples, 1)).index_add(0, self.owners, values)[: self.samples]


def batch_loss(model: Any, batch: Mapping[str, Any], info: BatchInfo) -> Tensor:
    """Run the model, and return what `training_step` returns, with `loss_weight` and `loss_mean` applied.

    Args:
        model: A transformers model, which may be wrapped by peft, DDP, FSDP or `torch.compile`. Or your own, for which
            `model(**batch)` returns the logits of every token, or an object with `.logits`.
        batch: One micro-batch.
        info: `data.batch_info(batch_idx)`. With `group_micro_batches`, one of its `micro_batches`.
    """
    return supervised_loss(model, batch, info).loss


def sample_log_probs(model: Any, batch: Mapping[str, Any], info: BatchInfo) -> Tensor:
    """Run the model, and return the summed log-probability of each of `info.samples`' labels, in float32.

    The arguments are those of `batch_loss`. A batch of fillers gives an empty tensor, whose sum still has a gradient.
    """
    _refuse_lists(batch, info)
    with split_between_peers(model, batch, info) as marked:
        labels = _label_losses(model, marked, info, peers_of(info), for_sum=False)
    info.use.tells_samples_apart = True
    return -labels.by_sample(labels.losses)


def supervised_loss(model: Any, batch: Mapping[str, Any], info: BatchInfo | None, own_loss: bool = False) -> BatchLoss:
    """Return `batch_loss`, and the figures to log. `info` is None for a batch that is not the DataModule's.

    With `own_loss`, the loss of data that has no weights does not rely on `info`'s labels. It is the model's own, if
    that may be more than the labels' cross-entropy.
    """
    _refuse_lists(batch, info)
    if info is not None and info.objective != "sft":
        raise ConfigError(NOT_SUPERVISED[info.objective])
    config = _config_of(model)
    is_unknown = info is None or ((own_loss or info.starts is None) and not info.has_weights and config is not None)
    if is_unknown and (has_own_loss(model) or "shift_labels" in batch or not _takes_label_positions(config)):
        arguments = {name: value for name, value in batch.items() if name != "num_items_in_batch"}
        with split_between_peers(model, arguments, info) as marked:
            total, count = loss_sum(model(**marked).loss, batch["labels"])
        sums, counts = total.detach()[None], count[None]
    else:
        with split_between_peers(model, batch, info) as marked:
            labels = _label_losses(model, marked, None if is_unknown else info, peers_of(info), for_sum=True)
        losses = labels.losses if labels.router_loss is None else labels.losses + labels.is_label * labels.router_loss
        sums, counts = labels.by_sample(losses.detach()), labels.by_sample(labels.is_label.long())
        total = (losses * labels.weights).sum()
        if info is not None and not is_unknown:
            info.use.applies_weights = True
    divisor = (info and info.divisor) or batch.get("num_items_in_batch")
    return BatchLoss(total / (counts.sum().clamp(min=1) if divisor is None else divisor), sums, counts)


def _label_losses(
    model: Any, batch: Mapping[str, Any], info: BatchInfo | None, peers: Peers | None, *, for_sum: bool
) -> _Labels:
    """Run the model with logits only at the labels. With no `info`, all of them count as one sample's.

    `for_sum` promises that only the losses' weighted sum is differentiated. If there are no weights, labels may then
    have been masked since loading. `peers` each compute as many of the labels, wherever in the pack those lie.
    """
    if info is not None and info.starts is None:
        raise ConfigError(
            "This loss must know which sample each label belongs to, but your collator does not give each sample a row "
            "of `labels`, in order and unchanged. Make it do so, or leave `collator` out. If only the rows' weights "
            "need this, you can go without them by setting `ignore: [loss_weight]` on the dataset."
        )
    all_targets = next_labels(batch["labels"])
    if info is not None:
        count = (all_targets != IGNORED).sum()
        if info.has_weights or not for_sum:
            torch._assert_async(count == info.label_tokens, _CHANGED)
        elif len(all_targets) == 1:
            torch._assert_async(count <= info.label_tokens, _CHANGED)
    keep = label_positions(all_targets, info.label_tokens if info else None)
    # transformers waits for the device at a padded batch's masks in any case.
    places = keep.flatten().nonzero()[:, 0] if keep.dtype == torch.bool else keep
    targets = all_targets.flatten()[places]
    weights = torch.ones_like(targets, dtype=torch.float32)
    if for_sum and info is not None and info.has_weights and info.label_tokens:
        weights = on_device(_weights(info), targets.device)
    own_places, own_targets, own_weights = (peers.part(one, 0) if peers else one for one in (places, targets, weights))

    def at_labels(values: Tensor) -> Tensor:
        rows = values.flatten(0, -2)
        return rows[own_places] if len(rows) == all_targets.numel() else rows  # or the model has picked them already

    config = _config_of(model)
    arguments = {name: value for name, value in batch.items() if name not in _FOR_THE_STOCK_LOSS}
    if _takes_label_positions(config):
        arguments["logits_to_keep"] = own_places if peers else keep
    losses, output = run_for_losses(model, arguments, at_labels, own_targets, own_weights if for_sum else None)
    later_starts = torch.tensor(((info and info.starts) or ())[1:], dtype=torch.long, device="cpu")
    router_loss = getattr(output, "aux_loss", None)
    if router_loss is not None and config is not None:
        router_loss = router_loss * getattr(config.get_text_config(), "router_aux_loss_coef", 0.0)
    return _Labels(
        losses=peers.whole(losses, 0, len(targets)) if peers else losses,
        is_label=targets != IGNORED,
        weights=weights,
        owners=torch.bucketize(places, on_device(later_starts, places.device), right=True),
        samples=len(info.samples) if info else 1,
        router_loss=router_loss,
    )


def _takes_label_positions(config: Any) -> bool:
    if type(config) not in _heeds_logits_to_keep:
        _heeds_logits_to_keep[type(config)] = config is not None and LabelLogits(config).is_possible
    return _heeds_logits_to_keep[type(config)]


def _weights(info: BatchInfo) -> Tensor:
    runs = (run for sample in info.samples for run in sample.label_weights or [(sample.label_tokens, 1.0)])
    counts, weights = zip(*runs, strict=True)
    return torch.from_numpy(np.repeat(np.array(weights, np.float32), counts))


def _refuse_lists(batch: object, info: BatchInfo | None) -> None:
    if not isinstance(batch, Mapping) or (info and info.micro_batches):
        raise ConfigError(
            "With group_micro_batches, take the loss of one micro-batch at a time: "
            "for micro_batch, its_info in zip(batch, info.micro_batches)."
        )


def _config_of(model: Any) -> Any:
    """Return the transformers config, or None for a model of the user's own."""
    while not hasattr(model, "config") and hasattr(model, "module"):  # DDP does not pass attributes on
        model = model.module
    if hasattr(config := getattr(model, "config", None), "get_text_config"):
        return config
    if getattr(getattr(model, "forward", model), "__module__", "").startswith(
        ("lightning.", "torch.nn.modules.module")
    ):
        raise ConfigError(
            "The model argument is a LightningModule or has no forward method. Pass the model that takes the batch, "
            "such as self.model, and not the module that holds it."
        )
    return None
