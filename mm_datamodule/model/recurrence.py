"""Starting a hybrid model's convolutions and linear attention afresh at each sample, or from its trunk in a tree.

Such a layer is mostly projections, which treat each token alone and run on the whole pack. Only two functions of the
model's module carry state along the tokens, and we put ours in front of those. Given a pack, ours passes the segments
to the kernel as its own argument, or, where the kernel does not take that, calls it once for each segment.

In a tree, a convolution gets the last few tokens of its trunk again before each branch. Linear attention runs over the
tree's nodes, one level of depth at a time, and each node starts from its parent's last state.
"""

import sys
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from mm_datamodule.errors import ConfigError
from mm_datamodule.model.pack import Pack, from_host, key_paths, nodes_of
from mm_datamodule.model.peers import on_all_tokens

RESETS = "pack_resets"  # the argument that takes a `Resets` from the language model down to the two functions


class _Stateful(NamedTuple):
    name: str  # in the model's module
    inputs: tuple[str, ...]  # the arguments that have an entry for each token, in the signature's order
    axis: int  # of their tokens
    marker: str  # the argument that tells its kernel where the segments are


_CONVOLUTION = _Stateful("causal_conv1d_fn", ("hidden_states",), 2, "seq_idx")
_DELTA_RULE = _Stateful("torch_chunk_gated_delta_rule", ("query", "key", "value", "g", "beta"), 1, "cu_seqlens")
_CALLED_BY = {"conv": (_CONVOLUTION,), "linear_attention": (_CONVOLUTION, _DELTA_RULE)}
_heeds_marker: dict[tuple[Any, ...], bool] = {}


# Takes the inputs as [1, tokens, ...] and further arguments. Returns the output, and linear attention's last states.
_Run: TypeAlias = Callable[..., tuple[Tensor, Any]]


class _Sequences:
    """Sequences that lie end to end, in the forms that the kernels take."""

    def __init__(self, lengths: list[int], device: torch.device) -> None:
        self.lengths, self._device = lengths, device

    @cached_property
    def cu_seqlens(self) -> Tensor:
        return from_host(np.cumsum([0, *self.lengths], dtype=np.int32), self._device)

    @cached_property
    def seq_idx(self) -> Tensor:
        return from_host(np.arange(len(self.lengths), dtype=np.int32).repeat(self.lengths)[None], self._device)


class _Route(NamedTuple):
    """The order in which a stateful function goes through a pack's tokens."""

    levels: list[_Sequences]
    parents: Sequence[Tensor] = ()  # for each level but the first, which sequence of the level before each one follows
    slots: Tensor | None = None  # the tokens to gather; None takes them as they lie
    places: Tensor | None = None  # where each token's result then is


class Resets:
    """Where a pack's state starts afresh. It is an argument of each layer, so a recomputed layer has it too."""

    def __init__(self, pack: Pack, config: Any) -> None:
        self._pack, self._device = pack, pack.positions.device
        self.peers, self.tokens = pack.peers, pack.positions.numel()
        self._routes: dict[int | None, _Route] = {}
        self.calls_left = sum(len(_CALLED_BY.get(kind, ())) for kind in config.layer_types)

    def route(self, context: int | None) -> _Route:
        """`context` is how many earlier tokens a result depends on, or None if it depends on them all."""
        if context not in self._routes:
            if not self._pack.is_tree:
                route = _Route([_Sequences([segment.length for segment in self._pack.segments], self._device)])
            else:
                route = self._by_level() if context is None else self._with_context(context)
            self._routes[context] = route
        return self._routes[context]

    def _with_context(self, context: int) -> _Route:
        segments = self._pack.segments
        paths = zip(segments, key_paths(segments), strict=True)
        sequences = [path[max(segment.shared - context, 0) :].copy() for segment, path in paths]
        is_own = np.concatenate([slots >= segment.start for segment, slots in zip(segments, sequences, strict=True)])
        slots, places = (from_host(one, self._device) for one in (np.concatenate(sequences), np.flatnonzero(is_own)))
        return _Route([_Sequences(list(map(len, sequences)), self._device)], (), slots, places)

    def _by_level(self) -> _Route:
        nodes = nodes_of(self._pack.segments)
        levels: list[list[Any]] = []
        depths: list[int] = []
        ranks = []  # each node's place in its level
        for node in nodes:
            depth = 0 if node.parent is None else depths[node.parent] + 1
            depths.append(depth)
            if depth == len(levels):
                levels.append([])
            ranks.append(len(levels[depth]))
            levels[depth].append(node)
        slots = np.concatenate([np.arange(node.start, node.end) for level in levels for node in level])
        return _Route(
            [_Sequences([node.end - node.start for node in level], self._device) for level in levels],
            [from_host([ranks[node.parent] for node in level], self._device) for level in levels[1:]],
            from_host(slots, self._device),
            from_host(slots.argsort(), self._device),
        )

    def check_all_applied(self) -> None:
        if self.calls_left > 0:
            raise ConfigError(
                "Some of this model's convolution or linear-attention layers were replaced by code that may carry one "
                'sample into the next. Load the model with use_kernels=False, or set batching="bucket".'
            )


