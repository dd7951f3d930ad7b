"""Audio Flamingo 3: Whisper's features, in windows of 30 seconds whose tokens run on with nothing between them."""

from typing import ClassVar

from mm_datamodule.encoding.families.base import Family, Towers
from mm_datamodule.encoding.families.qwen2_audio import WhisperSounds
from mm_datamodule.encoding.media.modality import Modality
from mm_datamodule.types.conversation import MediaKind


class AudioFlamingo3(Family):
    model_types: ClassVar[tuple[str, ...]] = ("audioflamingo3",)
    processor_type = "AudioFlamingo3Processor"
    towers: ClassVar[Towers] = {"audio": ("audio_tower",)}
    uses_all_parameters = True
    token_type_field = None

    def modality(self, kind: MediaKind) -> Modality | None:
        return WhisperSounds(self.processor, whole_windows=True, mask_field="input_features_mask")
