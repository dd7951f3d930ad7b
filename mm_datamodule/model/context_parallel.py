"""Context parallelism: several ranks get the same pack, and each computes a part of it.

Hooks on the language model leave each rank a run of the tokens, after the media have been merged in, and join the runs
again at its end. Outside them the model is as in one process. Within them, all layers treat each token alone but for
attention and a hybrid's stateful functions, around which the ranks trade their tokens for heads. There each rank has
the whole pack, so trees, windows and blocks need nothing new.
"""

import copy
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mm_datamodule.batching.batch_info import BatchInfo
from mm_datamodule.batching.cached_media import CachedMedia
from mm_datamodule.batching.collators import PackingCollator
from mm_datamodule.batching.pack_layout import read_layout
from mm_datamodule.batching.trees import has_builtin_adapt_pack
from mm_datamodule.encoding import miniature
from mm_datamodule.encoding.encoder import Encoder
from mm_datamodule.errors import ConfigError, DataError
from mm_datamodule.model.attention import is_prepared, models_around_decoder, use_packed_attention
from mm_datamodule.model.dealt_towers import deal_out_media
from mm_datamodule.model.pack import SplitLayout
from mm_datamodule.model.peers import Peers
from mm_datamodule.model.trees import is_known_decoder
from mm_datamodule.types.sample import Sample
from mm_datamodule.types.text import printable

# The language model's arguments that have an entry for each token, and the axis of those.
_TOKEN_AXES = {
    "input_ids": 1,
    "inputs_embeds": 1,
    "attention_mask": 1,
    "position_ids": -1,
    "per_layer_inputs": 1,
    "visual_pos_masks": 1,
}


def peers_of(info: BatchInfo | None) -> Peers | None:
    return Peers.of(info.context_parallel) if info is not None and info.context_parallel > 1 else None


@contextmanager
def split_between_peers(model: Any, batch: Mapping[str, Any], info: BatchInfo | None) -> Iterator[Mapping[str, Any]]:
    """Yield the batch that makes the model compute only this rank's part. Its output is still that of the whole."""
    if info is None or (peers := peers_of(info)) is None:
        yield batch
        return
    tokens, cached = zip(*peers.numbers(_checksums(batch)), strict=True)
    if len(set(tokens)) > 1:  # they would wait for ever, or attend to each other's tokens
        raise _unlike_batches(info)
    # One may find features in the cache that another does not. Each then runs the tower on what it lacks.
    with _split(model, batch, peers, deals_media=len(set(cached)) == 1) as marked:
        yield marked


def check_splittable(encoder: Encoder, max_length: int) -> None:
    """Raise, with the way out, unless this encoder's model gives the same results when it is split."""
    config: Any = encoder.config
    if config is None:
        raise _refusal("it needs a transformers model, and the DataModule has no model_name_or_path")
    if not has_builtin_adapt_pack(encoder.rules):
        raise _refusal(f"{type(encoder.rules).__name__} has an adapt_pack of its own")
    decoder = config.get_text_config()
    rope = getattr(decoder, "rope_parameters", None) or {}
    for one in (rope, *(value for value in rope.values() if isinstance(value, dict))):  # some have one for each layer
        if one.get("rope_type") in ("dynamic", "longrope"):
            name = "original_max_position_embeddings" if one["rope_type"] == "longrope" else "max_position_embeddings"
            if max_length > (limit := one.get(name) or getattr(decoder, name)):
                raise _refusal(f"past {limit:,} tokens its rotary frequencies follow the longest position in sight")
    is_listed = config.model_type in getattr(encoder.rules, "model_types", ())
    is_bundled = decoder is config or (is_listed and type(encoder.rules).__module__.startswith("mm_datamodule."))
    if not (is_bundled and is_known_decoder(config)):
        _try_miniature(decoder)


@contextmanager
def _split(model: Any, batch: Mapping[str, Any], peers: Peers, *, deals_media: bool) -> Iterator[Mapping[str, Any]]:
    nested = models_around_decoder(model)
    if not nested or not is_prepared(nested[-1]):
        raise ConfigError(
            "context_parallel needs a transformers model under packed attention. Call "
            "mm_datamodule.use_packed_attention(model) before training."
        )
    layout, decoder = SplitLayout(read_layout(batch, *batch["input_ids"].shape), peers), nested[-1]
    with ExitStack() as hooks:
        take, join = partial(_take_part, peers), partial(_join_parts, peers, sum(layout.lengths))
        hooks.enter_context(decoder.register_forward_pre_hook(take, with_kwargs=True))
        hooks.enter_context(decoder.register_forward_hook(join, prepend=True))
        if deals_media:
            deal_out_media(nested[0], peers, hooks)
        yield {**batch, "attention_mask": layout}


