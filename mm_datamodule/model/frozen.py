"""Leaving out of a checkpoint the weights that are still as the pretrained model has them."""

import re
from collections.abc import Collection, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

from mm_datamodule.errors import ConfigError

_WRAPPERS = re.compile(r"\b(_fsdp_wrapped_module|_checkpoint_wrapped_module|_orig_mod)\.")


def plain_name(name: str) -> str:
    """Return the name that a parameter has without FSDP, activation checkpointing or torch.compile."""
    return _WRAPPERS.sub("", name)


class FrozenWeights:
    """Knows by their digests which entries of a module's state come from its pretrained model, and never change.

    A checkpoint holds those digests in place of the weights, so a module that loads it can tell if it has the same.
    Make it just after the model is loaded.
    """

    def __init__(self, module: nn.Module) -> None:
        self._digests = _digests_of_frozen(module)
        self._changed: set[str] = set()  # frozen, but no longer the pretrained model's
        self._left_out: Collection[str] = ()  # of the checkpoint that is being loaded
        module.register_load_state_dict_post_hook(self._excuse_left_out)

    def look_again(self, module: nn.Module, *, has_grown: bool = False) -> None:
        """Find the weights that were changed since they were loaded. The module must not be sharded yet."""
        now = _digests_of_frozen(module)
        if has_grown:  # peft has renamed the embedding tables
            self._digests = {name: self._digests.get(name, digest) for name, digest in now.items()}
        self._changed |= {name for name, digest in self._digests.items() if now.get(name) != digest}

    def leave_out(self, module: nn.Module, state: MutableMapping[str, Any]) -> dict[str, str]:
        """Take the pretrained weights out of a state that is about to be saved, and return their digests."""
        self._changed |= {plain_name(name) for name, one in module.named_parameters() if one.requires_grad}
        if _has_changed_its_base(module):
            return {}
        left_out = {name: digest for name, digest in self._digests.items() if name not in self._changed}
        for name in [name for name in state if plain_name(name) in left_out]:
            del state[name]
        return left_out

    def prepare_to_load(self, module: nn.Module, left_out: Mapping[str, str], state: MutableMapping[str, Any]) -> None:
        """Refuse a checkpoint of another pretrained model, and let the module load one that lacks those weights.

        `state` has the checkpoint's weights, or is empty if a sharding strategy loads them by itself.
        """
        own = {plain_name(name): tensor for name, tensor in module.state_dict().items()} if state else {}
        known = {name: digest for name, digest in self._digests.items() if name not in self._changed}
        for name, digest in left_out.items():
            if digest != (known.get(name) or (name in own and _digest(own[name]))):
                raise ConfigError(
                    f"This checkpoint holds only the weights that its run trained, and {name} differs from the one "
                    "that it was trained with. Give the same model_name_or_path, model_kwargs and lora as that run "
                    "had. If that model has been replaced since, restore it, or name its revision in model_kwargs."
                )
        # A quantised layer cannot load its own state, so weights that the module already has are not loaded again.
        same = {name for name in known.keys() & state.keys() if torch.equal(state[name].cpu(), own[name].cpu())}
        for name in same:
            del state[name]
        self._left_out = same | left_out.keys()
        self._changed |= known.keys() - self._left_out

    def _excuse_left_out(self, module: nn.Module, keys: Any) -> None:
        keys.missing_keys[:] = [name for name in keys.missing_keys if plain_name(name) not in self._left_out]


@contextmanager
def state_without(module: nn.Module, names: Collection[str]) -> Iterator[None]:
    """Keep some names out of `state_dict()`, by which a sharding strategy chooses what to ask a checkpoint for."""

    def drop(_module: nn.Module, state: dict[str, Any], *_: Any) -> None:
        for name in [name for name in state if plain_name(name) in names]:
            del state[name]

    with module.register_state_dict_post_hook(drop):
        yield


def _digests_of_frozen(module: nn.Module) -> dict[str, str]:
    """Buffers may change without a gradient, so they are always saved. A quantised weight's scales are not buffers."""
    buffers = {name for name, _ in module.named_buffers(remove_duplicate=False)}
    return {
        plain_name(name): _digest(tensor)
        for name, tensor in module.state_dict(keep_vars=True).items()
        if isinstance(tensor, Tensor) and not tensor.requires_grad and name not in buffers
    }


def _digest(tensor: Tensor) -> str:
    """Hash the weights as bfloat16, so that a model is recognised whether it was loaded as that or as float32."""
    values = tensor.data.to(torch.bfloat16) if tensor.is_floating_point() else tensor.data
    return xxhash.xxh3_64_hexdigest(values.cpu().reshape(-1).view(torch.uint8).numpy().data)


def _has_changed_its_base(module: nn.Module) -> bool:
    """PiSSA and its like move a part of each weight into the adapter, with results that differ between machines."""
    configs = (config for part in module.modules() for config in vars(part).get("peft_config", {}).values())
    return any(getattr(config, "init_lora_weights", True) not in (True, False, "gaussian") for config in configs)
