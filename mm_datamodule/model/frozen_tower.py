"""Running a frozen tower on the items that the cache lacks, and putting the cached features among the results.

Features have a row for each placeholder token, so they can be cut into items. If the projector trains, a hook makes it
hand on its input in its output's shape. The model then orders and unpads those rows as it would the features, and the
projector runs later, on the cached and the new rows together.
"""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial, update_wrapper
from itertools import chain
from types import SimpleNamespace
from typing import Any

import torch
import xxhash
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPooling

from mm_datamodule.batching.cached_media import CachedMedia
from mm_datamodule.encoding.families.feature_layouts import FeatureLayout
from mm_datamodule.errors import ConfigError
from mm_datamodule.types.conversation import MediaKind
from mm_datamodule.types.sample import FeatureEntry


class FrozenTower:
    """The part of a model whose output for one kind is cached, as it is when this is made."""

    def __init__(self, owner: Any, kind: MediaKind, layout: FeatureLayout) -> None:
        self.owner, self._kind, self._layout = owner, kind, layout
        named = dict(owner.named_modules())
        listed = (named[name] for name in layout.projectors if name in named)
        projectors = [one for part in listed for one in (part if isinstance(part, nn.ModuleList) else [part])]
        in_projectors = _inside(projectors)
        tower = [part for part in _inside(named[name] for name in layout.frozen) if part not in in_projectors]
        self._trained = [] if _is_constant(in_projectors) else projectors
        self._modules = [owner, *tower, *([] if self._trained else in_projectors)]  # an owner may hold a newline
        self._parameters = [one for part in self._modules for one in part.parameters(recurse=False)]
        self.is_constant = _is_constant(tower) and not any(one.requires_grad for one in self._parameters)
        self._digest, self._versions = "", None

    @classmethod
    def find(cls, model: nn.Module, kind: MediaKind, layout: FeatureLayout) -> "FrozenTower | None":
        """Return the tower, if the model has one whose output depends on nothing but its input."""
        for owner in model.modules():
            has_all = all(name in dict(owner.named_children()) for name in layout.frozen)
            if (
                has_all
                and hasattr(owner, f"get_{kind}_features")
                and type(owner).__module__.startswith("transformers.")
            ):
                tower = cls(owner, kind, layout)
                # Weights that DeepSpeed or accelerate holds elsewhere cannot be hashed.
                is_elsewhere = any(one.is_meta or hasattr(one, "ds_id") for one in owner.parameters())
                return tower if tower.is_constant and not is_elsewhere else None
        return None

    def digest(self) -> str:
        """Hash this rank's part of the weights, with all else in the model that decides the features."""
        config = self.owner.config
        settings = {name: value for name, value in config.to_dict().items() if not name.startswith("_")}
        attention = {getattr(getattr(part, "config", None), "_attn_implementation", None) for part in self._modules[1:]}
        hasher = xxhash.xxh3_128(repr((settings, sorted(map(str, attention)), bool(self._trained))).encode())
        for part in self._modules:
            for tensor in chain(part.parameters(recurse=False), part.buffers(recurse=False)):
                local = (tensor.to_local() if hasattr(tensor, "to_local") else tensor).detach()
                hasher.update(f"{local.dtype} {local.shape}".encode())
                on_host = local.to("cpu", copy=True)  # FSDP cannot free a tensor that numpy has seen
                hasher.update(on_host.reshape(-1).view(torch.uint8).numpy().data)
        return hasher.hexdigest()

    def take_cached_media(self, digest: str | None) -> None:
        """Have the model take `CachedMedia`. Given today's `digest`, it also notices if the weights are written to."""
        self._digest, self._versions = digest or "", self._version_counts() if digest else None
        name = f"get_{self._kind}_features"
        if name not in vars(self.owner):
            stock = getattr(self.owner, name)
            vars(self.owner)[name] = update_wrapper(partial(_get_features, self.owner, self._kind, stock), stock)

    def features(
        self, media: CachedMedia, run: Callable[[Tensor], Any], keep: Callable[[FeatureEntry, list[Tensor]], None]
    ) -> Any:
        """Return what the model's own method would for all the items. `run` calls that method on the new ones."""
        self._check_unchanged()
        items = media.call.items
        new_rows = [item.rows for item in items if not item.is_cached]
        new = iter(() if media.new is None else self._compute(run, media.new, new_rows))
        cached_rows = [item.rows for item in items if item.is_cached]
        cached = zip(*(values.split(cached_rows) for values in media.call.cached), strict=True)
        by_item = [list(next(cached if item.is_cached else new)) for item in items]
        for item, own in zip(items, by_item, strict=True):
            if item.to_keep:
                keep(item.to_keep, own)
        fields = list(map(torch.cat, zip(*by_item, strict=True)))
        if self._trained:
            fields = [part(values).flatten(0, -2) for part, values in zip(self._trained, fields, strict=True)]
        main, *deepstack = fields
        output: Any = BaseModelOutputWithPooling()
        output[self._layout.field] = [main] if self._layout.is_list else main[None]
        output.deepstack_features = [[values] for values in deepstack]
        output.attention_mask = main.new_ones((1, len(main)), dtype=torch.bool)  # Gemma 4's sound has one
        return output

    def _compute(self, run: Callable[[Tensor], Any], inputs: Tensor, rows: list[int]) -> list[tuple[Tensor, ...]]:
        """Return each new item's features, or its input to the projectors if they train."""
        units: dict[nn.Module, tuple[int, ...]] = {}  # the shape of the least input that each projector takes

        def hand_on_input(projector: nn.Module, args: Any, kwargs: Any, output: Tensor) -> Tensor:
            given: Tensor = (*args, *kwargs.values())[0]
            units[projector] = given.shape[-1:] if given.shape[:-1] == output.shape[:-1] else given.shape[1:]
            return given.reshape(*output.shape[:-1], -1)

        with ExitStack() as hooks, torch.no_grad():
            for projector in self._trained:
                hooks.enter_context(projector.register_forward_hook(hand_on_input, with_kwargs=True))
            output = run(inputs.to(self.owner.dtype))  # as a Trainer's precision would have cast them
        if self._trained:
            torch.clear_autocast_cache()  # it has copies of the projector's weights that were made with no gradient
        main = output[self._layout.field]
        if (is_real := output.get("attention_mask")) is not None:
            main = main[is_real]
        fields = [_as_rows(values).split(rows) for values in (main, *(output.get("deepstack_features") or ()))]
        if self._trained:
            pairs = zip(self._trained, fields, strict=True)
            fields = [tuple(values.reshape(-1, *units[part]) for values in parts) for part, parts in pairs]
        return list(zip(*fields, strict=True))

    def _check_unchanged(self) -> None:
        is_written_to = self._versions is not None and self._versions != self._version_counts()
        if any(one.requires_grad for one in self._parameters) or (is_written_to and self.digest() != self._digest):
            raise ConfigError(
                f"The {self._kind} tower or its projector was unfrozen or changed during a pass over the data, whose "
                "batches hold cached features. Do that between passes, as in on_train_epoch_start, or set "
                "feature_cache=False."
            )
        if is_written_to:
            self._versions = self._version_counts()

    def _version_counts(self) -> Any:
        return [one._version for one in self._parameters]


