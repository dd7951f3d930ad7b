"""The encoding settings that may differ from one dataset to the next."""

from dataclasses import dataclass, field

from mm_datamodule.types.boxes import BoxFormat
from mm_datamodule.types.budgets import ImageBudget, Limits, VideoBudget
from mm_datamodule.types.conversation import EndToken, SpecialTokens
from mm_datamodule.types.overlong import Overlong, keeps_answers_whole

_FEWEST_EXACT_TOKENS = 2**16


@dataclass(frozen=True)
class EncodeOptions:
    image: ImageBudget = field(default_factory=ImageBudget)
    video: VideoBudget = field(default_factory=VideoBudget)
    limits: Limits = field(default_factory=Limits)
    prompt_only: bool = False  # for prediction: no final answer and no labels, but the generation prompt
    special_tokens: SpecialTokens = "auto"
    end_token: EndToken = "auto"
    boxes: BoxFormat = field(default_factory=BoxFormat)
    with_content: bool = False  # layouts come with their tokens and their media's identities, to share prefixes
    augmented_in: str = ""  # with_content, the name of a dataset that has an augment: no other shares its pictures
    exact_tokens: int = _FEWEST_EXACT_TOKENS  # a layout is exact up to here, and past it may be an estimate
    max_length: int = _FEWEST_EXACT_TOKENS  # so may the layout of an answer that begins past this
    overlong: Overlong = "truncate"

    @property
    def divides(self) -> bool:
        """Whether a long document is divided, and a long conversation ends only after a whole answer."""
        return keeps_answers_whole(self.overlong) and not self.prompt_only


def exact_tokens_for(*lengths: int | None) -> int:
    """Return an `exact_tokens` that covers these lengths. It is rounded up, so that most settings share an index."""
    return max(_FEWEST_EXACT_TOKENS, *(1 << (length - 1).bit_length() for length in lengths if length))
