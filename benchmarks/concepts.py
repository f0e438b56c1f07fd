"""Times the concept index of generated captions, from their table to the tagged records.

    python benchmarks/concepts.py --captions=3000000

The captions have CC3M's length, about ten words, and draw on all of WordNet by Zipf's law.
"""

import argparse
import logging
import re
import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parent.parent))

from ovwsod_jax import settings
from ovwsod_jax.codet import concepts
from ovwsod_jax.codet.wordnet import DEBIAN
from ovwsod_jax.data.table import read_table

_FORMS = (
    "a {adj} {noun} {verb}ing on the {noun} {noun} near a {noun} .",
    "{noun}s and {adj} {noun}s {verb} in front of the {adj} {noun}",
    "{noun} {verb}s a {noun} during the {noun} {noun} at {noun} , {adj} {noun}",
    "{adj} {noun} of a {noun} with {noun}s on a {adj} {noun}",
)


def write_table(path: Path, count: int) -> None:
    rng, streams = np.random.default_rng(0), {}
    for part in ("noun", "verb", "adj"):
        entries = [line.split() for line in (DEBIAN / f"index.{part}").open() if line[0] != " "]
        # Words with many senses are the common ones.
        words = [e[0].replace("_", " ") for e in sorted(entries, key=lambda e: -int(e[2]))]
        ranks = (rank for _ in iter(int, 1) for rank in rng.uniform(0, 1, 1 << 16).tolist())
        streams[part] = words, ranks

    def word(slot: re.Match) -> str:
        words, ranks = streams[slot[1]]
        return words[int(len(words) ** next(ranks)) - 1]

    with path.open("w") as file:
        print("image,fingerprint,caption", file=file)
        for i in range(count):
            caption = re.sub(r"{(\w+)}", word, _FORMS[i % len(_FORMS)])
            print(
                f'images/{i + 1}.jpg,{300 + i % 499}x{400 + i % 97}:{i:024x},"{caption}"', file=file
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--captions", type=int, default=3_000_000)
    count = parser.parse_args().captions
    logging.disable()
    with tempfile.TemporaryDirectory() as folder:
        write_table(table := Path(folder) / "captions.csv", count)
        start, config = time.monotonic(), settings.load("codet_ovlvis_r50", {})
        dataset = read_table(table)
        read = time.monotonic() - start
        tagged = concepts.index(dataset, config.concepts, [Path(folder)])
    seconds, peak = time.monotonic() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(f"{len(tagged.categories)} concepts in {len(tagged.records)} of {count} captions")
    print(
        f"{seconds:.0f} s, of which {read:.0f} s to read the table; at most {peak / 2**20:.2f} GiB"
    )


if __name__ == "__main__":
    main()
