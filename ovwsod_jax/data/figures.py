"""What the report shows, before any of it is drawn."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from ovwsod_jax.data.records import Found, Record


class Figure(NamedTuple):
    """An image with boxes in its own pixels.

    Attributes:
      boxes: By their kind: "cluster", "truth", "found" or "wrong".
      heat: From 0 to 1, stretched over the image.
    """

    record: Record
    caption: str
    boxes: Mapping[str, Float[np.ndarray, "N 4"]]
    heat: Float[np.ndarray, "h w"] | None = None


class Explanation(NamedTuple):
    """What a method learnt from.

    Attributes:
      legend: How to read the figures, which are listed by class.
      notes: Things that the user should know, as sentences.
      found: The detections in a few images of the "train" split, if they were asked for.
    """

    legend: str
    figures: Mapping[str, Sequence[Figure]]
    notes: Sequence[str]
    found: Sequence[tuple[Record, Found]]


def take_turns(records: Sequence[Record], classes: Sequence[str], count: int) -> list[Record]:
    """Up to `count` of the records, spread evenly over the classes."""
    tagged: dict[str, list[Record]] = {name: [] for name in classes}
    for record in records:
        for tag in record.tags:
            if tag in tagged and len(tagged[tag]) < count:
                tagged[tag].append(record)
    turns = (
        record for turn in itertools.zip_longest(*tagged.values()) for record in turn if record
    )
    return list({record.file: record for record in turns}.values())[:count]