def divert_stateful_functions(decoder: Any) -> None:
    """Put our function in front of each stateful one. It passes on every call that brings no `Resets`."""
    module = sys.modules[type(decoder).__module__]
    for function in (_CONVOLUTION, _DELTA_RULE):
        stock = getattr(module, function.name, None)
        if stock is not None and getattr(stock, "func", None) is not _call:
            setattr(module, function.name, partial(_call, function, stock))


def _call(function: _Stateful, stock: Any, *args: Any, **kwargs: Any) -> Any:
    if (resets := kwargs.pop(RESETS, None)) is None:
        return stock(*args, **kwargs)
    return _call_on_pack(function, stock, resets, args, kwargs)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _call_on_pack(function: _Stateful, stock: Any, resets: Resets, args: Any, kwargs: dict[str, Any]) -> Any:
    given = min(len(args), len(function.inputs))
    names, axis = function.inputs[given:], function.axis
    weights = args[given:]  # a convolution's, and its bias
    context = None if function is _DELTA_RULE else (weights[0].shape[-1] - 1) * kwargs.get("dilation", 1)

    def run(weights: Any, inputs: Any, **more: Any) -> tuple[Tensor, Any]:
        moved = [values.movedim(1, axis) for values in inputs]
        named = dict(zip(names, moved[given:], strict=True))
        result = stock(*moved[:given], *weights, **kwargs | named | more)
        return result if function is _DELTA_RULE else (result.movedim(axis, 1), None)

    def run_pack(*arguments: Tensor) -> Tensor:
        inputs, run_once = list(arguments[: len(function.inputs)]), partial(run, arguments[len(function.inputs) :])
        # transformers swaps a hub kernel in by replacing `forward`, and may do that in the middle of a run.
        key = stock, getattr(stock, "forward", None), inputs[0].device, inputs[0].dtype
        if key not in _heeds_marker:
            _heeds_marker[key] = _keeps_segments_apart(run_once, inputs, function.marker)
        apart = partial(_in_one_call, function.marker) if _heeds_marker[key] else _one_by_one
        return _follow(resets.route(context), partial(apart, run_once), inputs)

    in_rows = [values.movedim(axis, 1) for values in (*args[:given], *(kwargs[name] for name in names))]
    inputs = [values.reshape(1, -1, *values.shape[2:]) for values in in_rows]
    if resets.peers is None:
        output = run_pack(*inputs, *weights)
    else:
        output = on_all_tokens(resets.peers, resets.tokens, run_pack, inputs, weights)
    resets.calls_left -= 1
    output = output.reshape(len(in_rows[0]), -1, *output.shape[2:]).movedim(1, axis)
    return (output, None) if function is _DELTA_RULE else output


def _follow(route: _Route, run_apart: _Run, inputs: list[Tensor]) -> Tensor:
    if route.slots is None or route.places is None:
        return run_apart(inputs, route.levels[0])[0]
    sizes = [sum(level.lengths) for level in route.levels]
    by_level = zip(*(values.index_select(1, route.slots).split(sizes, 1) for values in inputs), strict=True)
    outputs = []
    start: dict[str, Tensor] = {}
    for depth, (level, own) in enumerate(zip(route.levels, by_level, strict=True)):
        has_children = depth < len(route.parents)
        output, states = run_apart(own, level, **start, **({"output_final_state": True} if has_children else {}))
        outputs.append(output)
        if has_children:
            start = {"initial_state": states.index_select(0, route.parents[depth])}
    return torch.cat(outputs, 1).index_select(1, route.places)


def _in_one_call(marker: str, run: _Run, inputs: Any, sequences: _Sequences, **state: Any) -> tuple[Tensor, Any]:
    return run(inputs, **{marker: getattr(sequences, marker)}, **state)


def _one_by_one(run: _Run, inputs: Any, sequences: _Sequences, **state: Any) -> tuple[Tensor, Any]:
    each = zip(*(values.split(sequences.lengths, 1) for values in inputs), strict=True)
    starts: list[dict[str, Tensor]] = [{}] * len(sequences.lengths)
    if "initial_state" in state:
        starts = [{"initial_state": own} for own in state["initial_state"].split(1)]
    outputs, states = zip(*(run(own, **state | start) for own, start in zip(each, starts, strict=True)), strict=True)
    return torch.cat(outputs, 1), None if states[0] is None else torch.cat(states)


@torch.no_grad()
def _keeps_segments_apart(run: _Run, like: list[Tensor], marker: str) -> bool:
    """Try a kernel on two segments. Changing the first must leave the second's results as they were.

    Together they are as long as the pack, because a kernel may tune itself for good on its first call.
    """
    generator, half = torch.Generator().manual_seed(0), max(8, (like[0].shape[1] + 1) // 2)
    # They are small and negative, because one of them is the logarithm of a decay.
    shapes = [(1, 2 * half, *one.shape[2:]) for one in like]
    randoms = [torch.rand(shape, generator=generator, device="cpu").div(-10) for shape in shapes]
    inputs = [values.to(one) for values, one in zip(randoms, like, strict=True)]
    changed = [torch.cat([values[:, :half] * 3, values[:, half:]], 1) for values in inputs]
    sequences = _Sequences([half, half], like[0].device)
    try:
        first, second = (_in_one_call(marker, run, own, sequences)[0][:, half:] for own in (inputs, changed))
    except (TypeError, ValueError):  # transformers' own versions refuse the argument
        return False
    return torch.equal(first, second)
