"""Checking before the first step that a model has a row for each of the data's tokens, and room for its samples."""

from collections.abc import Iterable
from typing import Any

from mm_datamodule.errors import DataError
from mm_datamodule.run.split import OpenSplit
from mm_datamodule.types.conversation import MEDIA_KINDS
from mm_datamodule.types.token_table import TokenTable


def rows_for_added_tokens(splits: Iterable[OpenSplit], config: Any, rows: int) -> int:
    """Return how many rows an embedding table of `rows` needs. It grows only for tokens that the tokenizer has."""
    for split in splits:
        if rows <= _highest_id(split, config)[0] < _tokenizer_size(split):
            return _tokenizer_size(split)
    return rows


def check_token_ids(split: OpenSplit, config: Any, rows: int) -> None:
    """Check the ids that are known now. A stream's workers check the others, against the table that is left here."""
    split.token_table = TokenTable(rows, _tokenizer_size(split), _slots(split, config))
    highest, holder = _highest_id(split, config)
    split.token_table.check(highest, lambda: holder)


def check_lengths(split: OpenSplit, config: Any) -> None:
    context = _context_of(config.get_text_config())
    if context is None or split.settings.max_length <= context:
        return
    if (longest := split.longest()) is None:
        fault = f"A streamed sample may have {split.settings.max_length:,} tokens"
    elif longest.length > context:
        fault = f"{split.datasets[longest.dataset].describe(longest.row)} has {longest.length:,} tokens"
    else:
        return
    raise DataError(
        f"{fault}, and the model's context is {context:,}. Set max_length={context}. To train it for a longer context "
        "instead, load it with a higher max_position_embeddings in its text config."
    )


def _highest_id(split: OpenSplit, config: Any) -> tuple[int, str]:
    """Return the highest token id, and what has it."""
    tokenizer, slots = split.configured.encoder.tokenizer, _slots(split, config)
    if not split.needs_index:  # a stream's rows are not known ahead, so they may have any token
        added = set(getattr(tokenizer, "added_tokens_decoder", ())) - slots
        return max(added, default=0), "The tokenizer"
    found = [(*one.index.highest_id, number) for number, one in enumerate(split.indexed)]
    highest, row, dataset = max((one for one in found if one[0] not in slots), default=(0, 0, 0))
    return highest, split.datasets[dataset].describe(row) if highest else "The data"


def _slots(split: OpenSplit, config: Any) -> set[Any]:
    owners = config, split.configured.encoder.tokenizer
    return {getattr(owner, f"{kind}_token_id", None) for owner in owners for kind in MEDIA_KINDS}


def _tokenizer_size(split: OpenSplit) -> int:
    tokenizer: Any = split.configured.encoder.tokenizer
    return 0 if tokenizer is None else len(tokenizer)


def _context_of(decoder: Any) -> int | None:
    """RoPE scaling stretches the context, and configs differ in whether max_position_embeddings says so."""
    context: int | None = getattr(decoder, "max_position_embeddings", None)
    rope = getattr(decoder, "rope_parameters", None) or {}
    if context and rope.get("rope_type") in ("linear", "dynamic", "yarn"):
        return max(context, int((rope.get("factor") or 1) * rope.get("original_max_position_embeddings", context)))
    return context
