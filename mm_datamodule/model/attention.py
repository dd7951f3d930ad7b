"""Attention that costs the sum of the samples' squared lengths, and not the square of the pack's.

A hook on the model reads a pack's segments from the batch, and gives transformers a mask of ones in their place.
transformers then asks our mask function for each kind of layer's mask, and passes the `PackMask` that it gets to our
attention function. Whatever is not a pack, such as a padded batch or a step of `generate`, takes the stock path.
"""

import copy
import sys
import threading
import warnings
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from mm_datamodule.batching.pack_layout import PackLayout, image_run_edges, read_layout
from mm_datamodule.encoding.architecture import (
    has_blocks_in_full_layers,
    has_windowed_towers,
    host_fields,
    image_block_field,
    is_known_hybrid,
    recurrent_layers,
)
from mm_datamodule.errors import ConfigError
from mm_datamodule.model.experts import autocast_experts
from mm_datamodule.model.kernels import as_additive
from mm_datamodule.model.loss import teach_logits_to_keep
from mm_datamodule.model.pack import Pack, mark_length_dynamic
from mm_datamodule.model.pack_attention import attend_to_pack, autocast
from mm_datamodule.model.pack_mask import PackMask
from mm_datamodule.model.peers import on_all_tokens
from mm_datamodule.model.recurrence import RESETS, Resets, divert_stateful_functions
from mm_datamodule.model.rotary import add_position_offsets
from mm_datamodule.model.router import heed_router_mask
from mm_datamodule.model.towers import use_windowed_attention

