"""Qwen2.5-VL: Qwen2-VL, with a video's positions in real time."""

from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar

import torch
from torch import Tensor

from mm_datamodule.encoding.families.qwen2_vl import PatchedVideos, Qwen2VL
from mm_datamodule.encoding.media.modality import Modality
from mm_datamodule.errors import ConfigError
from mm_datamodule.types.conversation import MediaKind

_SECONDS = "second_per_grid_ts"


class Qwen25VL(Qwen2VL):
    model_types: ClassVar[tuple[str, ...]] = ("qwen2_5_vl",)
    processor_type = "Qwen2_5_VLProcessor"
    box_format = replace(Qwen2VL.box_format, scale="pixels")

    def modality(self, kind: MediaKind) -> Modality | None:
        return PatchedVideos(self.processor, _SECONDS) if kind == "video" else super().modality(kind)

    def video_times(self, groups: int, tensors: Mapping[str, Tensor], number: int) -> list[Tensor]:
        if self.config is None:
            raise ConfigError("Qwen2.5-VL's video positions depend on its config. Set model_name_or_path too.")
        seconds = tensors[_SECONDS][number] if _SECONDS in tensors else 1
        return [(torch.arange(groups) * (self.config.vision_config.tokens_per_second * seconds)).long()]
