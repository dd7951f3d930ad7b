"""A transformers model's own loss: whether it is the usual one, and keeping it to the labels' logits."""

from functools import partial
from typing import Any

from torch import Tensor
from torch.nn.functional import pad

from mm_datamodule.batching.label_logits import kept, next_labels
from mm_datamodule.encoding.miniature import IGNORE_LOGITS_TO_KEEP
from mm_datamodule.types.sample import IGNORED


def has_own_loss(model: Any) -> bool:
    """Tell whether the model's loss may be more than the labels' cross-entropy: its code or its loss is a user's."""
    for module in model.modules():  # the wrappers come first
        if hasattr(type(module), "loss_function"):
            functions = type(module).forward, getattr(module.loss_function, "func", module.loss_function)
            return any(one.__module__.partition(".")[0] not in ("transformers", "mm_datamodule") for one in functions)
    return False


def teach_logits_to_keep(head: Any) -> None:
    """Make a model that ignores `logits_to_keep` heed it, by cutting down what its base model returns."""
    if head.config.model_type in IGNORE_LOGITS_TO_KEEP and not hasattr(head, "_heeds_logits_to_keep"):
        head._heeds_logits_to_keep = True
        head.base_model.register_forward_hook(_keep_states, with_kwargs=True)
        head.loss_function = partial(_loss_of_kept, head.loss_function)


def _keep_states(module: Any, args: Any, kwargs: dict[str, Any], output: Any) -> None:
    if not isinstance(keep := kwargs.get("logits_to_keep"), Tensor):
        return
    output.last_hidden_state = kept(output.last_hidden_state, keep)
    if getattr(output, "labels", None) is not None:
        # Qwen2-Audio shifts the labels itself, and drops the last logit to match, so it gets one more of each.
        output.last_hidden_state = pad(output.last_hidden_state, (0, 0, 0, 1))
        output.labels = pad(kept(next_labels(output.labels), keep), (1, 0), value=IGNORED)
        output.attention_mask = None


def _loss_of_kept(loss_function: Any, logits: Tensor, labels: Tensor, *args: Any, **kwargs: Any) -> Any:
    if isinstance(keep := kwargs.get("logits_to_keep"), Tensor):
        kwargs.setdefault("shift_labels", kept(next_labels(labels), keep))
    return loss_function(logits, labels, *args, **kwargs)
