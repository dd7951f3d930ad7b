"""A tiny random model of each family, with a real processor.

Idefics3 and SmolVLM use their published tokenizers and chat templates. The others get a small vocabulary with
the published special tokens, and a template written here that has the habits of the family's own: a default system
turn, media moved before the text, trimmed content, dropped reasoning, no end token.
Weights are large, so that a leak between samples shows.
"""

from functools import cache, partial

import torch

from tests.tiny import hybrids, multimodal, qwen, text
from tests.tiny.parts import HIDDEN, WORDS
from tests.tiny.templates import LLAVA_TEMPLATE, MISTRAL_TEMPLATE, REASONING_TEMPLATE

__all__ = ["FAMILIES", "HIDDEN", "KINDS", "LLAVA_TEMPLATE", "MISTRAL_TEMPLATE", "REASONING_TEMPLATE", "WORDS"]

_RECIPES = {
    "llama": text.llama,
    "qwen2": text.qwen2,
    "mistral": text.mistral,
    "idefics3": partial(multimodal.smol, "Idefics3", "SmolVLM-256M-Instruct"),
    "smolvlm": partial(multimodal.smol, "SmolVLM", "SmolVLM2-256M-Video-Instruct"),
    "qwen2_vl": partial(
        qwen.qwen_vl, "Qwen2VL", "Qwen2VL", {"depth": 2, "num_heads": 2, "embed_dim": 16, "hidden_size": HIDDEN}
    ),
    "qwen2_5_vl": partial(qwen.qwen_vl, "Qwen2_5_VL", "Qwen2_5_VL", qwen.QWEN_TOWER | {"fullatt_block_indexes": [1]}),
    "qwen3_vl": partial(
        qwen.qwen_vl,
        "Qwen3VL",
        "Qwen3VL",
        qwen.QWEN_TOWER | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]},
        head_dim=16,
    ),
    "qwen3_5": hybrids.qwen3_5,
    "qwen3_5_moe": hybrids.qwen3_5_moe,
    "lfm2_vl": hybrids.lfm2_vl,
    "llava": multimodal.llava,
    "llava_onevision": multimodal.llava_onevision,
    "gemma3": multimodal.gemma3,
    "qwen2_audio": qwen.qwen2_audio,
    "qwen2_5_omni": qwen.qwen2_5_omni,
    "qwen3_omni_moe": qwen.qwen3_omni,
    "gemma4": multimodal.gemma4,
    "mistral3": multimodal.mistral3,
    "internvl": multimodal.internvl,
    "glm4v": qwen.glm4v,
    "audioflamingo3": multimodal.audioflamingo3,
}
FAMILIES = tuple(_RECIPES)
HYBRIDS = ("qwen3_5", "qwen3_5_moe", "lfm2_vl")  # their packs need `use_packed_attention`

# The kinds of media that each family takes.
KINDS = dict.fromkeys(FAMILIES, ("image", "video"))
KINDS |= dict.fromkeys(("llama", "qwen2", "mistral"), ())
KINDS |= dict.fromkeys(("idefics3", "llava", "gemma3", "mistral3", "lfm2_vl"), ("image",))
KINDS |= dict.fromkeys(("qwen2_audio", "audioflamingo3"), ("audio",))
KINDS |= dict.fromkeys(("qwen2_5_omni", "qwen3_omni_moe", "gemma4"), ("image", "video", "audio"))


@cache
def _parts(family):
    return _RECIPES[family]()


def build(family, attn="sdpa"):
    """A new model in eval mode, with the same weights each time, and its processor, which calls share."""
    return from_parts(*_parts(family), attn)


def from_parts(model_class, config, processor, attn="sdpa"):
    family = config.model_type
    attn = None if family == "gemma4" and attn == "sdpa" else attn  # the default, which its sound tower cannot use
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = model_class._from_config(type(config).from_dict(config.to_dict()), attn_implementation=attn)
        if family == "gemma3":  # its projector starts at zero, which would hide the images
            torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.2)
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):  # the state starts out fading within a token, which hides leaks
                torch.nn.init.constant_(parameter, -3.0)
    return model.eval(), processor


def save(family, folder):
    model, processor = build(family)
    if family == "qwen2_5_omni":  # as published
        model.generation_config = type(model.generation_config)()
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
