"""A sample's tokens as text to read, with its labels, its media and any spelt special tokens marked."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from rich.text import Text

from mm_datamodule.encoding.encoder import Encoder
from mm_datamodule.encoding.families import Family
from mm_datamodule.encoding.text.tokens import any_of
from mm_datamodule.types.sample import IGNORED, Sample
from mm_datamodule.types.text import printable

_OPEN, _CLOSE = "⟦", "⟧"
_SPELT_OPEN, _SPELT_CLOSE = "⟪", "⟫"
_MARKS_SPELT_OUT = {ord(mark): ascii(mark)[1:-1] for mark in (_OPEN, _CLOSE, _SPELT_OPEN, _SPELT_CLOSE)}
LEGEND = Text.assemble((f"{_OPEN}Labelled tokens{_CLOSE}", "bold green"), (" are the ones that carry loss.", "dim"))
SPELT_NOTE = f"What stands in {_SPELT_OPEN} {_SPELT_CLOSE} spells a special token, but is ordinary text."


@dataclass(frozen=True, kw_only=True)
class Stretch:
    """Neighbouring tokens that are all labelled or all not, and all text or all of one kind of media."""

    text: str
    labelled: bool
    media: bool
    spelt: bool = False  # ordinary tokens that together spell a special one


def marked(stretches: Iterable[Stretch], body: Text) -> Text:
    """Add the stretches to `body`, with the labelled ones marked."""
    for labelled, alike in groupby(stretches, lambda stretch: stretch.labelled):
        start = len(body)
        body.append(_OPEN * labelled)
        for stretch in alike:
            text = printable(stretch.text).translate(_MARKS_SPELT_OUT)
            if stretch.spelt:
                body.append(_SPELT_OPEN + text + _SPELT_CLOSE, "underline")
            else:
                body.append(text, "magenta" if stretch.media else None)
        if labelled:
            body.append(_CLOSE).stylize("bold green", start)
    return body


def stretches_of(sample: Sample, encoder: Encoder) -> Iterator[Stretch]:
    ids = sample.tokens["input_ids"].tolist()
    labels = sample.tokens["labels"].tolist() if "labels" in sample.tokens else [IGNORED] * len(ids)
    placeholders = encoder.rules.media_token_ids if isinstance(encoder.rules, Family) else {}
    kinds = {token: kind for kind, tokens in reversed(placeholders.items()) for token in tokens}
    media = [kinds.get(token) for token in ids]
    for item in sample.media:
        if item.kind == "video":  # some models write its frames over their image token
            media[item.start : item.end] = [
                "video" if kind == "image" else kind for kind in media[item.start : item.end]
            ]
    added = getattr(encoder.tokenizer, "added_tokens_decoder", {})
    spelling = re.compile(f"({any_of(token.content for token in added.values() if token.content.strip()).pattern})")
    sorts = [
        (kind, place > 0 and label != IGNORED, token in added)
        for place, (token, kind, label) in enumerate(zip(ids, media, labels, strict=True))
    ]
    start = 0
    for (kind, labelled, special), alike in groupby(sorts):
        end = start + len(list(alike))
        text = f"<{kind} ×{end - start}>" if kind else _decoded(encoder.tokenizer, ids, start, end)
        for place, piece in enumerate([text] if kind or special else spelling.split(text)):
            if piece:
                yield Stretch(text=piece, labelled=labelled, media=kind is not None, spelt=place % 2 == 1)
        start = end


def _decoded(tokenizer: Any, ids: list[int], start: int, end: int) -> str:
    if tokenizer is None or min(ids[start:end]) < 0:  # LLaVA's own code marks an image with -200
        return " " * (start > 0) + " ".join(map(str, ids[start:end]))
    # SentencePiece drops the space at the start of what it decodes, so the token before is decoded too.
    first = start - 1 if start and ids[start - 1] >= 0 else start
    before, both, alone = (
        str(tokenizer.decode(part, clean_up_tokenization_spaces=False))
        for part in (ids[first:start], ids[first:end], ids[start:end])
    )
    return both.removeprefix(before) if both.startswith(before) else alone
