"""A dataset's `augment`, applied to a decoded image or to a video's frames before the model's own resizing."""

from collections import Counter
from dataclasses import dataclass, replace
from random import Random
from typing import Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from xxhash import xxh3_64_intdigest

from mm_datamodule.errors import BadSampleError, ConfigError
from mm_datamodule.mixture.user_function import UserFunction
from mm_datamodule.sources.user_code.global_random import GlobalRandom

_FIRST_CALLS_CHECKED = 16
_calls: Counter[int] = Counter()  # in this process, by the function's id


@dataclass(frozen=True)
class Augmentation:
    """The user's function with a seed. Equal ones give equal pixels."""

    augment: UserFunction
    seed: int = 0

    def seeded(self, *numbers: int) -> Self:
        """Return an augmentation whose draws also depend on these numbers."""
        return replace(self, seed=xxh3_64_intdigest(repr(tuple(map(int, numbers))).encode(), self.seed))

    def image(self, image: Image.Image) -> Image.Image:
        result = self._run(image)
        _calls[id(self.augment)] += 1
        if _calls[id(self.augment)] <= _FIRST_CALLS_CHECKED and result.tobytes() != self._run(image).tobytes():
            raise ConfigError(
                f"The {self.augment} is not repeatable: it gave two results for one image and seed, so a resumed run "
                "would see other images. Draw from its rng argument, or seed your own generator from that."
            )
        return result

    def frames(self, frames: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """Give every frame the same draws, so that a flip or a crop holds throughout the video."""
        return np.stack([np.asarray(self.image(Image.fromarray(frame))) for frame in frames])

    def _run(self, image: Image.Image) -> Image.Image:
        try:
            # torchvision's transforms take no generator, and draw from the global ones.
            with GlobalRandom(self.seed ^ 1).in_use():
                result = self.augment.function(image.copy(), Random(self.seed))
        except BadSampleError:
            raise
        except Exception as error:
            error.add_note(f"This came from the {self.augment}, on an image of {image.width}×{image.height}.")
            raise
        if not isinstance(result, Image.Image):
            raise ConfigError(f"The {self.augment} must return a PIL image, not a {type(result).__name__}.")
        if result.size != image.size:
            raise ConfigError(
                f"The {self.augment} turned an image of {image.width}×{image.height} into one of "
                f"{result.width}×{result.height}. Its tokens are already counted, so resize it back to image.size."
            )
        return result if result.mode == "RGB" else result.convert("RGB")
