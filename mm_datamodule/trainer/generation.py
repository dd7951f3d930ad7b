"""Generating answers to a batch of prompts."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Answer(NamedTuple):
    text: str
    is_cut_off: bool  # the limit on its length ended it


def generate_answers(
    model: Any, processor: Any, batch: Mapping[str, Any], given: Mapping[str, Any], *, sharded: bool
) -> list[list[Answer]]:
    """Return each prompt's answers, of which `num_return_sequences` may ask for several."""
    limit = {} if "max_length" in given else {"max_new_tokens": 128}
    options = {"synced_gpus": sharded, "use_cache": True, **limit, **given}
    generated = model.generate(**batch, **options)[:, batch["input_ids"].shape[1] :]
    texts = processor.batch_decode(generated, skip_special_tokens=True)
    answers = list(map(Answer, texts, _are_cut_off(generated, model.generation_config, options)))
    each = len(answers) // len(batch["input_ids"])
    return [answers[start : start + each] for start in range(0, len(answers), each)]


def _are_cut_off(answers: Tensor, generation_config: Any, options: dict[str, Any]) -> list[bool]:
    stops, pad = (options.get(name, getattr(generation_config, name)) for name in ("eos_token_id", "pad_token_id"))
    ends = torch.tensor([] if stops is None else stops, dtype=torch.long, device="cpu").reshape(-1)
    answers = answers.cpu()
    has_ended = torch.isin(answers, ends).any(1) | (answers[:, -1] == (-1 if pad is None else pad))
    is_at_limit = answers.shape[1] >= (options.get("max_new_tokens") or 0)  # a stop string leaves no end token
    return [is_at_limit and not ended for ended in has_ended.tolist()]
