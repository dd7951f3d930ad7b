"""The benchmarks' models: published ones, random ones of published shapes, and small stand-ins."""

import json
from functools import cache
from pathlib import Path

import torch
import transformers as hf

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
TITLES = {"llama": "Llama", "smolvlm": "SmolVLM", "qwen2_vl": "Qwen2-VL"}
_SIZES = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"
# Each one's decoder and tower
SHAPES = {
    "Qwen2.5-7B": (dict(zip(_SIZES, (3584, 18944, 28, 28, 4), strict=True), vocab_size=152064), None),
    "Qwen2-VL-2B": (
        dict(zip(_SIZES, (1536, 8960, 28, 12, 2), strict=True), vocab_size=151936, tie_word_embeddings=True),
        {"depth": 32, "embed_dim": 1280, "num_heads": 16},
    ),
}

_VISION_TOKENS = {
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    "vision_start_token": "<|vision_start|>",
    "vision_end_token": "<|vision_end|>",
}
# ChatML with a default system turn, as Qwen2-VL writes it.
_TEMPLATE = (
    "{% if messages[0]['role'] != 'system' %}<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message['role'] }}\n"
    "{% if message['content'] is string %}{{ message['content'] }}{% else %}{% for part in message['content'] %}"
    "{% if part['type'] == 'text' %}{{ part['text'] }}"
    "{% else %}<|vision_start|><|{{ part['type'] }}_pad|><|vision_end|>{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def stand_in_tokenizer(vocabulary_of=SMOLLM):
    """Return Qwen2's tokenizer class over SmolLM2's vocabulary."""
    bpe = json.loads(hf.AutoTokenizer.from_pretrained(vocabulary_of).backend_tokenizer.to_str())["model"]
    merges = list(map(tuple, bpe["merges"]))
    tokenizer = hf.Qwen2Tokenizer(bpe["vocab"], merges, eos_token="<|im_end|>", extra_special_tokens=_VISION_TOKENS)
    tokenizer.add_tokens(["<|im_start|>"], special_tokens=True)
    tokenizer.chat_template = _TEMPLATE
    return tokenizer


def _decoder(tokenizer):
    return dict(
        vocab_size=len(tokenizer),
        hidden_size=256,
        intermediate_size=704,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=4,
        max_position_embeddings=32768,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )


def _qwen2_vl(tokenizer, decoder=(), tower=()):
    processor = hf.Qwen2VLProcessor(
        image_processor=hf.Qwen2VLImageProcessor(),
        video_processor=hf.Qwen2VLVideoProcessor(),
        tokenizer=tokenizer,
        chat_template=_TEMPLATE,
    )
    decoder = _decoder(tokenizer) | dict(decoder)
    unit = decoder["hidden_size"] // decoder["num_attention_heads"] // 16
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [2 * unit, 3 * unit, 3 * unit]}
    config = hf.Qwen2VLConfig(
        text_config=decoder | {"rope_parameters": rope},
        vision_config={"depth": 1, "embed_dim": 64, "num_heads": 1, "hidden_size": decoder["hidden_size"]}
        | dict(tower),
        tie_word_embeddings=decoder.get("tie_word_embeddings", False),
        **{f"{name}_id": getattr(tokenizer, f"{name}_id") for name in _VISION_TOKENS},
    )
    return processor, config


def location(family, scratch, vocabulary_of=SMOLLM):
    """Return where `from_pretrained` finds the family's processor and config."""
    if family == "smolvlm":
        return SMOLVLM
    folder, tokenizer = scratch / "models" / family, stand_in_tokenizer(vocabulary_of)
    parts = (tokenizer, hf.LlamaConfig(**_decoder(tokenizer))) if family == "llama" else _qwen2_vl(tokenizer)
    for part in parts:
        part.save_pretrained(folder)
    return str(folder)


def of_real_shape(name, scratch, vocabulary_of=SMOLLM):
    """Return a folder with the config of a model in `SHAPES`, and a stand-in for its processor."""
    folder, tokenizer = scratch / "models" / name, stand_in_tokenizer(vocabulary_of)
    decoder, tower = SHAPES[name]
    parts = (
        _qwen2_vl(tokenizer, decoder, tower) if tower else (tokenizer, hf.Qwen2Config(**_decoder(tokenizer) | decoder))
    )
    for part in parts:
        part.save_pretrained(folder)
    return str(folder)


def weights_dtype(device):
    return torch.bfloat16 if device == "cuda" else torch.float32


def _model_class(config):
    return hf.AutoModelForImageTextToText if hasattr(config, "vision_config") else hf.AutoModelForCausalLM


@cache
def with_random_weights(source, scratch, device="cpu"):
    """Return a folder with the processor and config of `source`, and with seeded weights that every side loads."""
    config, folder = hf.AutoConfig.from_pretrained(source), scratch / "random-weights" / Path(source).name
    torch.manual_seed(0)
    with torch.device(device):  # a CPU takes minutes to draw billions of weights
        model = _model_class(config).from_config(config, dtype=weights_dtype(device))
    model.save_pretrained(folder)
    hf.AutoProcessor.from_pretrained(source).save_pretrained(folder)
    return str(folder)


def load(folder, dtype=torch.float32):
    """Load the stock model, by default in float32 as FineTuner does."""
    model_class = _model_class(hf.AutoConfig.from_pretrained(folder))
    return model_class.from_pretrained(folder, dtype=dtype, attn_implementation="sdpa").train()
