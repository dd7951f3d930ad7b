"""Where each family's model computes the features that replace a kind's placeholders, for the cache of features."""

from typing import NamedTuple

from mm_datamodule.encoding.families import (
    audioflamingo3,
    gemma3,
    gemma4,
    glm4v,
    idefics3,
    internvl,
    lfm2_vl,
    llava,
    llava_onevision,
    mistral3,
    qwen2_5_omni,
    qwen2_5_vl,
    qwen2_vl,
    qwen3_omni,
    qwen3_vl,
    smolvlm,
)
from mm_datamodule.types.conversation import MediaKind


class FeatureLayout(NamedTuple):
    """Describes `get_<kind>_features`. Modules are named from the model that has that method."""

    frozen: tuple[str, ...]  # the modules that must not train, apart from any `projectors` inside them
    # Modules that may train, since each computes a token or a tile from that token's or tile's input alone. The first
    # gives the features, and any others DeepStack's.
    projectors: tuple[str, ...] = ()
    field: str = "pooler_output"
    is_list: bool = True  # whether the model concatenates that field's entries itself
    only_alone: bool = False  # an image of several must be computed together with the others


_TOWER, _PROJECTOR = ("vision_tower",), ("multi_modal_projector",)
_TILES = FeatureLayout(("vision_model",), ("connector",))
_QWEN = FeatureLayout(("visual",), ("visual.merger", "visual.deepstack_merger_list", "visual.merger_list"))
_GEMMA4 = FeatureLayout(_TOWER, ("embed_vision",))
_OMNI_SOUND = FeatureLayout(("audio_tower",), field="last_hidden_state", is_list=False)

# By `Family.tower_call`. A user's subclass may encode media in ways that no key covers, so it is not looked up here.
FEATURE_LAYOUTS: dict[type, dict[MediaKind, FeatureLayout]] = {
    audioflamingo3.AudioFlamingo3: {"audio": FeatureLayout(("audio_tower",), _PROJECTOR, is_list=False)},
    gemma3.Gemma3: {"image": FeatureLayout(_TOWER, _PROJECTOR, is_list=False)},
    gemma4.Gemma4: {
        "image": _GEMMA4,
        "video": _GEMMA4,
        "audio": FeatureLayout(("audio_tower",), ("embed_audio",), is_list=False),
    },
    glm4v.Glm4v: {"image": _QWEN},
    idefics3.Idefics3: {"image": _TILES},
    internvl.InternVL: {"image": FeatureLayout(_TOWER, _PROJECTOR, is_list=False)},
    lfm2_vl.Lfm2VL: {"image": FeatureLayout(_TOWER + _PROJECTOR)},
    llava.Llava: {"image": FeatureLayout(_TOWER, _PROJECTOR)},
    llava_onevision.LlavaOnevision: {
        "image": FeatureLayout(_TOWER + _PROJECTOR, only_alone=True),
        "video": FeatureLayout(_TOWER + _PROJECTOR, is_list=False),
    },
    mistral3.Mistral3: {"image": FeatureLayout(_TOWER + _PROJECTOR)},
    qwen2_5_omni.Qwen25Omni: {"image": _QWEN, "video": _QWEN, "audio": _OMNI_SOUND},
    qwen2_5_vl.Qwen25VL: {"image": _QWEN, "video": _QWEN},
    qwen2_vl.Qwen2VL: {"image": _QWEN, "video": _QWEN},
    qwen3_omni.Qwen3Omni: {"image": _QWEN, "video": _QWEN, "audio": _OMNI_SOUND},
    qwen3_vl.Qwen3VL: {"image": _QWEN, "video": _QWEN},
    smolvlm.SmolVLM: {"image": _TILES},
}
