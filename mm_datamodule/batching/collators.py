"""Collates samples into one micro-batch, packed or padded, that a transformers model takes as `model(**batch)`."""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

from mm_datamodule.batching.pack_layout import PackLayout, image_run_edges
from mm_datamodule.batching.positions import PackPositions
from mm_datamodule.batching.trees import check_rules_take_trees, has_builtin_adapt_pack, without_shared_prefixes
from mm_datamodule.encoding.architecture import host_fields
from mm_datamodule.encoding.fields import GRIDS, MASKS, sample_from_fields, token_tensors
from mm_datamodule.encoding.rules import BatchRules
from mm_datamodule.errors import ConfigError
from mm_datamodule.types.conversation import MEDIA_KINDS, MediaKind
from mm_datamodule.types.sample import IGNORED, Sample

Model: TypeAlias = str | os.PathLike[str] | BatchRules | None


def require_positive(**settings: object) -> None:
    for name, value in settings.items():
        if isinstance(value, bool) or not isinstance(value, int) or value < 1:
            raise ConfigError(f"{name} must be a positive integer, not {value!r}.")


def field_names(names: Collection[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


class _Collator:
    def __init__(self, model: Model, pad_to_multiple_of: int, token_fields: Collection[str], *, packs: bool) -> None:
        require_positive(pad_to_multiple_of=pad_to_multiple_of)
        self.rules, self.media_token_ids = _read_model(model, packs=packs)
        self.pad_to_multiple_of = pad_to_multiple_of
        self.token_fields = field_names(token_fields)
        self.join_media: Callable[[Sequence[Sample]], dict[str, Any]] = self.rules.join_media

    def adopt(self, fields: Sample | Mapping[str, Any]) -> Sample:
        """Convert a mapping of fields, such as a processor's output, to a `Sample`."""
        if isinstance(fields, Sample):
            return fields
        if not isinstance(fields, Mapping):
            raise TypeError(f"A sample must be a mapping with input_ids, not a {type(fields).__name__}.")
        usual = {name: value for name, value in fields.items() if name not in self.token_fields or name in MASKS}
        sample = self.rules.adopt(usual) if self._knows_family else sample_from_fields(usual, self.media_token_ids)
        if not self.token_fields:
            return sample
        return replace(sample, tokens=sample.tokens | token_tensors(fields, self.token_fields))

    @property
    def _knows_family(self) -> bool:
        return type(self.rules) is not BatchRules

    def _adopt_all(self, inputs: Sequence[Sample | Mapping[str, Any]]) -> list[Sample]:
        if not inputs:
            raise ValueError("A micro-batch needs at least one sample.")
        return [self.adopt(fields) for fields in inputs]

    def _round_up(self, length: int) -> int:
        return length + -length % self.pad_to_multiple_of

    def _lay_out(self, samples: Sequence[Sample], starts: Sequence[int], slots: int) -> dict[str, Tensor]:
        """Return each per-token field as one row of `slots`, with the samples at `starts` and padding elsewhere."""
        blanks = {"input_ids": self.rules.pad_token_id, "labels": IGNORED}
        rows: dict[str, Tensor] = {}
        for sample, start in zip(samples, starts, strict=True):
            for name, values in sample.tokens.items():
                if name == "position_ids":
                    continue
                if name not in rows:
                    rows[name] = values.new_full((slots,), blanks.get(name, 0))
                elif rows[name].dtype != values.dtype:
                    rows[name] = rows[name].to(torch.promote_types(rows[name].dtype, values.dtype))
                rows[name][start : start + len(sample)] = values
        if "labels" in rows:
            rows["labels"][list(starts)] = IGNORED  # or whatever lies before a sample would learn to predict it
        return rows

    def _router_mask(self, samples: Sequence[Sample], starts: Sequence[int], attended: Tensor) -> dict[str, Tensor]:
        """Mark the tokens that a mixture of experts should balance, if fillers or padding are among `attended`."""
        if not self.rules.has_router_loss:
            return {}
        mask = torch.zeros_like(attended)
        for sample, start in zip(samples, starts, strict=True):
            mask.view(-1)[start : start + len(sample)] = "labels" not in sample.tokens or sample.label_tokens > 0
        return {} if mask.equal(attended) else {"router_mask": mask}

    def _per_sample_fields(self, samples: Sequence[Sample]) -> dict[str, Any]:
        """Return the joined media, and for each of the user's own fields a list with an entry per sample."""
        names = dict.fromkeys(name for sample in samples for name in sample.extras)
        extras = {name: [sample.extras.get(name) for sample in samples] for name in names}
        return extras | self.join_media(samples)


class PackingCollator(_Collator):
    """Joins samples into one row, `[1, T]`, in which none attends to another.

    Args:
        model: A model's name or path, for what its family needs, such as Qwen-VL's M-RoPE positions.
        pad_to_multiple_of: Rounds `T` up, with a segment of padding that carries no loss.
        token_fields: Your own fields that have an entry per token. Others become lists with an entry per sample.
    """

    def __init__(self, model: Model = None, *, pad_to_multiple_of: int = 1, token_fields: Collection[str] = ()) -> None:
        super().__init__(model, pad_to_multiple_of, token_fields, packs=True)

    def __call__(self, samples: Sequence[Sample | Mapping[str, Any]]) -> dict[str, Any]:
        pack = self._adopt_all(samples)
        if not self._knows_family and any(map(lacks_mrope_positions, pack)):
            raise ConfigError(
                "These samples have image_grid_thw or video_grid_thw, so their model uses M-RoPE, and plain positions "
                "would be wrong. Pass model=<its name or path>, or give each sample position_ids of shape [3, length]."
            )
        if not self._knows_family and any(sample.media and "token_type_ids" in sample.tokens for sample in pack):
            raise ConfigError(
                "These samples have media and token_type_ids, as Gemma 3's do, whose stock attention is wrong for an "
                "ordinary pack. Pass model=<its name or path>."
            )
        batch = self.join(pack)
        has_plain_positions = getattr(batch.get("position_ids"), "ndim", None) == 2
        if self.rules.uses_mrope and has_plain_positions and any(map(lacks_mrope_positions, pack)):
            raise ConfigError(
                f"This model uses M-RoPE, and {type(self.rules).__name__} gives its images plain positions. Have its "
                'adapt_pack set position_ids of shape [4, 1, T], or set batching="bucket".'
            )
        if has_plain_positions and not self._knows_family:
            batch["position_ids"] = PackPositions.of(batch["position_ids"])
        return batch

    def join(self, pack: Sequence[Sample]) -> dict[str, Any]:
        """Build the packed batch without checking for M-RoPE. A sample that brings no positions gets plain ones."""
        is_tree = any(sample.shared for sample in pack)
        parts = without_shared_prefixes(pack) if is_tree else pack
        starts, edges = self.segments(pack)
        bounds = torch.tensor(edges, dtype=torch.int32)
        lengths = bounds.diff()
        segment = torch.repeat_interleave(lengths)
        depths = dict(zip(starts, (sample.shared for sample in pack), strict=True))
        shared = torch.tensor([depths.get(edge, 0) for edge in edges[:-1]])
        positions = _with_mrope_rows(torch.arange(edges[-1]) + (shared - bounds[:-1])[segment], parts, starts)
        batch = self._per_sample_fields(parts)
        batch |= {name: row[None] for name, row in self._lay_out(parts, starts, edges[-1]).items()}
        batch |= self._router_mask(parts, starts, torch.ones(1, edges[-1], dtype=torch.bool))
        # transformers finds the samples from these positions, but only given no mask and no cache.
        batch |= _position_fields(positions.unsqueeze(-2)) | {"use_cache": False, "seq_idx": segment[None]}
        if is_tree:
            check_rules_take_trees(self.rules)
        # A family from elsewhere may change the batch in ways that the layout would not show.
        if has_builtin_adapt_pack(self.rules):
            batch["pack_layout"] = self._layout(batch, lengths.tolist(), shared.tolist())
            if is_tree or self.rules.carries_state:
                return batch | {"attention_mask": batch["pack_layout"]}
        longest = int(lengths.max())
        batch |= {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, "max_length_q": longest, "max_length_k": longest}
        return self.rules.adapt_pack(batch, pack)

    def _layout(self, batch: Mapping[str, Any], lengths: list[int], shared: list[int]) -> PackLayout:
        layout, block_field = PackLayout(lengths, shared), self.rules.block_field
        if torch.is_tensor(batch.get(block_field)):
            layout.image_runs[block_field] = image_run_edges(batch[block_field])
        sizes = host_fields(getattr(self.rules, "config", None))
        layout.host_fields = {name: batch[name].tolist() for name in sizes if torch.is_tensor(batch.get(name))}
        return layout

    def segments(self, samples: Sequence[Sample]) -> tuple[list[int], list[int]]:
        """Return where each sample's own tokens start, and the edges of all segments.

        A segment is a sample, a separator or the final padding. A sample takes `len(sample) - sample.shared` slots. A
        pack in which any sample shares has no separators.
        """
        separator = 0 if any(sample.shared for sample in samples) else self.rules.separator
        starts: list[int] = []
        edges = [0]
        for sample in samples:
            if starts:
                edges += range(edges[-1] + 1, edges[-1] + 1 + separator)
            starts.append(edges[-1])
            edges.append(edges[-1] + len(sample) - sample.shared)
        if (slots := self._round_up(edges[-1])) > edges[-1]:
            edges.append(slots)
        return starts, edges


class PaddingCollator(_Collator):
    """Gives each sample a row of its own. Padding is known by position, so the pad token may be any token.

    Args:
        model: A model's name or path, for its pad token and the way its media join.
        pad_to_multiple_of: Rounds the rows' length up.
        padding_side: With "left", samples that bring no labels are prompts, and the batch suits `generate`.
        token_fields: Your own fields that have an entry per token. Others become lists with an entry per sample.
    """

    def __init__(
        self,
        model: Model = None,
        *,
        pad_to_multiple_of: int = 1,
        padding_side: Literal["left", "right"] = "right",
        token_fields: Collection[str] = (),
    ) -> None:
        if padding_side not in ("left", "right"):
            raise ConfigError(f'padding_side must be "left" or "right", not {padding_side!r}.')
        super().__init__(model, pad_to_multiple_of, token_fields, packs=False)
        self.padding_side = padding_side

    def adopt(self, fields: Sample | Mapping[str, Any]) -> Sample:
        sample = super().adopt(fields)
        if self.padding_side == "left" and isinstance(fields, Mapping) and fields.get("labels") is None:
            return sample.as_prompt()
        return sample

    def __call__(self, samples: Sequence[Sample | Mapping[str, Any]]) -> dict[str, Any]:
        rows = self._adopt_all(samples)
        lengths = torch.tensor([len(sample) for sample in rows])
        width = self._round_up(int(lengths.max()))
        offsets = width - lengths if self.padding_side == "left" else torch.zeros_like(lengths)
        starts = (offsets + width * torch.arange(len(rows))).tolist()
        positions = torch.arange(width) - offsets[:, None]
        batch = self._per_sample_fields(rows)
        batch |= {name: row.view(-1, width) for name, row in self._lay_out(rows, starts, len(rows) * width).items()}
        batch["attention_mask"] = ((positions >= 0) & (positions < lengths[:, None])).long()
        batch |= self._router_mask(rows, starts, batch["attention_mask"].bool())
        if "labels" in batch:  # a cache would hold every layer's keys for nothing, but `generate` needs one
            batch["use_cache"] = False
        # Prompts get no positions: `generate` derives them from the mask, and notes M-RoPE's offsets only as it does.
        needs_positions = self.padding_side == "left" or any("position_ids" in sample.tokens for sample in rows)
        if self.rules.always_positions or (
            "labels" in batch and needs_positions and not any(map(lacks_mrope_positions, rows))
        ):
            flat = _with_mrope_rows(positions.clamp(min=0).flatten(), rows, starts)
            batch |= _position_fields(flat.unflatten(-1, (-1, width)))
        return batch


def _read_model(model: Model, *, packs: bool) -> tuple[BatchRules, dict[MediaKind, int]]:
    """Return the rules for batching a model's samples, and the id of each kind's placeholder token."""
    if model is None or isinstance(model, BatchRules):
        return model or BatchRules(), {}
    if not isinstance(model, str | os.PathLike):
        raise ConfigError(f"model must be a model's name or path, not a {type(model).__name__}.")
    # transformers is slow to import, and needed only here.
    from mm_datamodule.batching.num_items import teach_num_items
    from mm_datamodule.encoding.encoder import load_encoder

    encoder = load_encoder(os.fspath(model))
    teach_num_items(encoder)
    if packs:
        encoder.check_packable()
    token_ids = {kind: getattr(encoder.config, f"{kind}_token_id", None) for kind in MEDIA_KINDS}
    return encoder.rules, {kind: token for kind, token in token_ids.items() if token is not None}


def lacks_mrope_positions(sample: Sample) -> bool:
    """Return whether a sample has the grids of a model with M-RoPE, but not the positions that go with them."""
    has_grid = any(grid in item.tensors for item in sample.media for grid in GRIDS.values())
    return has_grid and "position_ids" not in sample.tokens


def _with_mrope_rows(plain: Tensor, samples: Sequence[Sample], starts: Sequence[int]) -> Tensor:
    """Stack M-RoPE's three rows under the plain positions, if any sample has them. Text has four equal rows."""
    if not any("position_ids" in sample.tokens for sample in samples):
        return plain
    rows = plain.repeat(4, 1)
    if any(sample.tokens.get("position_ids", plain).is_floating_point() for sample in samples):
        rows = rows.float()
    for sample, start in zip(samples, starts, strict=True):
        if "position_ids" in sample.tokens:
            rows[1:, start : start + len(sample)] = sample.tokens["position_ids"]
    return rows


def _position_fields(positions: Tensor) -> dict[str, Tensor]:
    """Split float positions into whole numbers and fractions.

    Trainers cast a batch's floats to half precision, and bfloat16 cannot count past 256.
    """
    if not positions.is_floating_point():
        return {"position_ids": positions}
    return {"position_ids": positions.round().long(), "position_offsets": positions - positions.round()}
