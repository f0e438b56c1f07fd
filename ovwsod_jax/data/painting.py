"""Painting a scene: a few objects, some touching, on a textured background."""

import colorsys
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

_TURN = np.linspace(0, 2 * np.pi, 120, endpoint=False)

# The outline of each class as a radius per angle, its typical hue, and its markings.
_THINGS = {
    "ball": (np.ones_like(_TURN), 0.0, "stripes"),
    "flower": (0.72 + 0.28 * np.abs(np.cos(3 * _TURN)), 0.85, "rings"),
    "star": (0.55 + 0.45 * np.abs((_TURN * 5 / np.pi) % 2 - 1) ** 1.5, 0.14, "plain"),
    "tile": (0.75 / np.maximum(np.abs(np.cos(_TURN)), np.abs(np.sin(_TURN))), 0.6, "checks"),
    "wedge": (0.55 / np.cos(_TURN % (2 * np.pi / 3) - np.pi / 3), 0.35, "dots"),
}

KINDS = tuple(_THINGS)

Object = tuple[str, tuple[int, int, int, int]]


def scene(rng: np.random.Generator, kinds: Sequence[str]) -> tuple[Image.Image, list[Object]]:
    size = np.array([256, rng.integers(176, 225)])[:: rng.choice([1, 1, -1])]
    image = _background(rng, size)
    objects: list[Object] = []
    placed: list[tuple[np.ndarray, float]] = []
    wanted = rng.choice([1, 2, 2, 3, 3, 4])
    for _ in range(50):
        radius = rng.uniform(26, 56)
        centre = rng.uniform(radius, size - radius)
        if placed and rng.random() < 0.3:  # Lean it against the one before.
            angle, (last, last_radius) = rng.uniform(0, 2 * np.pi), placed[-1]
            centre = last + 0.85 * (radius + last_radius) * np.array([np.cos(angle), np.sin(angle)])
        if (centre < radius).any() or (centre > size - radius).any():
            continue
        if any(np.hypot(*(centre - c)) < 0.84 * (radius + r) for c, r in placed):
            continue
        kind = str(rng.choice(list(kinds)))
        objects.append((kind, _paint(rng, image, kind, centre, radius)))
        placed.append((centre, radius))
        if len(objects) == wanted:
            break
    return image, objects


def _background(rng: np.random.Generator, size: np.ndarray) -> Image.Image:
    """Clouds of muted colour at three scales, with scratches across them."""
    pixels = np.array(_colour(rng.random(), rng.uniform(0, 0.35), rng.uniform(0.3, 0.8)))
    for cells, strength in ((4, 22), (rng.integers(10, 30), 14), (rng.integers(50, 120), 9)):
        noise = rng.normal(size=(cells, cells, 1)) + 0.3 * rng.normal(size=(cells, cells, 3))
        layer = Image.fromarray(np.clip(128 + strength * noise, 0, 255).astype(np.uint8))
        pixels = pixels + np.asarray(layer.resize(tuple(size), Image.Resampling.BICUBIC)) - 128.0
    image = Image.fromarray(np.clip(pixels, 0, 255).astype(np.uint8))
    for _ in range(rng.integers(0, 7)):
        ends = rng.uniform(0, size, (2, 2)).ravel().tolist()
        shade = _colour(rng.random(), 0.25, rng.uniform(0.2, 0.9))
        ImageDraw.Draw(image).line(ends, shade, width=int(rng.integers(1, 4)))
    return image


def _paint(
    rng: np.random.Generator, image: Image.Image, kind: str, centre: np.ndarray, radius: float
) -> tuple[int, int, int, int]:
    outline, hue, markings = _THINGS[kind]
    angle = rng.uniform(0, 2 * np.pi)
    rim = np.stack([np.cos(_TURN + angle), np.sin(_TURN + angle)], axis=1) * outline[:, None]
    points = (centre + rim * radius * rng.uniform(0.85, 1, 2)).ravel().tolist()
    y, x = np.mgrid[: image.height, : image.width]
    turned = ((x - centre[0]) + 1j * (y - centre[1])) * np.exp(-1j * angle) / radius
    u, v = np.sin(turned.real * 9), np.sin(turned.imag * 9)
    marked = {
        "stripes": u > 0.3,
        "rings": np.abs(turned) < 0.3,
        "plain": np.zeros_like(u, bool),
        "checks": u * v > 0,
        "dots": u + v > 1.3,
    }[markings]
    hue += rng.normal(0, 0.03)
    base = _colour(hue, rng.uniform(0.65, 1), rng.uniform(0.75, 1))
    paint = np.where(marked[..., None], _colour(hue, rng.uniform(0.2, 0.5), 1), base)
    paint = paint * np.clip(1 - 0.2 * np.abs(turned - 0.3), 0, 1)[..., None]
    mask = Image.new("L", image.size)
    ImageDraw.Draw(mask).polygon(points, 255)
    image.paste(Image.fromarray(paint.astype(np.uint8)), mask=mask)
    ImageDraw.Draw(image).polygon(points, outline=_colour(hue, 0.8, 0.3))
    box = mask.getbbox()
    assert box is not None
    return box


def _colour(hue: float, saturation: float, value: float) -> tuple[int, ...]:
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(hue % 1, saturation, value))
