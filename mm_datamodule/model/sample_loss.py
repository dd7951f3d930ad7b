"""Losses that tell a batch's samples apart, whether it is a pack, a tree or padded."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from mm_datamodule.batching.batch_info import BatchInfo
from mm_datamodule.batching.device import on_device
from mm_datamodule.batching.label_logits import LabelLogits, next_labels
from mm_datamodule.errors import ConfigError
from mm_datamodule.model.loss import LabelLoss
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
    labels = _label_losses(model, batch, info, exact=True)
    info.use.tells_samples_apart = True
    return -labels.by_sample(labels.losses)


def supervised_loss(model: Any, batch: Mapping[str, Any], info: BatchInfo | None, own_loss: bool = False) -> BatchLoss:
    """Return `batch_loss`, and the figures to log. `info` is None for a batch that is not the DataModule's.

    With `own_loss`, data that has no weights is trained on the loss that the model returns.
    """
    _refuse_lists(batch, info)
    if info is not None and info.has_pairs:
        raise ConfigError(
            'The data has objective="preference", and a supervised loss would train on the rejected answers too. Use '
            "PreferenceTuner, or sample_log_probs."
        )
    if info is None or ((own_loss or info.starts is None) and not info.has_weights and _config_of(model) is not None):
        mean, count = LabelLoss(_config_of(model)).mean(model, dict(batch))
        total = mean.to(torch.promote_types(mean.dtype, torch.float32)) * count
        sums, counts = total.detach()[None], count[None]
    else:
        labels = _label_losses(model, batch, info, exact=info.has_weights)
        info.use.applies_weights = True
        losses = labels.losses if labels.router_loss is None else labels.losses + labels.is_label * labels.router_loss
        sums, counts = labels.by_sample(losses.detach()), labels.by_sample(labels.is_label.long())
        if info.has_weights and info.label_tokens:
            losses = losses * on_device(_weights(info), losses.device)
        total = losses.sum()
    divisor = (info and info.divisor) or batch.get("num_items_in_batch")
    return BatchLoss(total / (counts.sum().clamp(min=1) if divisor is None else divisor), sums, counts)


def _label_losses(model: Any, batch: Mapping[str, Any], info: BatchInfo, *, exact: bool) -> _Labels:
    """Run the model with logits only at the labels. Unless `exact`, labels may have been masked since loading."""
    _refuse_lists(batch, info)
    if info.starts is None:
        raise ConfigError(
            "This loss must know which sample each label belongs to, but your collator does not give each sample a row "
            "of `labels`, in order and unchanged. Make it do so, or leave `collator` out. If only the rows' weights "
            "need this, you can go without them by setting `ignore: [loss_weight]` on the dataset."
        )
    targets = next_labels(batch["labels"])
    is_pack, keep = len(targets) == 1, targets != IGNORED
    if exact or is_pack:
        torch._assert_async(keep.sum() == info.label_tokens if exact else keep.sum() <= info.label_tokens, _CHANGED)
    if is_pack:  # `nonzero` would wait for the device
        keep = places = keep[0].byte().argsort(descending=True, stable=True)[: max(1, info.label_tokens)]
    else:  # transformers waits for the device at a padded batch's masks in any case
        keep[0, -1:] |= ~keep.any()  # fillers keep one logit, so that the output layer still gets a gradient
        places = keep.flatten().nonzero()[:, 0]

    config = _config_of(model)
    if type(config) not in _heeds_logits_to_keep:
        _heeds_logits_to_keep[type(config)] = config is not None and LabelLogits(config).is_possible
    arguments = {name: value for name, value in batch.items() if name not in _FOR_THE_STOCK_LOSS}
    output = model(**arguments | ({"logits_to_keep": keep} if _heeds_logits_to_keep[type(config)] else {}))
    logits = getattr(output, "logits", output).flatten(0, -2)
    if len(logits) == targets.numel():  # the model has computed them all
        logits = logits[places]
    targets = targets.flatten()[places]
    later_starts = on_device(torch.tensor(info.starts[1:], dtype=torch.long, device="cpu"), places.device)
    router_loss = getattr(output, "aux_loss", None)
    if router_loss is not None and config is not None:
        router_loss = router_loss * getattr(config.get_text_config(), "router_aux_loss_coef", 0.0)
    return _Labels(
        losses=cross_entropy(logits.float(), targets, ignore_index=IGNORED, reduction="none"),
        is_label=targets != IGNORED,
        owners=torch.bucketize(places, later_starts, right=True),
        samples=len(info.samples),
        router_loss=router_loss,
    )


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
