"""Dealing a micro-batch's images, tiles and frames out to the vision towers of the ranks that split it.

Each peer runs the tower on a run of them, and all get the joined result. A peer that is dealt nothing runs the tower on
a stand-in and drops its result, since DDP and FSDP need every rank to use the same parameters.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from mm_datamodule.encoding.architecture import has_windowed_towers
from mm_datamodule.model.peers import Peers

# Towers that encode each entry of their arguments' first axis alone, with the axis along which their results lie.
_TILE_TOWERS = {
    "clip_vision_model": 0,
    "gemma4_vision": 0,
    "idefics2_vision": 0,
    "idefics3_vision": 0,
    "internvl_vision": 0,
    "pixtral": 1,
    "siglip2_vision_model": 0,
    "siglip_vision_model": 0,
    "smolvlm_vision": 0,
}


def deal_out_media(head: Any, peers: Peers, hooks: ExitStack) -> None:
    """Hook the model's vision tower until `hooks` closes. A tower that is not known here runs whole on every peer."""
    config = getattr(head.config, "vision_config", None)
    models = (module for module in head.modules() if isinstance(module, PreTrainedModel))
    if (tower := next((module for module in models if module.config is config), None)) is None:
        return
    dealer: _Dealer
    if has_windowed_towers(head.config):
        dealer = _FrameDealer(peers, 0)
    elif tower.config.model_type in _TILE_TOWERS:
        dealer = _TileDealer(peers, _TILE_TOWERS[tower.config.model_type])
    else:
        return
    hooks.enter_context(tower.register_forward_pre_hook(dealer.deal, with_kwargs=True, prepend=True))
    hooks.enter_context(tower.register_forward_hook(dealer.join))


class _Dealer:
    def __init__(self, peers: Peers, axis: int) -> None:
        self._peers, self._axis = peers, axis
        self._is_idle = False

    def deal(self, tower: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        """A pre-hook that leaves the tower this peer's share of its arguments."""
        raise NotImplementedError

    def join(self, tower: nn.Module, args: Any, output: Any) -> None:
        """A hook that puts all peers' results into the tower's output."""
        raise NotImplementedError

    def _share(self, sizes: Any) -> slice:
        """Return this peer's run of the items, which have these sizes. The runs are about equally large."""
        middles = np.cumsum(sizes) - sizes / 2
        start, end = np.searchsorted(middles * self._peers.count / sizes.sum(), self._peers.rank + np.arange(2))
        self._is_idle = start == end
        return slice(int(start), int(end))

    def _joiner(self, like: Tensor) -> Callable[[Tensor], Tensor]:
        """Return a function that joins the peers' results of this length."""
        length = 0 if self._is_idle else like.shape[self._axis]
        sizes = self._peers.numbers(torch.tensor(length, device=like.device))
        return lambda own: self._peers.concatenated(own.narrow(self._axis, 0, length), self._axis, sizes)


class _FrameDealer(_Dealer):
    """For Qwen's towers, which take all patches as one sequence, and attend within a frame."""

    def deal(self, tower: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        grid = kwargs["grid_thw"]
        frames = np.array([(1, height, width) for count, height, width in grid.tolist() for _ in range(count)])
        patches = frames.prod(1)
        share = self._share(patches)
        own = np.array([(1, tower.spatial_merge_size, tower.spatial_merge_size)]) if self._is_idle else frames[share]
        start = 0 if self._is_idle else int(patches[: share.start].sum())
        pixels = args[0][start : start + int(own.prod(1).sum())]
        return (pixels, *args[1:]), kwargs | {"grid_thw": torch.from_numpy(own).to(grid)}

    def join(self, tower: nn.Module, args: Any, output: Any) -> None:
        joined = self._joiner(output.pooler_output)
        output.pooler_output = joined(output.pooler_output)
        if getattr(output, "deepstack_features", None):
            output.deepstack_features = list(map(joined, output.deepstack_features))


class _TileDealer(_Dealer):
    def deal(self, tower: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        share = self._share(np.ones(len(args[0] if args else kwargs["pixel_values"])))
        share = slice(1) if self._is_idle else share
        names = ("pixel_values", "pixel_attention_mask", "patch_attention_mask", "pixel_position_ids")
        dealt = (name for name in (*names, "spatial_shapes", "image_sizes") if kwargs.get(name) is not None)
        return tuple(one[share] for one in args), kwargs | {name: kwargs[name][share] for name in dealt}

    def join(self, tower: nn.Module, args: Any, output: Any) -> None:
        joined = self._joiner(output.last_hidden_state)
        output.last_hidden_state = joined(output.last_hidden_state)
        if output.hidden_states:
            output.hidden_states = _LayerStates(output.hidden_states)
            output.hidden_states.joined = joined


class _LayerStates(tuple[Tensor, ...]):
    """LLaVA reads one layer's states, so only those that are asked for are joined."""

    joined: Callable[[Tensor], Tensor]

    def __getitem__(self, layer: Any) -> Any:
        return self.joined(super().__getitem__(layer))
