"""Draws a row's boxes and points on its images, as the model will see them."""

import base64
import io

from PIL import Image, ImageDraw

from mm_datamodule.index.measure import OpenDataset
from mm_datamodule.types.conversation import Conversation, ParsedRow

_COLOURS = ("#ff0000", "#00e000", "#0060ff", "#ffc000", "#ff00ff", "#00e0e0")


def images_with_boxes(dataset: OpenDataset, row: ParsedRow) -> tuple[Image.Image, ...]:
    """Return each image of the row that has a box or a point on it, with those drawn in."""
    if not (isinstance(row, Conversation) and row.objects):
        return ()
    return tuple(dataset.encoder.grounded_images(row, dataset.options, _draw))


def as_html(image: Image.Image) -> str:
    image.save(png := io.BytesIO(), "PNG")
    return (
        f'<img alt="An image with its boxes" src="data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}">'
    )


def _draw(image: Image.Image, number: int, fractions: list[float]) -> None:
    pen, colour, width = ImageDraw.Draw(image), _COLOURS[number % len(_COLOURS)], max(1, max(image.size) // 300)
    places = [round(at * (side - 1)) for at, side in zip(fractions, image.size * 2, strict=False)]
    if len(places) == 4:
        pen.rectangle(places, outline=colour, width=width)
    else:
        pen.circle(places, 3 * width, fill=colour)
