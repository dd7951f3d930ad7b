"""Growing a model's embedding table for tokens that were added to its tokenizer."""

import copy
import re
from collections.abc import Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from mm_datamodule.errors import ConfigError
from mm_datamodule.model.attention import use_packed_attention
from mm_datamodule.model.mapped import cast_to_float32


def embedding_rows(model: Any) -> int:
    """Return the size of the input table, also if it is sharded. An adapter hides it, and the config then has it."""
    return int(getattr(model.get_input_embeddings(), "num_embeddings", model.config.get_text_config().vocab_size))


def grow_embeddings(model: Any, rows: int) -> Any:
    """Give the input and output tables at least `rows` rows, and return the model. Under LoRA, the new rows train.

    A new row starts as the mean of the old ones, which leaves the model's predictions nearly as they were.
    """
    before = embedding_rows(model)
    if rows <= before:
        return model
    for table in (model.get_input_embeddings(), model.get_output_embeddings()):
        cast_to_float32(table)
    if hasattr(model, "peft_config"):
        return _grow_under_adapter(model, before, rows)
    shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
    model.resize_token_embeddings(rows, mean_resizing=False)
    for name, parameter in model.named_parameters():
        if parameter.shape != shapes[name]:
            # In float64, so that every machine gets the same rows, and recognises them in a checkpoint.
            total = sum(part.double().sum(0) for part in parameter.data[:before].split(4096))
            parameter.data[before:] = total / before
    return model


def rows_in_adapter(model: Any, config: Any, weights: Mapping[str, Tensor]) -> int:
    """Return how many rows of the embedding table a saved adapter counts on."""
    table = re.compile(rf"\.{re.escape(_path_of(model, model.get_input_embeddings()))}(\.base_layer)?\.weight$")
    whole_tables = [len(weight) for name, weight in weights.items() if table.search(name)]
    tokens = chain(*_trained_tokens(model, config).values())
    return max([0, *whole_tables, *(token + 1 for token in tokens)])


def _grow_under_adapter(model: Any, before: int, rows: int) -> Any:
    """peft cannot resize what it has wrapped, so the adapter is taken off, and put on again with the new rows."""
    import peft

    config, base = copy.deepcopy(model.peft_config["default"]), model.get_base_model()
    tokens = _trained_tokens(base, config)
    is_tied = base.get_input_embeddings().weight is base.get_output_embeddings().weight
    for table in [base.get_input_embeddings()] + [base.get_output_embeddings()] * (not is_tied):
        path = _path_of(base, table)
        if isinstance(table, nn.Embedding | nn.Linear) or path in tokens:  # any other is trained whole already
            tokens[path] = [*tokens.get(path, ()), *range(before, rows)]
    config.trainable_token_indices = tokens or None
    trained = {name: parameter.data for name, parameter in model.named_parameters() if parameter.requires_grad}

    base = grow_embeddings(model.unload(), rows)
    kept = {"init_lora_weights": config.init_lora_weights, "base_model_name_or_path": config.base_model_name_or_path}
    config.init_lora_weights = True  # some methods would change the base's weights a second time
    config.base_model_name_or_path = None  # peft would warn as it replaced it
    try:
        with torch.random.fork_rng(devices=[]):
            model = peft.get_peft_model(base, config)
    except ValueError as error:
        raise ConfigError(f"The adapter cannot take {rows - before:,} new tokens: {error}") from error
    vars(model.peft_config["default"]).update(kept)
    for name, parameter in model.named_parameters():
        if name in trained:
            parameter.data[tuple(map(slice, trained[name].shape))] = trained[name]
    use_packed_attention(model)
    return model.train()


def _trained_tokens(model: Any, config: Any) -> dict[str, list[int]]:
    """Return peft's `trainable_token_indices` by the table's name. A plain list stands for the input table."""
    tokens = getattr(config, "trainable_token_indices", None) or {}
    return dict(tokens) if isinstance(tokens, dict) else {_path_of(model, model.get_input_embeddings()): tokens}


def _path_of(model: nn.Module, part: nn.Module) -> str:
    return next(str(path) for path, module in model.named_modules() if module is part)
