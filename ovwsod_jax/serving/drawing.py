"""Drawing detections on their image."""

import colorsys
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ovwsod_jax.data.images import Pixels
from ovwsod_jax.data.masks import to_pixels
from ovwsod_jax.data.records import Found

# The lowest score that is drawn, unless the user says otherwise.
THRESHOLD = 0.3
_GOLDEN_RATIO = 0.618034


def draw(pixels: Pixels, found: Found, classes: Sequence[str], threshold: float) -> Image.Image:
    """Boxes and masks that score at least `threshold`, the best on top, in one colour per class."""
    image = Image.fromarray(pixels)
    pen, unit = ImageDraw.Draw(image), max(max(image.size) / 400, 1)
    font = ImageFont.load_default(round(11 * unit))
    for i in np.flatnonzero(found.scores >= threshold)[::-1]:
        label, box = int(found.labels[i]), found.boxes[i].tolist()
        rgb = colorsys.hsv_to_rgb(label * _GOLDEN_RATIO % 1, 0.6, 1)
        colour = tuple(round(255 * part) for part in rgb)
        if found.masks:
            image.paste(
                colour, mask=Image.fromarray(to_pixels(found.masks[int(i)]) * np.uint8(110))
            )
        pen.rectangle(box, outline=colour, width=round(2 * unit))
        text = f" {classes[label]} {found.scores[i]:.2f} "
        width, height = pen.textlength(text, font), 14 * unit
        x, y = max(min(box[0], image.width - width), 0), max(box[1] - height, 0)
        pen.rectangle((x, y, x + width, y + height), fill=colour)
        pen.text((x, y), text, "black", font)
    return image
