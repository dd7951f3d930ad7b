"""One dataset of a registry: where its rows are, and how to read them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from mm_datamodule.mixture.filters import Filter
from mm_datamodule.mixture.user_function import UserFunction
from mm_datamodule.types.boxes import BoxFormat
from mm_datamodule.types.budgets import ImageBudget, Limits, VideoBudget
from mm_datamodule.types.conversation import EndToken, SpecialTokens


@dataclass(frozen=True, kw_only=True)
class DatasetSpec:
    """A registry entry after validation. Exactly one of `path`, `hub`, `dataset` and `class_path` is set."""

    name: str  # as mixtures, metrics and errors call it

    path: str | tuple[str, ...] | None = None  # absolute file, folder, glob or brace range, or a URL; or several
    hub: str | None = None  # a Hugging Face dataset's name
    hub_config: str | None = None  # that dataset's configuration
    dataset: Any = None  # a ready Dataset or IterableDataset
    class_path: str | None = None  # the dotted name of a Dataset class
    init_args: Mapping[str, Any] = field(default_factory=dict)  # that class's arguments
    media_dir: str | None = None  # a folder, zip or tar file: absolute, or a URL; unset means the data file's folder
    version: str | None = None  # any text; another one has the dataset measured again
    rows_key: str | None = None  # the key of the list of rows, in a JSON file that is one object

    split: str | None = None  # of a Hugging Face dataset
    skip: int = 0  # rows to pass over first
    limit: int | None = None  # the most rows to read after those
    subset: Literal["random", "head"] = "random"  # which rows `#` keeps
    draw: int | None = None  # LLaMA-Factory's num_samples: Term.select thins or repeats the rows to this many

    # Our name -> the file's column. `source` and `target` choose the question and answer columns.
    columns: Mapping[str, str] = field(default_factory=dict)
    # The file's role name -> "system", "user", "assistant", "tool" or "function_call".
    roles: Mapping[str, str] = field(default_factory=dict)
    # "role" and "content" -> the keys under which the file's messages hold them.
    message_keys: Mapping[str, str] = field(default_factory=dict)
    ignore: tuple[str, ...] = ()  # columns, and keys of messages and parts, that are passed over knowingly
    keep: tuple[str, ...] = ()  # columns that are passed on, in `SampleInfo.columns`, predictions and scores
    group_by: str | None = None  # a column; rows with one value in it are held out together
    exclude: tuple[str, ...] = ()  # files that list the ids of rows to leave out
    prefix: str = ""  # text before the first question
    suffix: str = ""  # text after it
    system_prompt: str | None = None  # for rows that have none of their own
    prefixes: tuple[str, ...] = ()  # if there are several, each row gets one of them as its prefix
    system_prompts: tuple[str, ...] = ()  # likewise
    transform: UserFunction | None = None  # changes or drops a row before anything else reads it
    augment: UserFunction | None = None  # changes a training image, differently in each epoch
    filters: tuple[Filter, ...] = ()  # a row is kept if it passes them all
    min_length: int | None = None  # in tokens; shorter samples are left out
    max_length: int | None = None  # in tokens; longer samples are left out

    loss_weight: float = 1.0  # multiplies the loss of its tokens
    ranking: bool = False  # LLaMA-Factory's mark of preference data
    # What is read from a row. The DataModule sets it from its objective: "prompts" is to predict beside groups.
    reads: Literal["answers", "pairs", "rated", "prompts"] = "answers"

    special_tokens: SpecialTokens = "auto"  # which special tokens that the text spells become tokens
    end_token: EndToken = "auto"  # whether answers get an end where the chat template writes none
    boxes: BoxFormat = field(default_factory=BoxFormat)  # how `objects` are written; set fields override the family's

    allow_urls: bool = False  # whether a URL inside a row is fetched
    is_video: bool = False  # the row's images are one video's frames
    image: ImageBudget = field(default_factory=ImageBudget)  # set fields override the DataModule's
    video: VideoBudget = field(default_factory=VideoBudget)  # likewise
    limits: Limits = field(default_factory=Limits)  # sizes past which a row is refused

    def __hash__(self) -> int:
        return hash(self.name)


def where_option_goes(option: str) -> str:
    """Return a sentence for users who have given only a file's path, and have not met the registry yet."""
    return (
        f"`{option}` goes in the DataModule's `registry`, as in {{datasets: {{mine: {{path: FILE, {option}: ...}}}}}}, "
        "and `mixture` is then that name."
    )
