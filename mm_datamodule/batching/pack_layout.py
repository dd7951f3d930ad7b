"""Where a pack's samples lie. A collator writes it down, and packed attention reads it without waiting for a device."""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn.functional import pad

from mm_datamodule.encoding.fields import TOKEN_TYPES
from mm_datamodule.errors import ConfigError


class _NotPrepared(ConfigError, AttributeError):
    """Also an AttributeError, so that code which moves or pins a batch can ask a `PackLayout` what it supports."""


class PackLayout:
    """A batch's `pack_layout`. It is no dataclass or dict, so whatever moves or casts a batch does not look inside.

    A stock model would be silently wrong on a tree, or on a hybrid model's pack. There the layout is also the batch's
    `attention_mask`, and raises when a model takes it for a tensor.
    """

    def __init__(self, lengths: Sequence[int], shared: Sequence[int] | None = None) -> None:
        self.lengths = list(lengths)  # of the segments
        self.shared = list(shared or [0] * len(lengths))  # the tokens before each one, on the path of the one before
        self.image_runs: dict[str, list[int]] = {}  # `image_run_edges` of a field of token types
        self.host_fields: dict[str, list[Any]] = {}  # the sizes of media, which the model only reads as numbers

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PackLayout) and vars(self) == vars(other)

    def __repr__(self) -> str:
        return f"PackLayout(lengths={self.lengths}, shared={self.shared})"

    def __getattr__(self, name: object) -> NoReturn:
        if not any(vars(self).get("shared", ())):
            raise _NotPrepared(
                "This model's linear-attention or convolution layers would carry one sample of a pack into the next. "
                'Call mm_datamodule.use_packed_attention(model) before training, or set batching="bucket".'
            )
        raise _NotPrepared(
            "The samples of this pack share their first tokens, which stock attention cannot follow. Call "
            "mm_datamodule.use_packed_attention(model) before training, or turn share_prefixes off. Pairs and "
            'rated answers share their prompt unless they are padded, with batching="bucket".'
        )

    __getitem__ = __getattr__


torch.serialization.add_safe_globals([PackLayout])  # so that a saved pack loads under weights_only


def read_layout(batch: Mapping[str, Any], rows: int, width: int) -> PackLayout:
    """Return the layout of a batch of this shape, with its rows laid end to end.

    A batch that brings none, or that was padded, cut or stacked after it was collated, is read from its tensors. That
    waits for the device, once.
    """
    mask, bounds, positions = (batch.get(name) for name in ("attention_mask", "cu_seq_lens_q", "position_ids"))
    layout: PackLayout | None = mask if isinstance(mask, PackLayout) else batch.get("pack_layout")
    if isinstance(mask, Tensor):
        if mask.shape == (rows, width):
            return _padded_layout(mask.cpu().bool())
    elif layout is not None and (rows, width) == (1, sum(layout.lengths)):
        return layout
    elif layout is None or not any(layout.shared):  # only its layout describes a tree
        if bounds is not None and rows == 1 and (bounds := bounds.cpu())[-1] == width:
            return PackLayout(bounds.diff().tolist())
        if positions is not None and positions.shape[-1] == width:
            plain = (positions[0] if positions.ndim == 3 else positions).cpu().expand(rows, width)
            return _cut_where(plain.diff() != 1)
    raise ConfigError(
        f"Packed attention got {rows} row(s) of {width} tokens, which is not the shape of the batch, so its samples "
        "cannot be told apart. Write the media's features over their placeholder tokens, and add or remove no token. "
        "To round a pack's length up, set pad_to_multiple_of."
    )


def _padded_layout(real: Tensor) -> PackLayout:
    """Each row's padding is a segment of its own, before or after its sample."""
    if (pad(real, (1, 1)).diff().sum(1) > 2).any():
        raise ConfigError("packed_attention takes an attention_mask with padding at the ends of a row, not within it.")
    return _cut_where(real.diff())


def _cut_where(changes: Tensor) -> PackLayout:
    """A segment starts with each row, and at each later token for which `changes` is true."""
    starts = pad(changes, (1, 0), value=True).flatten()
    return PackLayout(pad(starts, (0, 1), value=True).nonzero()[:, 0].diff().tolist())


def image_run_edges(token_types: Tensor) -> list[int]:
    """Return where each run of image or video tokens starts and ends."""
    seen = torch.logical_or(token_types == TOKEN_TYPES["image"], token_types == TOKEN_TYPES["video"])
    return pad(seen.flatten(), (1, 1)).diff().nonzero()[:, 0].tolist()
