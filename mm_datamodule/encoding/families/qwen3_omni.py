"""Qwen3-Omni's thinker: Qwen2.5-Omni with 13 tokens for a second of sound, and times that need not be whole."""

import math
from collections.abc import Hashable
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from mm_datamodule.encoding.families.qwen2_5_omni import Qwen25Omni, VideosWithSound
from mm_datamodule.encoding.media.modality import AudioModality, MediaView, Modality
from mm_datamodule.types.boxes import BoxFormat
from mm_datamodule.types.conversation import MediaKind

_CHUNK_FRAMES = 100  # the tower convolves this many at a time


class ChunkedSounds(AudioModality):
    window = None  # the tower takes any length

    def __init__(self, processor: Any) -> None:
        super().__init__(processor, processor.audio_token, (processor.audio_bos_token, processor.audio_eos_token))
        self._features = processor.feature_extractor
        # The tower pads chunks to the batch's longest, and its convolutions see the padding. A sound of less than one
        # chunk would therefore change with the other sounds in its batch.
        self.min_samples = _CHUNK_FRAMES * self._features.hop_length

    def layout(self, view: MediaView) -> Hashable:
        return self._tokens(view)

    def text(self, view: MediaView) -> str:
        return self.placeholder * self._tokens(view)

    def tensors(self, content: Any, view: MediaView) -> dict[str, Tensor]:
        options = {"padding": True, "truncation": False, "return_attention_mask": True, "return_tensors": "pt"}
        fields = self._features([content], sampling_rate=self.rate, **options)
        return {"input_features": fields["input_features"], "feature_attention_mask": fields["attention_mask"]}

    def _tokens(self, view: MediaView) -> int:
        """Three convolutions each halve a chunk's frames."""
        chunks, rest = divmod(max(view.samples, self.min_samples) // self._features.hop_length, _CHUNK_FRAMES)
        return int(chunks) * math.ceil(_CHUNK_FRAMES / 8) + math.ceil(int(rest) / 8)


class VideosMergedWithSound(VideosWithSound):
    def turns(self, times: Any, sound_tokens: int) -> list[tuple[int, int]]:
        """Each group of frames is followed by the sound up to the next one."""
        starts, counts = np.unique(times, return_counts=True)
        edges = [*np.ceil(starts).astype(int).clip(max=sound_tokens), sound_tokens]
        return list(zip(counts.tolist(), np.diff(edges).tolist(), strict=True))


class Qwen3Omni(Qwen25Omni):
    model_types: ClassVar[tuple[str, ...]] = ("qwen3_omni_moe", "qwen3_omni_moe_thinker")
    processor_type = "Qwen3OmniMoeProcessor"
    projectors: ClassVar[tuple[str, ...]] = ("merger", "merger_list", "proj1", "proj2")
    uses_all_parameters = True
    wrappers_share_positions = False
    time_dtype = torch.float32

    def __init__(self, processor: Any, config: Any) -> None:
        super().__init__(processor, config)
        self.box_format = BoxFormat(box="[{x1}, {y1}, {x2}, {y2}]", point="[{x}, {y}]", scale=1000)

    def modality(self, kind: MediaKind) -> Modality | None:
        if kind == "image":
            return super().modality(kind)
        sounds = ChunkedSounds(self.processor)
        return sounds if kind == "audio" else VideosMergedWithSound(self.processor, sounds, self.config)
