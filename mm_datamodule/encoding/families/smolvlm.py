"""SmolVLM2: Idefics3, and videos as a tile for each frame, with its time in the text."""

from collections.abc import Hashable, Sequence
from typing import Any, ClassVar

from torch import Tensor

from mm_datamodule.encoding.families.base import Towers
from mm_datamodule.encoding.families.idefics3 import Idefics3
from mm_datamodule.encoding.media.modality import MediaView, Modality, VideoModality
from mm_datamodule.types.budgets import VideoBudget
from mm_datamodule.types.conversation import MediaKind


class FrameTiles(VideoModality):
    resizable = False

    def __init__(self, processor: Any) -> None:
        super().__init__(processor, processor.video_token)
        self._videos = processor.video_processor
        self.defaults = VideoBudget(fps=self._videos.fps or 1.0, max_frames=self._videos.num_frames or 64)

    def stock_sampling(self, views: Sequence[MediaView], budget: VideoBudget) -> dict[str, Any]:
        settings = {"do_sample_frames": True, "fps": budget.fps, "num_frames": budget.max_frames}
        if published := getattr(self._videos, "video_sampling", None):  # on loading, it wins over the others
            return settings | {"video_sampling": published | {"fps": budget.fps, "max_frames": budget.max_frames}}
        return settings

    def layout(self, view: MediaView) -> Hashable:
        return int(view.duration), *(int(round(time, 6)) for time in view.times)

    def text(self, view: MediaView) -> str:
        return str(self.processor.replace_video_token({"video_metadata": [view.video_metadata()]}, 0))

    def resize(self, frames: Tensor, view: MediaView) -> Tensor:
        from transformers.image_utils import SizeDict

        resized: Tensor = self._videos.resize(frames, SizeDict(**dict(self._videos.size)), self._videos.resample)
        return resized

    def tensors(self, content: Tensor, view: MediaView) -> dict[str, Tensor]:
        return {"pixel_values": content.permute(0, 2, 3, 1)[None]}


class SmolVLM(Idefics3):
    model_types: ClassVar[tuple[str, ...]] = ("smolvlm",)
    processor_type = "SmolVLMProcessor"
    towers: ClassVar[Towers] = {"image": ("vision_model",), "video": ("vision_model",)}

    def modality(self, kind: MediaKind) -> Modality | None:
        return FrameTiles(self.processor) if kind == "video" else super().modality(kind)

    def chat_templates(self) -> dict[str, str]:
        """The published template does not write videos, so the processor uses one of its own for them."""
        from transformers.models.smolvlm.processing_smolvlm import DEFAULT_CHAT_TEMPLATE

        templates = super().chat_templates()
        if "<image>" in templates.get("default", "") and "video" not in templates["default"]:
            templates["video"] = DEFAULT_CHAT_TEMPLATE
        return templates

    def tower_call(self, kind: MediaKind) -> MediaKind:
        return "image"
