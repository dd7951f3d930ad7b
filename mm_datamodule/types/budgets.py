"""How much of a media item a model gets to see, and how large an input may be at all."""

from dataclasses import dataclass, fields

from mm_datamodule.errors import ConfigError
from mm_datamodule.types.overridable import Overridable


@dataclass(frozen=True, kw_only=True)
class _PositiveNumbers(Overridable):
    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if field.type == bool | None:
                if not isinstance(value, bool | None):
                    raise ConfigError(f"{field.name} must be true or false, not {value!r}.")
            elif value is not None and (isinstance(value, bool) or not isinstance(value, int | float) or not value > 0):
                raise ConfigError(f"{field.name} must be a positive number, not {value!r}.")


@dataclass(frozen=True, kw_only=True)
class ImageBudget(_PositiveNumbers):
    """The budget of images. An unset field leaves the choice to the model's family."""

    max_pixels: int | None = None  # larger images are scaled down to this area
    max_tokens: int | None = None  # of all a sample's images, which are scaled down together to fit


@dataclass(frozen=True, kw_only=True)
class VideoBudget(_PositiveNumbers):
    """The budget of one video. An unset field leaves the choice to the model's family."""

    fps: float | None = None  # frames taken per second of the clip
    max_frames: int | None = None
    max_pixels: int | None = None  # of one frame
    min_pixels: int | None = None  # frames shrink to this area to fit max_tokens, and only then are fewer taken
    max_tokens: int | None = None  # the DataModule's default is half of max_length
    sound: bool | None = None  # whether the model also hears the video's own sound, on top of max_tokens


@dataclass(frozen=True, kw_only=True)
class Limits(_PositiveNumbers):
    """Sizes past which a row is refused before it can use up memory."""

    max_row_bytes: int = 256 * 2**20
    max_nesting: int = 64
    max_image_pixels: int = 250_000_000
    max_clip_seconds: float = 4 * 3600.0
    max_video_frames: int = 4096  # that a row's own settings ask for
    max_video_pixels: int = 2_000_000_000  # of those frames together, at the size that the row asks for
    max_tokenised_characters: int = 8_000_000  # that it takes to reach the tokens which are kept of a long text