def _get_features(owner: Any, kind: MediaKind, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    name = None if args else next((name for name, one in kwargs.items() if isinstance(one, CachedMedia)), None)
    media = args[0] if args else kwargs.get(name or "")
    if not isinstance(media, CachedMedia):
        return stock(*args, **kwargs)

    def run(new: Tensor) -> Any:
        return stock(**kwargs | {name: new}) if name else stock(new, *args[1:], **kwargs)

    return media.compute(owner, kind, media, run)


def _as_rows(values: Any) -> Tensor:
    return values.flatten(0, -2) if isinstance(values, Tensor) else torch.cat(list(map(_as_rows, values)))


def _inside(modules: Iterable[nn.Module]) -> dict[nn.Module, None]:
    return dict.fromkeys(part for module in modules for part in module.modules())


def _is_constant(modules: Iterable[nn.Module]) -> bool:
    """Tell that nothing trains, adapts, drops out or follows a batch's statistics."""
    for part in modules:
        settings = vars(part) | vars(getattr(part, "config", SimpleNamespace()))
        rates = [rate for name, rate in settings.items() if "drop" in name or name == "p"]
        if any(isinstance(rate, float) and rate > 0 for rate in rates) or hasattr(part, "running_mean"):
            return False
        if type(part).__module__.startswith("peft.") or any(one.requires_grad for one in part.parameters(False)):
            return False
    return True
