"""What a model's config tells about it: how its tokens meet, and what a token costs."""

from typing import Any

from mm_datamodule.planning import CostModel

# Layers in which tokens meet only through attention under a mask, or not at all.
_MASKED_LAYERS = {"full_attention", "sliding_attention", "chunked_attention", "moe", "mlp"}
# The language models whose other layers `use_packed_attention` resets at each sample.
_HYBRIDS = {"lfm2", "lfm2_moe", "qwen3_5_moe_text", "qwen3_5_text", "qwen3_next"}


def is_known_hybrid(config: Any) -> bool:
    """Return whether the model has layers that carry state along the tokens, and we know how to reset them."""
    return config is not None and config.get_text_config().model_type in _HYBRIDS


def has_router_loss(config: Any) -> bool:
    """Return whether this is one of transformers' own mixtures of experts, with a loss that balances them."""
    is_stock = type(config).__module__.startswith("transformers.")
    return is_stock and hasattr(config.get_text_config(), "router_aux_loss_coef")


def uses_mrope(config: Any) -> bool:
    """Return whether the model gives an image's tokens positions in time, height and width."""
    return config is not None and "mrope_section" in (getattr(config.get_text_config(), "rope_parameters", None) or ())


def recurrent_layers(config: Any) -> str | None:
    """Return why state would flow from one sample of a pack into the next, or None if the config shows no cause."""
    decoder = config.get_text_config()
    if is_known_hybrid(decoder):
        return None
    if others := sorted(set(getattr(decoder, "layer_types", None) or ()) - _MASKED_LAYERS):
        return f"its {' and '.join(others)} layers carry state from one sample into the next"
    return None


def image_block_field(config: Any) -> str | None:
    """Return the token field whose runs of image tokens see each other in both directions, if the model has one."""
    if config.model_type == "gemma4" and config.text_config.use_bidirectional_attention == "vision":
        return "mm_token_type_ids"
    return "token_type_ids" if config.model_type == "gemma3" else None


def has_blocks_in_full_layers(config: Any) -> bool:
    """Return whether such runs also see each other in the layers that have no sliding window."""
    return bool(config.model_type != "gemma4")


def auto_class(config: Any) -> Any:
    """Return the auto class whose model of this config writes text. Audio Flamingo is filed as sequence to sequence."""
    import transformers

    if type(config) in transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING:
        return transformers.AutoModelForMultimodalLM
    if type(config) in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING and not config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    return transformers.AutoModelForCausalLM


def host_fields(config: Any) -> tuple[str, ...]:
    """Return the media fields that a prepared model only reads as numbers, so that they are best left on the host."""
    if config is not None and has_windowed_towers(config):
        return ("image_grid_thw", "video_grid_thw")
    return ("image_sizes", "batch_num_images") if config is not None and config.model_type == "llava_onevision" else ()


def has_windowed_towers(config: Any) -> bool:
    """Return whether the towers take all items as one sequence, which they cut into windows, as Qwen's do."""
    seeing = ("glm4v", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
    return config.model_type in (*seeing, "qwen2_5_omni_thinker", "qwen3_omni_moe_thinker")


def cost_model(config: Any) -> CostModel:
    """Estimate the multiplications in attention and in the towers, relative to those in the decoder for one token."""
    decoder = config and config.get_text_config()
    width, layers = size_in(decoder, "hidden_size"), size_in(decoder, "num_hidden_layers")
    if not (width and layers):
        return CostModel()
    heads = size_in(decoder, "num_attention_heads") or 1
    head_width = size_in(decoder, "head_dim") or width / heads
    inner = size_in(decoder, "intermediate_size") or 8 / 3 * width
    if experts := size_in(decoder, "num_experts_per_tok"):
        inner = experts * (size_in(decoder, "moe_intermediate_size") or inner)
    projections = 2 * width * head_width * (heads + (size_in(decoder, "num_key_value_heads") or heads))
    weights = layers * (projections + 3 * width * inner) + width * size_in(decoder, "vocab_size")
    # Causal attention takes two products over half of the length.
    return CostModel(attention=layers * heads * head_width / weights, media=_tower_weights(config) / weights)


def _tower_weights(config: Any) -> float:
    """Count the weights that are applied for one media token: the vision tower's, or else the audio tower's."""
    vision = getattr(config, "vision_config", None)
    tower = vision or getattr(config, "audio_config", None)
    width = size_in(tower, "embed_dim", "d_model", "hidden_size")
    inner = size_in(tower, "intermediate_size", "encoder_ffn_dim") or 4 * width
    weights = size_in(tower, "depth", "encoder_layers", "num_hidden_layers") * (4 * width**2 + 2 * width * inner)
    return weights * patches_per_token(config)


def patches_per_token(config: Any) -> float:
    """Return how many of a tower's positions become one media token."""
    if (vision := getattr(config, "vision_config", None)) is None:
        return 2  # frames of sound are pooled in pairs
    if tokens := size_in(config, "mm_tokens_per_image"):
        return (size_in(vision, "image_size") / (size_in(vision, "patch_size") or 1)) ** 2 / tokens
    return (size_in(vision, "spatial_merge_size") or size_in(config, "scale_factor") or 1) ** 2


def size_in(config: Any, *names: str) -> float:
    # Where a setting differs by layer, as Gemma 4's heads do, reading the attribute raises. Its usual value will do.
    stored = getattr(config, "__dict__", {})
    values = (stored[name] if name in stored else getattr(config, name, None) for name in names)
    return next((value for value in values if isinstance(value, int | float)), 0)
