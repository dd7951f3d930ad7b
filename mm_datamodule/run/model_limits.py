"""Checking before the first step that a model has a row for each of the data's tokens, and room for its samples."""

from collections.abc import Iterable
from typing import Any

from mm_datamodule.errors import DataError
from mm_datamodule.run.split import OpenSplit
from mm_datamodule.types.conversation import MEDIA_KINDS


def rows_for_added_tokens(splits: Iterable[OpenSplit], config: Any, rows: int) -> int:
    """Return how many rows an embedding table of `rows` needs. It grows only for tokens that the tokenizer has."""
    for split in splits:
        if rows <= _highest_id(split, config)[0] < _tokenizer_size(split):
            return _tokenizer_size(split)
    return rows


def check_token_ids(split: OpenSplit, config: Any, rows: int) -> None:
    highest, holder = _highest_id(split, config)
    if highest < rows:
        return
    if highest < _tokenizer_size(split):
        remedy = f"Call model.resize_token_embeddings({_tokenizer_size(split)}), or use FineTuner, which does."
    else:
        remedy = "The tokenizer has no such token either. Tokenise the rows for this model, or add the tokens."
    raise DataError(f"{holder} has the token id {highest}, and the model's embedding table has {rows} rows. {remedy}")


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
    """Return the highest token id, and what has it. Some models keep the ids of their media slots past the table."""
    tokenizer = split.configured.encoder.tokenizer
    slots = {getattr(owner, f"{kind}_token_id", None) for owner in (config, tokenizer) for kind in MEDIA_KINDS}
    if not split.needs_index:  # a stream's rows are not known ahead, so they may have any token
        added = set(getattr(tokenizer, "added_tokens_decoder", ())) - slots
        return max(added, default=0), "The tokenizer"
    found = [(*one.index.highest_id, number) for number, one in enumerate(split.indexed)]
    highest, row, dataset = max((one for one in found if one[0] not in slots), default=(0, 0, 0))
    return highest, split.datasets[dataset].describe(row) if highest else "The data"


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