def _take_part(peers: Peers, decoder: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    axes = {name: axis for name, axis in _TOKEN_AXES.items() if isinstance(kwargs.get(name), Tensor)}
    own: dict[str, Any] = {name: peers.part(kwargs[name], axis) for name, axis in axes.items()}
    if kwargs.get("deepstack_visual_embeds") is not None:  # they have a row for each token that the mask marks
        numbers = kwargs["visual_pos_masks"].cumsum(1) - 1
        rows = peers.part(numbers, 1)[own["visual_pos_masks"]]
        own["deepstack_visual_embeds"] = [features[rows] for features in kwargs["deepstack_visual_embeds"]]
    return tuple(peers.part(ids, 1) for ids in args), kwargs | own


def _join_parts(peers: Peers, tokens: int, decoder: Any, args: Any, output: Any) -> None:
    output.last_hidden_state = peers.whole(output.last_hidden_state, 1, tokens)
    if getattr(output, "hidden_states", None):
        output.hidden_states = tuple(peers.whole(states, 1, tokens) for states in output.hidden_states)
    if getattr(output, "router_logits", None):  # the loss that balances experts is no sum over tokens
        output.router_logits = tuple(peers.whole(one, one.ndim - 2, tokens) for one in output.router_logits)


def _checksums(batch: Mapping[str, Any]) -> Tensor:
    """Return one of the tokens and labels, and one of which media items come from the cache of features."""
    tokens = torch.cat([batch["input_ids"], batch["labels"]], 1)[0]
    calls = (media.call for media in batch.values() if isinstance(media, CachedMedia))
    cached = hash(tuple(tuple(item.is_cached for item in call.items) for call in calls))
    places = torch.arange(1, len(tokens) + 1, device=tokens.device)
    return torch.stack([(tokens * places).sum(), places.new_tensor(cached)])


def _unlike_batches(info: BatchInfo) -> DataError:
    failed = "".join(f" This rank could not load {row}" for row in info.skipped)
    rows = printable("; ".join(f"{sample.file}, row {sample.row}" for sample in info.samples[:10]))
    return DataError(
        "Ranks that split one micro-batch have got different tokens or labels. Either a row failed to load on only "
        "some of them, and the run can be resumed, or your code changes batches at random, and must draw the same on "
        f"each. This rank has {rows or 'no rows'}.{failed}"
    )


class _Reversed(Peers):
    """One process whose part is all tokens, and all heads, in reverse. A model that can be split does not notice."""

    def part(self, values: Tensor, axis: int) -> Tensor:
        return values.flip(axis)

    def whole(self, part: Tensor, axis: int, size: int) -> Tensor:
        return part.flip(axis)

    def exchange(self, values: Tensor, split_axis: int, join_axis: int, size: int) -> Tensor:
        return values.flip(split_axis, join_axis)


def _try_miniature(decoder: Any) -> None:
    ids = torch.arange(5, 17)
    pack = PackingCollator()([Sample({"input_ids": ids}), Sample({"input_ids": ids[:7]})])
    small = copy.deepcopy(decoder)
    if hasattr(small, "floor_scale"):  # Llama 4 scales its queries by their place, but only from this one on
        small.floor_scale = 2
    try:
        with miniature.miniature(small) as model:
            use_packed_attention(model)
            whole = model(**pack).logits
            with _split(model, pack, _Reversed(0, 1), deals_media=False) as marked:
                split = model(**marked).logits
    except Exception as error:  # a model that cannot be checked is not known to be safe
        raise _refusal(f"a small {decoder.model_type} model failed to run in parts ({error!r})") from error
    if not miniature.agree(split, whole):
        raise _refusal(f"a small {decoder.model_type} model gives other logits in parts than whole")


def _refusal(reason: str) -> ConfigError:
    return ConfigError(f"context_parallel cannot split this model: {reason}. Leave context_parallel out.")
