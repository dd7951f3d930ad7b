"""Qwen2-Audio: Whisper's features, in windows of 30 seconds."""

import math
from collections.abc import Hashable
from typing import Any, ClassVar

from torch import Tensor
from torch.nn.functional import pad

from mm_datamodule.encoding.families.base import Family, Towers
from mm_datamodule.encoding.media.modality import AudioModality, MediaView, Modality
from mm_datamodule.encoding.rules import join_tensors
from mm_datamodule.types.conversation import MediaKind

_LEAST_FRAMES = 128  # a smaller product of matrices rounds otherwise than the whole window's


class WhisperSounds(AudioModality):
    def __init__(self, processor: Any, *, whole_windows: bool, mask_field: str = "feature_attention_mask") -> None:
        """With `whole_windows`, features are padded to the full window, because the model takes no other length."""
        wrappers = getattr(processor, "audio_bos_token", ""), getattr(processor, "audio_eos_token", "")
        super().__init__(processor, processor.audio_token, wrappers)
        self._features = processor.feature_extractor
        self._whole_windows, self._mask_field = whole_windows, mask_field
        # This gives at least two tokens. The model takes a single one for a placeholder that it must expand itself.
        self.min_samples = 7 * self._features.hop_length

    def layout(self, view: MediaView) -> Hashable:
        return tuple(self._tokens(view))

    def text(self, view: MediaView) -> str:
        return (self.closing + self.opening).join(self.placeholder * count for count in self._tokens(view))

    def tensors(self, content: Any, view: MediaView) -> dict[str, Tensor]:
        features, parts = self._features, []
        for start, length in self.windows(view.samples):
            # Past the reach of the sound, all frames are of silence and alike, so only the first is computed.
            frames = math.ceil((length + features.n_fft) / features.hop_length)
            enough = max(frames, _LEAST_FRAMES * self._whole_windows) * features.hop_length
            fields = features(
                [content[start : start + length]],
                sampling_rate=self.rate,
                max_length=min(enough, features.n_samples),
                return_attention_mask=True,
                return_tensors="pt",
            )
            values, mask = fields["input_features"], fields["attention_mask"]
            padding = 0, features.nb_max_frames - values.shape[-1] if self._whole_windows else 0
            parts.append({"input_features": pad(values, padding, "replicate"), self._mask_field: pad(mask, padding)})
        return join_tensors(parts)

    def _tokens(self, view: MediaView) -> list[int]:
        """Count each window's tokens: its frames are halved by a convolution, and again by pooling."""
        frames = (math.ceil(length / self._features.hop_length) for _, length in self.windows(view.samples))
        return [(count + 1) // 2 // 2 for count in frames]


class Qwen2Audio(Family):
    model_types: ClassVar[tuple[str, ...]] = ("qwen2_audio",)
    processor_type = "Qwen2AudioProcessor"
    towers: ClassVar[Towers] = {"audio": ("audio_tower",)}
    uses_all_parameters = True
    token_type_field = None

    def modality(self, kind: MediaKind) -> Modality | None:
        return WhisperSounds(self.processor, whole_windows=True)

    def honours_num_items(self) -> bool:
        return self.config is not None and super().honours_num_items()
