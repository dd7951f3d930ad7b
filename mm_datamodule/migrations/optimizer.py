"""The bundled modules' part of a checkpoint of 0.1.0 or 0.2.0: their record, the optimizer's state and the schedule."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain, repeat
from pathlib import Path
from typing import Any, TypeAlias

from torch import Tensor, nn
from torch.optim import Optimizer

from mm_datamodule.errors import ConfigError

State: TypeAlias = dict[str, Any]
TUNER_KEY = "mm_datamodule_tuner"  # in a checkpoint: what the bundled modules save beside Lightning's own entries
_TRAINED_KEY = "mm_datamodule_trained"  # new in 0.2.0


def migrate_tuner(
    checkpoint: State,
    parameters: Mapping[str, Tensor],
    groups: Sequence[Sequence[str]] | None,
    total_steps: Callable[[], int],
) -> None:
    """Rewrite a checkpoint in place. One of this release is left as it is.

    `parameters` are those that train. `groups` names those of each of the optimizer's groups, or is None unless the
    checkpoint is to go on training with the bundled optimizer.
    """
    is_first = _is_of_first_release(checkpoint)
    if not is_first and _TRAINED_KEY not in checkpoint:
        return
    settings = checkpoint.get("hyper_parameters", {})
    _check_experts(settings, checkpoint.get("state_dict"), parameters)
    # Adam's moments have the scale of the gradients that they saw, so a run that did not clip must not begin to.
    record = {"parts": checkpoint.pop("mm_datamodule_parts", []), "max_norm": 0.0}
    checkpoint[TUNER_KEY] = record | ({} if is_first else {"trained": checkpoint.pop(_TRAINED_KEY)})
    if is_first and groups is not None:
        [schedule] = checkpoint["lr_schedulers"]
        schedule["curve"] = _curve_through(schedule, total_steps(), settings.get("warmup_fraction", 0.03))
        if "state_dict" in checkpoint:  # otherwise a sharding strategy has loaded the optimizer's state already
            checkpoint["optimizer_states"] = [_by_position(checkpoint["optimizer_states"][0], parameters, groups)]


def lora_of(checkpoint: State) -> State | None:
    """Return the `lora` argument that today gives a checkpoint's adapter. The default used to leave experts out."""
    lora: State | None = checkpoint.get("hyper_parameters", {}).get("lora")
    return lora if lora is None or TUNER_KEY in checkpoint else {"target_parameters": None} | lora


@contextmanager
def migrating_sharded_optimizer(
    optimizer: Optimizer, parameters: Mapping[str, Tensor], path: Path, checkpoint: State
) -> Iterator[None]:
    """Enter this while a sharding strategy loads the optimizer's state, which it does before any hook can see it."""
    with ExitStack() as undo:
        if _is_of_first_release(checkpoint):
            undo.enter_context(optimizer.register_load_state_dict_pre_hook(_by_name))
        # 0.1.0 saved no state for a parameter that never had a gradient. torch asks for none for a frozen one.
        for parameter in _without_saved_state(parameters, path):
            if parameter in optimizer.state:
                undo.callback(_restore_state, optimizer, parameter, optimizer.state.pop(parameter))
                parameter.requires_grad_(False)
        yield


def _is_of_first_release(checkpoint: State) -> bool:
    has_record = TUNER_KEY in checkpoint or _TRAINED_KEY in checkpoint
    schedules = checkpoint.get("lr_schedulers") or [{}]
    is_plain_lambda = "lr_lambdas" in schedules[0] and "curve" not in schedules[0]
    return not has_record and is_plain_lambda and "model_name_or_path" in checkpoint.get("hyper_parameters", {})


def _check_experts(settings: State, weights: State | None, parameters: Mapping[str, Tensor]) -> None:
    on_experts = [name for name in parameters if ".experts.lora_" in name]
    if on_experts and "target_parameters" not in (settings.get("lora") or {}) and on_experts[0] not in (weights or {}):
        raise ConfigError(
            "This checkpoint is of an older release, whose LoRA left the routed experts out. To load it, add "
            "target_parameters: [] to lora."
        )


def _curve_through(schedule: State, total: int, warmup_fraction: float) -> State:
    """0.1.0 saved the rate but not the run's length, so only the rate can tell that the length has changed."""
    step, warmup = schedule["last_epoch"], math.ceil(warmup_fraction * total)
    peak, rate = max(zip(schedule["base_lrs"], schedule["_last_lr"], strict=False))
    decayed = min(1.0, (step - warmup) / max(1, total - warmup))
    expected = (step + 1) / (warmup + 1) if step < warmup else 0.5 + 0.5 * math.cos(math.pi * decayed)
    if not peak or math.isclose(rate / peak, expected):
        return dict(
            total_steps=total, warmup_steps=warmup, start_step=-1, start_share=0.0, top_step=warmup, top_share=1.0
        )
    # This curve has the saved rate, and a warm-up that no run has, so the schedule draws the rest of it anew.
    share = float(rate / peak)
    top = dict(top_step=step + 1, top_share=1.0) if step < warmup else dict(top_step=step, top_share=share)
    return dict(total_steps=step + 2, warmup_steps=-1, start_step=step, start_share=share) | top


def _by_position(saved: State, parameters: Mapping[str, Tensor], groups: Sequence[Sequence[str]]) -> State:
    """0.1.0's first group held the parameters that are named as biases or norms, and its second the others."""
    keys = [key for group in saved["param_groups"] for key in group["params"]]
    exempt = [name for name in parameters if "bias" in name or "norm" in name.lower()]
    if len(keys) != len(parameters) or len(saved["param_groups"][0]["params"]) not in (len(exempt), len(parameters)):
        return saved  # it trained other parameters, and the optimizer will say so
    key_of = dict(zip(dict.fromkeys([*exempt, *parameters]), keys, strict=True))
    return _regrouped(saved, [[key_of[name] for name in group] for group in groups])


def _by_name(optimizer: Optimizer, saved: State) -> State:
    """FSDP has paired the states with the parameters by name, and numbered them in this optimizer's order."""
    groups: list[list[nn.Parameter]] = [group["params"] for group in optimizer.param_groups]
    keys = [group["params"] for group in saved["param_groups"]]
    fits = list(map(len, keys)) == list(map(len, groups)) and all(
        saved["state"].get(key, {}).get("exp_avg", parameter).shape == parameter.shape
        for key, parameter in zip(chain(*keys), chain(*groups), strict=True)
    )
    key_of = {parameter: key for key, parameter in enumerate(chain(*groups))}
    return saved if fits else _regrouped(saved, [[key_of[parameter] for parameter in group] for group in groups])


def _regrouped(saved: State, keys: Sequence[list[int]]) -> State:
    settings = chain(saved["param_groups"], repeat(saved["param_groups"][-1]))
    return saved | {"param_groups": [next(settings) | {"params": group} for group in keys]}


def _without_saved_state(parameters: Mapping[str, Tensor], path: Path) -> list[Tensor]:
    """Return the parameters that have no optimizer state in a sharded checkpoint, if it has any state at all."""
    from torch.distributed.checkpoint.filesystem import FileSystemReader

    if not (path / ".metadata").is_file():
        return []
    keys, prefix = FileSystemReader(path).read_metadata().state_dict_metadata, "optimizer_0.state."
    saved = {key.removeprefix(prefix).rpartition(".")[0] for key in keys if key.startswith(prefix)}
    return [parameter for name, parameter in parameters.items() if saved and name not in saved]


def _restore_state(optimizer: Optimizer, parameter: Tensor, state: State) -> None:
    optimizer.state[parameter.requires_grad_()] = state