PACKED_SDPA = "packed_sdpa"
PACKED_EAGER = "packed_eager"  # for what sdpa cannot compute, such as soft-capping and sinks
LONG_PACK = 1024  # tokens; below this a dense mask costs little
_WHOLE_ROW_ARGUMENTS = ("position_bias", "indices", "block_indices")  # these cannot be cut into segments
_SINK_ARGUMENTS = ("s_aux", "sinks")
_EAGER_ARGUMENTS = ("softcap", *_SINK_ARGUMENTS)
_SEGMENT_ARGUMENTS = ("pack_layout", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")
_PAD_INSTEAD = 'so it cannot take packs. Use batching="bucket" or PaddingCollator.'
_warned: WeakSet[nn.Module] = WeakSet()


class _Running(threading.local):
    """The forward pass that is under way. A mask function takes no arguments of ours, so it finds the pack here."""

    def __init__(self) -> None:
        self.packs: list[Pack] = []  # one or none; torch.compile loses assignments to a thread-local object
        self.resets: list[Resets] = []  # those of that pack, if the model is a hybrid


_running = _Running()


def use_packed_attention(model: nn.Module) -> None:
    """Make a transformers model, or a module that holds one, attend to each sample of a pack on its own.

    The model changes in place, and `save_pretrained` writes no trace of it. It then also takes packs whose samples
    share prefixes. Flash and flex attention already work by segment, and stay for every other batch. The convolutions
    and linear attention of Qwen3.5 and LFM2 start afresh at each sample. A model that cannot keep samples apart runs as
    before, but refuses packs. If the module holds several language models, only the first is prepared.
    """
    if not (nested := models_around_decoder(model)):
        raise ConfigError(f"use_packed_attention needs a transformers model, and {type(model).__name__} holds none.")
    head, decoder = nested[0], nested[-1]
    try:
        current, reason = decoder.config._attn_implementation, _why_not_packable(decoder)
        packed = PACKED_SDPA if decoder._supports_sdpa else PACKED_EAGER
    except AttributeError as error:
        raise ConfigError(f"use_packed_attention does not know this transformers ({error}), {_PAD_INSTEAD}") from error
    if not _works_by_segment(current) and current not in ("sdpa", "eager", PACKED_SDPA, PACKED_EAGER):
        raise ConfigError(f'use_packed_attention would replace {current!r}. Load with attn_implementation="sdpa".')
    teach_logits_to_keep(head)
    autocast_experts(decoder)
    if head is not decoder:
        heed_router_mask(head, nested[1])
    if has_windowed_towers(head.config):
        use_windowed_attention(head)
    # Wrappers call `forward` directly and inner models drop arguments, so no single hook sees every pack.
    if reason:
        for module in {model, *nested}:
            module.register_forward_pre_hook(partial(_refuse_packs, reason), with_kwargs=True)
        return
    if not _works_by_segment(current):
        decoder.set_attn_implementation({"": packed})
    # The outermost hook runs outside torch.compile's graph, so on a peft wrapper it saves cutting that graph in two.
    wrappers = [module for module in model.modules() if hasattr(type(module), "get_base_model")]
    for level, module in enumerate([*(w for w in wrappers if head in w.modules()), *nested]):
        if not is_prepared(module):
            module.register_forward_pre_hook(partial(_enter, decoder.config), with_kwargs=True)
            module.register_forward_hook(_leave, always_call=True)
            if module is decoder:
                module.register_forward_pre_hook(add_position_offsets, with_kwargs=True)
            if module is decoder and is_known_hybrid(decoder.config):
                module.register_forward_pre_hook(_pass_resets, with_kwargs=True)
        module._pack_level = level


def is_prepared(decoder: nn.Module) -> bool:
    return "_pack_level" in vars(decoder)


def _works_by_segment(implementation: str) -> bool:
    return "flash" in implementation or "flex" in implementation


def warn_if_dense(model: nn.Module, longest_pack: int) -> None:
    """Warn, once for each model, that packs this long are slow under stock attention."""
    decoder = next(reversed(models_around_decoder(model)), None)
    if decoder is None or decoder in _warned or longest_pack < LONG_PACK:
        return
    if (current := getattr(decoder.config, "_attn_implementation", None)) in ("sdpa", "eager"):
        _warned.add(decoder)
        warnings.warn(
            f"Packs of up to {longest_pack} tokens meet {current} attention, which scores every pair of tokens in a "
            "pack and can be slower than padding. Call mm_datamodule.use_packed_attention(model) before training.",
            stacklevel=2,
        )


def models_around_decoder(model: nn.Module) -> list[Any]:
    """Return the nested transformers models that lead to the language model, which comes last."""
    models = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
    if not models:
        return []
    # A user's module may hold a tower beside its language model, and list the tower first.
    inner = {part for module in models for part in module.modules() if part is not module}
    outermost = (module for module in models if module not in inner)
    outer = max(outermost, key=lambda module: (module.main_input_name == "input_ids", module.can_generate()))
    config = outer.config.get_text_config(decoder=True)
    decoder = next((module for module in reversed(models) if module.config is config), outer)
    return [module for module in models if decoder in module.modules()]


def _why_not_packable(decoder: Any) -> str | None:
    if is_known_hybrid(decoder.config):
        return None
    attends = any("Attention" in type(module).__name__ for module in decoder.modules())
    convolves = any(isinstance(module, nn.Conv1d) for module in decoder.modules())
    if recurrent_layers(decoder.config) or convolves or not attends:
        return f"{type(decoder).__name__} has layers that carry state from one sample into the next"
    if not decoder._can_set_attn_implementation():
        return f"{type(decoder).__name__} has attention code of its own, which may let samples see each other"
    return None


def _refuse_packs(reason: str, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
    positions, mask = kwargs.get("position_ids"), kwargs.get("attention_mask")
    if isinstance(positions, Tensor) and (mask is None or isinstance(mask, PackLayout)):
        plain = positions[0] if positions.ndim == 3 else positions
        if mask is not None or bool((plain[..., 1:] == 0).any()):
            raise ConfigError(f"{reason}, {_PAD_INSTEAD}")


def _enter(config: Any, module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A pre-hook on each nested model. The outermost one that is called with a pack records it in `_running`."""
    if _running.packs and _running.packs[0].level < module._pack_level:
        return None
    _running.packs.clear()
    _running.resets.clear()
    mask, implementation = kwargs.get("attention_mask"), config._attn_implementation
    # Flash and flex attention keep a plain pack's samples apart themselves, but a hybrid's other layers need us.
    needs_us = isinstance(mask, PackLayout) or is_known_hybrid(config)
    is_ours = implementation in (PACKED_SDPA, PACKED_EAGER) or (needs_us and _works_by_segment(implementation))
    if not isinstance(mask, PackLayout):
        is_declared = "cu_seq_lens_q" in kwargs or "pack_layout" in kwargs
        may_be_pack = mask is None and _cache_of(kwargs) is None and kwargs.get("position_ids") is not None
        is_ready = mask is not None and getattr(mask, "ndim", None) != 2  # a ready mask is the caller's own business
        is_ours = is_ours and (is_declared or may_be_pack) and not is_ready
    return _start_pack(implementation, module, args, kwargs) if is_ours and len(args) <= 1 else None


@torch.compiler.disable  # type: ignore[untyped-decorator]  # whatever differs from pack to pack becomes a tensor here
def _start_pack(implementation: str, module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Record the pack, and return arguments in which it looks to transformers like one unpadded sample."""
    inputs = next((x for x in (*args, kwargs.get("input_ids"), kwargs.get("inputs_embeds")) if x is not None), None)
    if inputs is None or not _is_pack(kwargs):
        return None
    layout, positions = read_layout(kwargs, *inputs.shape[:2]), kwargs["position_ids"]
    positions = (positions[0] if positions.ndim == 3 else positions).expand(inputs.shape[:2])
    block_field, block_edges = image_block_field(module.config), []
    if block_field and (types := kwargs.get(block_field)) is not None:
        block_edges = layout.image_runs[block_field] if block_field in layout.image_runs else image_run_edges(types)
    pack = Pack.of(positions, layout, block_edges)
    if block_edges and not has_blocks_in_full_layers(module.config):
        pack.in_full_layers = Pack.of(positions, layout)
    pack.level = module._pack_level
    if _works_by_segment(implementation):
        _divert_packs(implementation)
    if is_known_hybrid(module.config) and (len(pack.segments) > len(positions) or pack.peers):
        _running.resets.append(Resets(pack, module.config.get_text_config()))
    _running.packs.append(pack)
    # Given the field, transformers would add the blocks to its mask function, where they look like any other rule.
    kwargs = {name: value for name, value in kwargs.items() if name not in (*_SEGMENT_ARGUMENTS, block_field)}
    on_host = layout.host_fields.keys() & host_fields(module.config) & kwargs.keys()
    kwargs |= {name: torch.tensor(layout.host_fields[name], device="cpu") for name in on_host}
    for name in ("logits_to_keep", "shift_labels"):
        if isinstance(kwargs.get(name), Tensor):
            mark_length_dynamic(kwargs[name])
    return args, kwargs | {"attention_mask": torch.ones_like(pack.positions, dtype=torch.bool)}


def _is_pack(kwargs: dict[str, Any]) -> bool:
    """Tell whether these arguments suit a pack, and raise if they do not although they describe several samples."""
    mask, bounds, positions = (kwargs.get(name) for name in ("attention_mask", "cu_seq_lens_q", "position_ids"))
    layout = mask if isinstance(mask, PackLayout) else kwargs.get("pack_layout")
    is_plain = positions is not None and (positions.ndim == 2 or len(positions) == 4)  # and not M-RoPE's three rows
    suits = is_plain and not isinstance(mask, Tensor) and _cache_of(kwargs) is None
    has_several = (layout is not None and len(layout.lengths) > 1) or (bounds is not None and len(bounds) > 2)
    if has_several and (not suits or kwargs.get("use_cache")):
        raise ConfigError(
            "The samples of this pack would attend to each other. A pack needs use_cache=False, no attention_mask, and "
            "position_ids that restart with each sample (of shape [4, 1, T] for Qwen-VL: give the collator the model)."
        )
    return suits


def _cache_of(kwargs: dict[str, Any]) -> Any:
    return kwargs.get("cache", kwargs.get("past_key_values"))


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _pass_resets(decoder: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if not _running.resets:
        return None
    divert_stateful_functions(decoder)  # here, since the model may have been unpickled in another process
    return args, kwargs | {RESETS: _running.resets[0], "use_cache": False}


def _leave(module: Any, args: Any, output: Any) -> None:
    """Forget the pack, and raise if the model ran it without our mask or without resetting its state."""
    if _running.packs and _running.packs[0].level == module._pack_level:
        pack, resets = _running.packs.pop(), _running.resets.pop() if _running.resets else None
        if output is not None and resets is not None:
            resets.check_all_applied()
        if output is not None and not pack.is_masked:
            raise ConfigError(f"{type(module).__name__} builds its attention mask in its own way, {_PAD_INSTEAD}")


def _divert_packs(implementation: str) -> None:
    """Put our functions in front of flash or flex attention's. They pass on all but the packs that a hook started."""
    for interface, ours in ((AttentionInterface, _attend), (AttentionMaskInterface, _make_mask)):
        if getattr(stock := interface()[implementation], "func", None) is not ours:
            interface.register(implementation, partial(ours, stock))


def _make_mask(stock: Any, **arguments: Any) -> Any:
    """`stock` is the mask function for whatever is not a pack, or its name."""
    pack = _running.packs[0] if _running.packs else None
    if isinstance(arguments.get("attention_mask"), PackMask):  # an outer model has made it already
        return arguments["attention_mask"]
    if pack is None or not pack.has_shape(arguments["batch_size"], arguments["kv_length"]):
        return (_MASKS[stock] if isinstance(stock, str) else stock)(**arguments)
    pack.is_masked = True
    if pack.in_full_layers is not None and arguments.get("local_size") is None:
        pack = pack.in_full_layers
    return PackMask(pack, arguments, additive=stock == "eager")


def _attend(
    stock: Any, module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **kwargs: Any
) -> Any:
    """As transformers calls it: [batch, heads, tokens, features] in, and [batch, tokens, heads, features] out."""
    is_pack = isinstance(attention_mask, PackMask)
    given = {name for name, argument in kwargs.items() if argument is not None}
    eager = None
    if stock == "eager" or (is_pack and not given.isdisjoint(_EAGER_ARGUMENTS)):
        eager = partial(sys.modules[type(module).__module__].eager_attention_forward, module, **kwargs)
    is_split = is_pack and attention_mask.pack.peers is not None
    if is_split and (unsplit := given.intersection((*_WHOLE_ROW_ARGUMENTS, *_SINK_ARGUMENTS))):
        raise ConfigError(f"context_parallel cannot split attention that takes {unsplit.pop()}. Leave it out.")
    if not is_pack or not given.isdisjoint(_WHOLE_ROW_ARGUMENTS):
        attend = eager or partial(_ATTENTIONS["sdpa"] if is_pack or stock == "sdpa" else stock, module, **kwargs)
        seen = attention_mask.dense if is_pack else attention_mask
        if is_pack and eager and seen.dtype == torch.bool:
            seen = as_additive(seen, query.dtype)
        return attend(query, key, value, seen)
    scale, dropout = kwargs.get("scaling"), kwargs.get("dropout", 0.0)
    over_pack = _attend_with_peers if is_split else attend_to_pack
    return over_pack(query, key, value, attention_mask, scale, dropout, eager), None


def _attend_with_peers(
    query: Tensor, key: Tensor, value: Tensor, mask: Any, scale: float | None, dropout: float, eager: Any
) -> Tensor:
    """As `attend_to_pack`, on this rank's part of the pack's tokens."""

    def attend(*states: Tensor) -> Tensor:
        q, k, v = (part.transpose(1, 2) for part in states)
        if eager is None:
            return attend_to_pack(q, k, v, mask, scale, dropout, None)
        layer = copy.copy(eager.args[0])  # the model's function reads from it how many queries a key has
        layer.num_key_value_groups = q.shape[1] // k.shape[1]
        return attend_to_pack(q, k, v, mask, scale, dropout, partial(eager.func, layer, **eager.keywords))

    states = (query, key, value) if eager else autocast(query, key, value)
    tokens = mask.pack.positions.shape[1]
    return on_all_tokens(mask.pack.peers, tokens, attend, [part.transpose(1, 2) for part in states])  # type: ignore[no-any-return]


_ATTENTIONS, _MASKS = AttentionInterface(), AttentionMaskInterface()
for _name, _stock in ((PACKED_SDPA, "sdpa"), (PACKED_EAGER, "eager")):
    AttentionInterface.register(_name, partial(_attend, _stock))
    AttentionMaskInterface.register(_name, partial(_make_mask, _stock))
