"""Making a model that ignores `num_items_in_batch`, as Qwen2-Audio does, divide its loss by it."""

from functools import wraps
from typing import Any

import torch
from torch import Tensor

from mm_datamodule.encoding.architecture import auto_class
from mm_datamodule.encoding.encoder import Encoder
from mm_datamodule.types.sample import IGNORED

_settled: set[type] = set()  # the configs' classes, since finding out may take seconds


def teach_num_items(encoder: Encoder) -> None:
    """Wrap the `forward` of the model's class, if it needs that.

    It is the class that changes, because the data never sees the model, and peft calls `forward` past any hook.
    """
    config, family = encoder.config, encoder.rules
    if type(config) in _settled:
        return
    if not encoder.honours_num_items:
        from transformers import AutoConfig  # slow to import

        config = config or AutoConfig.for_model(family.model_types[0])  # type: ignore[attr-defined]
        model_class = auto_class(config)._model_mapping.get(type(config), None)
        if model_class is not None and type(config) not in _settled:
            model_class.forward = _dividing(model_class.forward)
    if config is not None:
        _settled.add(type(config))


def _dividing(forward: Any) -> Any:
    @wraps(forward)
    def divide(model: Any, *args: Any, num_items_in_batch: Any = None, **kwargs: Any) -> Any:
        output = forward(model, *args, **kwargs)
        if num_items_in_batch is None or kwargs.get("labels") is None:
            return output
        loss = loss_sum(output[0], kwargs["labels"])[0] / num_items_in_batch
        if isinstance(output, tuple):
            return loss, *output[1:]
        output.loss = loss
        return output

    return divide


def loss_sum(mean: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Turn the mean loss of a batch's `labels` into their summed loss and their number. The mean of none is NaN."""
    count = (labels[..., 1:] != IGNORED).sum()
    return torch.where(count > 0, mean, 0.0).to(torch.promote_types(mean.dtype, torch.float32)) * count, count
