"""Qwen2.5-Omni's thinker: Qwen2.5-VL's images and videos, and Whisper's features, apart or interleaved."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from mm_datamodule.encoding.families.base import Towers
from mm_datamodule.encoding.families.mrope import Sounds
from mm_datamodule.encoding.families.qwen2_audio import WhisperSounds
from mm_datamodule.encoding.families.qwen2_vl import PatchedImages, PatchedVideos, Qwen2VL
from mm_datamodule.encoding.media.modality import AudioModality, MediaView, Modality
from mm_datamodule.errors import BadSampleError, DataError
from mm_datamodule.types.boxes import BoxFormat
from mm_datamodule.types.conversation import MediaKind
from mm_datamodule.types.sample import Sample

_SECONDS = "video_second_per_grid"


class VideosWithSound(PatchedVideos):
    """A video's tokens, which take turns with those of its sound if the view has `samples` of that."""

    takes_sound = True

    def __init__(self, processor: Any, sounds: AudioModality, config: Any) -> None:
        super().__init__(processor, _SECONDS)
        self._sounds = sounds
        self._per_second = (config or processor).position_id_per_seconds
        self._chunk = int(self._per_second * getattr(config or processor, "seconds_per_chunk", 2))

    def layout(self, view: MediaView) -> Hashable:
        return super().layout(view), view.samples and (self._sounds.layout(view), self.group_seconds(view))

    def text(self, view: MediaView) -> str:
        frames, sounds = super().text(view), self._sounds
        if not view.samples:
            return frames
        if sounds.window and view.samples > sounds.window:
            raise BadSampleError(
                f"a video's sound lasts {view.samples / sounds.rate:.1f} s, and the model hears at most "
                f"{sounds.window / sounds.rate:g} s of it. Cut the clip with `start` and `end`."
            )
        groups = len(view.times) // self.frame_step
        times = np.arange(groups) * self.group_seconds(view) * self._per_second  # in tokens of sound
        times = times.repeat(frames.count(self.placeholder) // groups)
        turns = self.turns(times, sounds.text(view).count(sounds.placeholder))
        inside = "".join(self.placeholder * seen + sounds.placeholder * heard for seen, heard in turns)
        return sounds.opening + inside + sounds.closing

    def turns(self, times: Any, sound_tokens: int) -> list[tuple[int, int]]:
        """Return how many tokens of video and then of sound each turn has, given the time of each video token."""
        chunks = (self.processor.get_chunked_index(one, self._chunk) for one in (times, np.arange(sound_tokens)))
        return list(zip_longest(*([end - start for start, end in own] for own in chunks), fillvalue=0))


class Qwen25Omni(Qwen2VL):
    model_types: ClassVar[tuple[str, ...]] = ("qwen2_5_omni", "qwen2_5_omni_thinker")
    processor_type = "Qwen2_5OmniProcessor"
    box_format = BoxFormat(box="[{x1}, {y1}, {x2}, {y2}]", point="[{x}, {y}]", scale="pixels")
    towers: ClassVar[Towers] = {**Qwen2VL.towers, "audio": ("audio_tower",)}
    projectors: ClassVar[tuple[str, ...]] = ("merger", "proj")
    uses_all_parameters: ClassVar[bool] = False  # the audio tower has an embedding that nothing reads
    token_type_field = None
    wrappers_share_positions = True  # those of a video and of its own sound
    time_dtype = torch.long

    def __init__(self, processor: Any, config: Any) -> None:
        super().__init__(processor, config)
        tokens = [processor.audio_bos_token, processor.audio_token, processor.audio_eos_token]
        opening, token_id, closing = self.tokenizer.convert_tokens_to_ids(tokens)
        self.own_sounds = Sounds(opening, token_id, closing, self.wrappers_share_positions)
        if "<|box_start|>" in self.tokenizer.added_tokens_encoder:  # otherwise it would be spelt out as text
            self.box_format = replace(Qwen2VL.box_format, scale="pixels")

    def modality(self, kind: MediaKind) -> Modality | None:
        if kind == "image":
            return PatchedImages(self.processor)
        sounds = WhisperSounds(self.processor, whole_windows=False)
        return sounds if kind == "audio" else VideosWithSound(self.processor, sounds, self.config)

    def join_media(self, samples: Sequence[Sample]) -> dict[str, Any]:
        """Prompts bring no positions, so `generate` must be told that their videos have sound."""
        media = super().join_media(samples)
        opening, frame = self.processor.audio_bos_token, self.processor.video_token
        opening, frame = self.tokenizer.convert_tokens_to_ids([opening, frame])
        prompts = [sample.tokens["input_ids"] for sample in samples if "labels" not in sample.tokens]
        if not (sounded := sum(int(((ids[:-1] == opening) & (ids[1:] == frame)).sum()) for ids in prompts)):
            return media
        if sounded < len(media["video_grid_thw"]):
            raise DataError(
                "Some videos in this batch of prompts have sound and some have none, and `generate` takes only one "
                "sort at a time. Set micro_batch_size=1 or, if one row has both sorts, turn video.sound off."
            )
        return media | {"use_audio_in_video": True}

    def video_times(self, groups: int, tensors: Mapping[str, Tensor], number: int) -> list[Tensor]:
        if _SECONDS not in tensors:
            raise BadSampleError(f"the sample has a video, but not its {_SECONDS}.")
        per_second = (self.config or self.processor).position_id_per_seconds
        return [(torch.arange(groups) * tensors[_SECONDS][number].float() * per_second).to(self.time_dtype)]

    def honours_num_items(self) -> bool:
        return True
