"""Dividing a tokenised document into pieces. Each later one begins with the last token of the one before."""

from dataclasses import replace

from mm_datamodule.encoding.text.prepared import subtract_spans
from mm_datamodule.types.layout import Layout, Piece
from mm_datamodule.types.sample import IGNORED, Sample


def is_document(layout: Layout) -> bool:
    """Whether all of a sample's text is labelled. One with a prompt is a conversation."""
    return not subtract_spans([(1, layout.length)], sorted([*layout.label_spans, *(s[:2] for s in layout.media_spans)]))


def token_pieces(layout: Layout, max_length: int) -> list[Piece]:
    """Return a document's pieces, or none if some media item is too long for a sample of its own."""
    pieces, context, start = [], 0, 0
    while context + max_length < layout.length:
        stop = latest = layout.cut_outside_media(context + max_length)
        for first, last, _ in reversed(layout.media_spans):  # media go with the text after them
            stop = first if last == stop else stop
        if latest <= start:
            return []
        pieces.append(Piece(context, start, stop if stop > max(start, 1) else latest))
        start = pieces[-1].stop
        context = start - 1 if layout.cut_outside_media(start - 1) == start - 1 else start
    return [*pieces, Piece(context, start, layout.length)]


def piece_of(sample: Sample, piece: Piece) -> Sample:
    first, stop = piece.context, piece.stop
    tokens = {name: values[..., first:stop].clone() for name, values in sample.tokens.items()}
    tokens["labels"][:1] = IGNORED
    if "position_ids" in tokens:
        tokens["position_ids"] -= tokens["position_ids"].min()
    within = (item for item in sample.media if first < item.end <= stop)
    media = tuple(replace(item, start=item.start - first, end=item.end - first) for item in within)
    weights = tuple((max(a - first, 0), b - first, weight) for a, b, weight in sample.weights if first < b and a < stop)
    return replace(sample, tokens=tokens, media=media, weights=weights)
