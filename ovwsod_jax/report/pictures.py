"""Figures and charts as pieces of HTML."""

import base64
import io
from collections.abc import Sequence
from html import escape

import numpy as np
from PIL import Image, ImageDraw

from ovwsod_jax.data.figures import Figure
from ovwsod_jax.data.images import read_image, resize, scaled_size
from ovwsod_jax.ops.host_boxes import rescale

# Each kind of box's colour and width, in the order of drawing.
_PENS = {
    "cluster": ("white", 1),
    "truth": ("#ffd60a", 2),
    "found": ("#1e9bff", 3),
    "wrong": ("#ff3b30", 3),
}
_SIDE, _DARKEST, _MOST_POINTS = 280, 0.25, 300
_WIDTH, _HEIGHT, _LEFT, _BELOW = 270, 150, 58, 20


def figure(shown: Figure) -> str:
    record = shown.record
    size = scaled_size(record.size, _SIDE, _SIDE)
    pixels = resize(read_image(record.image), size)
    if shown.heat is not None:
        heat = Image.fromarray(shown.heat.astype(np.float32)).resize(
            size[::-1], Image.Resampling.BILINEAR
        )
        light = _DARKEST + (1 - _DARKEST) * np.asarray(heat).clip(0, 1)
        pixels = (pixels * light[..., None]).astype(np.uint8)
    image = Image.fromarray(pixels)
    for kind, (colour, width) in _PENS.items():
        for box in rescale(shown.boxes.get(kind, np.zeros((0, 4))), record.size, size).tolist():
            ImageDraw.Draw(image).rectangle(box, outline=colour, width=width)
    image.save(data := io.BytesIO(), "JPEG", quality=80)
    name, source = escape(record.path.name), base64.b64encode(data.getvalue()).decode()
    return (
        f'<figure><img src="data:image/jpeg;base64,{source}" alt="{name}">'
        f"<figcaption>{escape(shown.caption)}<small>{name}</small></figcaption></figure>"
    )


def chart(
    title: str,
    xs: Sequence[float] | np.ndarray,
    ys: Sequence[float] | np.ndarray,
    unit: bool = False,
) -> str:
    """A line. The axes span the values from 0, or with `unit` they go from 0 to 1."""
    points = np.array([xs, ys], float).T
    low = np.minimum(points.min(axis=0, initial=0), 0)
    high = np.ones(2) if unit else np.maximum(points.max(axis=0, initial=0), low + 1e-9)
    parts = np.array_split(points, min(len(points), _MOST_POINTS)) if len(points) else []
    right, floor = _WIDTH - 8, _HEIGHT - _BELOW
    places = [
        (_LEFT, floor) + (part.mean(axis=0) - low) / (high - low) * (right - _LEFT, 10 - floor)
        for part in parts
    ]
    # The first point is given twice, so that a single one shows as a dot.
    line = " ".join(f"{x:.1f},{y:.1f}" for x, y in places[:1] + places)
    ticks = [(_LEFT - 5, 14, f"{high[1]:.3g}"), (_LEFT - 5, floor, f"{low[1]:.3g}")]
    ticks.append((right, _HEIGHT - 5, f"{high[0]:,.0f}"))
    return (
        f'<figure><svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(title)}">'
        f'<path d="M{_LEFT} 10V{floor}H{right}"/><polyline points="{line}"/>'
        + "".join(f'<text x="{x}" y="{y}">{text}</text>' for x, y, text in ticks)
        + f"</svg><figcaption>{escape(title)}</figcaption></figure>"
    )
