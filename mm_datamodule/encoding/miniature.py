"""Finds out how a model behaves by running a miniature of it: the same layers, a few features wide, random weights."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from mm_datamodule.encoding.architecture import auto_class, is_known_hybrid
from mm_datamodule.types.sample import IGNORED

# The test suite runs these, so they need no miniature, whose modelling code takes seconds to import.
KEEP_SAMPLES_APART = {"gemma2", "gemma3_text", "llama", "mistral", "phi3", "qwen2", "qwen3"}
_MULTIMODAL = {"gemma3", "idefics3", "llava", "llava_onevision", "qwen2_5_vl", "qwen2_vl", "qwen3_vl", "smolvlm"}
_MULTIMODAL |= {"audioflamingo3", "gemma4", "glm4v", "internvl", "lfm2_vl", "mistral3", "qwen3_5", "qwen3_5_moe"}
# These compute all logits until `use_packed_attention` has prepared them.
IGNORE_LOGITS_TO_KEEP = {"qwen2_audio", "qwen2_5_omni_thinker", "qwen3_omni_moe_thinker"}
_VOCABULARIES = ("vocab_size", "vocab_size_per_layer_input")
_WIDTHS = ("intermediate_size", "ffn_dim", "ffn_hidden_size", "n_inner", "intermediate_size_mlp", "lora_rank")
_MOST_WEIGHTS = 400_000_000


def decoder_obstacle(decoder: Any) -> str | None:
    """Return why the language model of this config cannot take packs, or None if a pack equals its samples alone."""
    if decoder.model_type in KEEP_SAMPLES_APART or is_known_hybrid(decoder):
        return None
    try:
        with miniature(decoder) as model:
            ids, positions = torch.arange(5, 17)[None], torch.tensor([[*range(5), *range(7)]])
            packed = model(input_ids=ids, position_ids=positions, use_cache=False).logits[:, 5:]
            alone = model(input_ids=ids[:, 5:], use_cache=False).logits
    except Exception as error:  # a model that cannot be checked is not known to be safe
        return f"a small {decoder.model_type} model failed to run a pack ({error!r}; register_family skips this check)"
    convolves = any(isinstance(module, torch.nn.Conv1d) for module in model.modules())  # can start out too faint to see
    if convolves or not agree(packed, alone):
        return f"{decoder.model_type} models do not keep samples apart by their position_ids"
    return None


def passes_num_items(config: Any) -> bool:
    """Return whether the model divides its loss by `num_items_in_batch`."""
    if config.model_type in KEEP_SAMPLES_APART | _MULTIMODAL:
        return True
    try:
        with miniature(config) as model:
            ids = torch.arange(5, 17)[None]
            return bool(model(input_ids=ids, labels=ids, use_cache=False, num_items_in_batch=1e6).loss < 0.5)
    except Exception:  # such as a forward method that does not take the argument
        return False


def takes_logits_to_keep(config: Any) -> bool:
    """Return whether the stock model computes just the logits that a tensor names, and their loss by `shift_labels`."""
    if config.model_type in KEEP_SAMPLES_APART | _MULTIMODAL | IGNORE_LOGITS_TO_KEEP:
        return config.model_type not in IGNORE_LOGITS_TO_KEEP
    ids = torch.arange(5, 17, device="cpu").view(2, 6)
    keep = torch.ones_like(ids, dtype=torch.bool).tril(2)
    labels = ids.masked_fill(~keep.roll(1, 1), IGNORED)
    try:
        with miniature(config) as model:
            run = partial(model, input_ids=ids, labels=labels, use_cache=False)
            few = run(logits_to_keep=keep, shift_labels=labels.roll(-1, 1)[keep][None])
            return agree(few.loss, run().loss) and few.logits.shape[:-1].numel() == int(keep.sum())
    except Exception:  # such as a loss that shifts the labels itself
        return False


def agree(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    return bool((actual - expected).norm() <= 1e-4 * expected.norm())


@contextmanager
def miniature(config: Any) -> Iterator[Any]:
    """Build a small model of this config on the CPU, and leave the random state as it was."""
    import transformers  # slow to import

    small = _shrink(copy.deepcopy(config))
    is_text = small.get_text_config() is small
    auto = transformers.AutoModelForCausalLM if is_text else auto_class(small)
    # A config whose class is not transformers' own was loaded with the user's consent to run its repository's code.
    trusted = not type(config).__module__.startswith("transformers.")
    options = {"dtype": torch.float32, "attn_implementation": "eager", "experts_implementation": "eager"}
    build = partial(auto.from_config, small, trust_remote_code=trusted, **options)
    with torch.device("meta"):
        if (weights := build().num_parameters()) > _MOST_WEIGHTS:
            raise MemoryError(f"it still has {weights} weights")
    with torch.random.fork_rng(devices=[]), torch.device("cpu"), torch.autocast("cpu", enabled=False), torch.no_grad():
        torch.default_generator.manual_seed(0)
        yield build().eval()


def _shrink(config: Any) -> Any:
    """Make a config narrow, in place. Layers and the width of a head stay, since many other settings depend on them."""
    for name in config.sub_configs:
        if (part := getattr(config, name, None)) is not None:
            _shrink(part)
    values = config.to_dict()
    sizes = dict.fromkeys(_VOCABULARIES, 128) | {name: 8 for name in values if name.endswith(_WIDTHS)}
    sizes |= dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0)
    heads, width = getattr(config, "num_attention_heads", None), getattr(config, "hidden_size", None)
    if isinstance(heads, int) and isinstance(width, int):
        key_heads = 2 if values.get("num_key_value_heads") == heads else 1
        sizes |= {"num_attention_heads": 2, "num_key_value_heads": key_heads, "hidden_size": 2 * (width // heads)}
    for name, size in sizes.items():
        if isinstance(values.get(config.attribute_map.get(name, name)), int):
            setattr(config, name, size)
    return config
