"""Interleaved documents: text and media in reading order, trained on with no chat template."""

from collections.abc import Mapping, Sequence
from typing import Any

from mm_datamodule.errors import BadSampleError
from mm_datamodule.sources.dialects.parts import Reasoning, read_part
from mm_datamodule.sources.dialects.turns import Part, ReadOptions, Slot, Turn
from mm_datamodule.sources.fields.tracked_row import TrackedRow
from mm_datamodule.sources.fields.values import as_records, as_text, describe, is_missing
from mm_datamodule.sources.fields.vocabulary import KIND_OF_COLUMN


def is_list_of_texts(value: Any) -> bool:
    """Tell OBELICS's `texts` from The Cauldron's, which holds objects or their JSON."""
    return isinstance(value, list | tuple) and not any(
        isinstance(entry, Mapping) or (isinstance(entry, str) and entry.lstrip().startswith('{"')) for entry in value
    )


def read_parallel_lists(texts: Sequence[Any], row: TrackedRow) -> list[Turn]:
    """Read OBELICS's layout, where each place has a text in `texts` or an item in a list of the same length."""
    columns = [column for column in KIND_OF_COLUMN if not is_missing(row.get(column))]
    for column in columns:
        if not isinstance(row[column], list | tuple) or len(row[column]) != len(texts):
            raise BadSampleError(
                f"texts has {len(texts)} entries, so {column} must be a list of the same length, with null at each "
                "place that holds a text."
            )
    parts: list[Part] = []
    for at, text in enumerate(texts):
        parts += [Slot(KIND_OF_COLUMN[column]) for column in columns if not is_missing(row[column][at])]
        parts.append(as_text(text, "a text"))
    return _document(parts, "\n")


def read_other_document(row: TrackedRow, options: ReadOptions) -> list[Turn] | None:
    """Read MMC4's layout, or a list of content parts with no messages around it. Return None for any other row."""
    if isinstance(sentences := row.get("text_list"), list) and sentences:
        row.read.add("text_list")
        places: list[list[Any]] = [[] for _ in sentences]
        for image in as_records(row.take(("image_info",)) or [], options.limits, "image_info"):
            at = image.get("matched_text_index")
            item = options.media.item("image", image.get("image_name"), row)
            if item is None or not isinstance(at, int) or not 0 <= at < len(sentences):
                raise BadSampleError(
                    f"an entry of image_info is {describe(image)}. It needs an image_name, and a matched_text_index "
                    f"from 0 to {len(sentences) - 1} that says which sentence of text_list the image goes before."
                )
            places[at].append(item)
        texts = [as_text(sentence, "a text") for sentence in sentences]
        return _document([part for items, text in zip(places, texts, strict=True) for part in (*items, text)], " ")
    if isinstance(entries := row.get("content"), list) and entries and all(isinstance(e, Mapping) for e in entries):
        parts = [read_part(entry, "user", row, options) for entry in entries]
        if None not in parts:
            row.read.add("content")
            return _document([part for part in parts if part and not isinstance(part, Reasoning)], "")
    return None


def _document(parts: list[Part], separator: str) -> list[Turn]:
    joined: list[Part] = []
    for part in filter(None, parts):
        joined += [separator, part] if isinstance(part, str) and joined and isinstance(joined[-1], str) else [part]
    if not any(isinstance(part, str) and part.strip() for part in joined):
        raise BadSampleError("the document has no text.")
    return [Turn("assistant", joined, plain=True)]
