"""The cache of features, as the training process sees it. Each pass over the data asks afresh what may be cached.

An entry lies in `features/<model>/<item>.arrays`. The folder's name covers the weights, the precision and the
processor, and the file's name the item's content and budget. So no entry is ever out of date: it is only not found.
"""

from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import torch
from torch import Tensor, nn

from mm_datamodule.batching.cached_media import CachedMedia
from mm_datamodule.batching.lockstep import rank_count
from mm_datamodule.encoding.families.feature_layouts import FEATURE_LAYOUTS
from mm_datamodule.encoding.media.cached_features import FeatureLookup
from mm_datamodule.errors import ConfigError
from mm_datamodule.model.frozen_tower import FrozenTower
from mm_datamodule.model.weights import is_sharded, local_tensors
from mm_datamodule.run.ranks import gather
from mm_datamodule.run.split import OpenSplit
from mm_datamodule.storage.bounded_folder import BoundedFolder
from mm_datamodule.storage.digests import digest
from mm_datamodule.types.conversation import MEDIA_KINDS, MediaKind
from mm_datamodule.types.counts import Mask
from mm_datamodule.types.sample import FeatureEntry

FEATURES_VERSION = 1  # raise it with any change to an entry, or to the pixels or sound that an item decodes to
_MOST_WAITING_BYTES = 2**30  # past this, a slow disk loses entries, and training does not wait
_LIBRARIES = ("av", "pillow", "torch", "torchvision", "transformers")


@dataclass(frozen=True, kw_only=True)
class ModelUse:
    """How a model is run."""

    model: nn.Module
    outermost: nn.Module  # what a strategy has wrapped around it
    autocast: Mapping[str, torch.dtype | None]  # by the device's type
    precision: str = ""  # whatever else decides the types that it computes in


class FeaturePass:
    """Serves one pass over a split."""

    def __init__(
        self, lookup: FeatureLookup, towers: Mapping[MediaKind, FrozenTower], folder: BoundedFolder, use: ModelUse
    ) -> None:
        self.lookup, self._towers, self._folder, self._autocast = lookup, towers, folder, use.autocast
        self._writer = ThreadPoolExecutor(1)
        self._queued_bytes = self._written_bytes = 0  # each is counted by one thread

    def compute(self, owner: Any, kind: MediaKind, media: CachedMedia, run: Callable[[Tensor], Any]) -> Any:
        """What the model calls for a batch's `CachedMedia`."""
        if owner is not self._towers[kind].owner:  # a copy of the model, whose weights may differ by now
            media.__getattr__(kind)
        expected, now = (types.get(owner.device.type) for types in (self._autocast, autocast_types()))
        if now != expected:
            raise ConfigError(
                f"The cached features are for autocast to {expected}, and the model runs under {now}. Call "
                "use_feature_cache under the model's torch.autocast, and keep to it, or turn the cache off."
            )
        return self._towers[kind].features(media, run, self._keep)

    def finish(self) -> None:
        """Wait until the entries so far are written."""
        self._writer.submit(int).result()

    def _keep(self, entry: FeatureEntry, features: list[Tensor]) -> None:
        size = sum(values.nbytes for values in features)
        if self._queued_bytes - self._written_bytes > _MOST_WAITING_BYTES or self._folder.is_full:
            return
        self._queued_bytes += size
        copies = [values.to("cpu", non_blocking=values.is_cuda) for values in features]
        copied = torch.cuda.current_stream(features[0].device).record_event() if features[0].is_cuda else None
        self._writer.submit(self._write, entry, copies, copied, size).add_done_callback(Future.result)  # logs a bug

    def _write(self, entry: FeatureEntry, features: list[Tensor], copied: Any, size: int) -> None:
        if copied:
            copied.synchronize()
        arrays = {str(at): values.contiguous().view(torch.uint8).numpy() for at, values in enumerate(features)}
        dtypes = {str(at): str(values.dtype).removeprefix("torch.") for at, values in enumerate(features)}
        self._folder.add(entry.path, arrays, entry.notes | {"dtypes": dtypes})
        self._written_bytes += size


def begin_pass(
    use: ModelUse, split: OpenSplit, to_keep: Callable[[], Mapping[str, Mask | None]], bound: float | None, began: float
) -> FeaturePass | None:
    """Return None if the cache cannot serve the pass, or would be of no use. Sharded ranks must all call this.

    `bound` is the cache's size in bytes, and entries that were not used since `began` may be evicted.
    """
    encoder, model = split.configured.encoder, use.model
    layouts = FEATURE_LAYOUTS.get(type(encoder.rules), {})
    makes_prompts = any(dataset.options.prompt_only for dataset in split.datasets)
    is_stock = type(encoder.processor).__module__.startswith("transformers.")
    # Tensor-parallel ranks split a tower's work, and might find different entries. Context-parallel ones compare them.
    writers = split.ranks.count * split.ranks.peers
    if split.settings.collator is not None or makes_prompts or rank_count() > writers or not is_stock:
        return None
    calls = {encoder.rules.tower_call(kind) for kind in split.media_kinds}
    found = {kind: FrozenTower.find(model, kind, layout) for kind, layout in layouts.items()}
    towers = {kind: tower for kind, tower in found.items() if tower}
    is_flattened = any(name.endswith("_flat_param") for name, _ in use.outermost.named_parameters())
    if calls.isdisjoint(towers) or is_flattened:  # without use_orig_params, FSDP hides what is frozen
        return None
    sharded, root, kept = is_sharded(use.outermost), split.settings.cache_dir / "features", to_keep()
    of_all_ranks = gather if sharded else lambda value: [value]
    if not kept and not any(of_all_ranks(root.is_dir())):
        return None

    with local_tensors(use.outermost):
        digests = {kind: tower.digest() for kind, tower in towers.items()}
    device = next(iter(towers.values())).owner.device.type
    arithmetic = device, use.autocast.get(device), use.precision, split.settings.dtype, _float32_precisions()
    code = FEATURES_VERSION, [version(library) for library in _LIBRARIES]
    folder = root / digest(repr((code, encoder.key, arithmetic, of_all_ranks(digests))), length=24)
    if not kept and not any(of_all_ranks(folder.is_dir())):
        return None

    for kind, tower in towers.items():
        tower.take_cached_media(None if sharded else digests[kind])
    lookup = FeatureLookup(
        folder=folder,
        calls={kind: getattr(tower.owner.config, f"{kind}_token_id") for kind, tower in towers.items()},
        kinds=tuple(kind for kind in MEDIA_KINDS if encoder.rules.tower_call(kind) in towers),
        only_alone=any(layout.only_alone for layout in layouts.values()),
        is_sharded=sharded,
        to_keep=kept,
    )
    return FeaturePass(lookup, towers, BoundedFolder(root, bound, writers, began), use)


def autocast_types() -> dict[str, torch.dtype | None]:
    devices = "cpu", "cuda", "mps", "xpu"
    return {one: torch.get_autocast_dtype(one) if torch.is_autocast_enabled(one) else None for one in devices}


def _float32_precisions() -> list[str]:
    backends: Any = torch.backends
    return [one.fp32_precision for one in (backends, backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul)]
