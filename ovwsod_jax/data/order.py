"""Which images are in batch i: a pure function of the seed and i."""

from collections.abc import Sequence

from ovwsod_jax.data.records import Record


class Order:
    """Batches of one orientation, so that they fill a canvas.

    Wide and tall images form two endless shuffled streams, which take turns in proportion to
    their sizes. Every image is therefore seen equally often.
    """

    def __init__(self, records: Sequence[Record], batch_size: int, seed: int) -> None:
        import grain

        wide = [record for record in records if record.wide]
        tall = [record for record in records if not record.wide]
        self._wide, self._total, self._batch_size = len(wide), len(records), batch_size
        self._streams = {
            is_wide: grain.MapDataset.source(group).shuffle(seed).repeat()
            for is_wide, group in ((True, wide), (False, tall))
            if group
        }

    def __getitem__(self, step: int) -> list[Record]:
        before, after = (
            (i * self._wide + self._total // 2) // self._total for i in (step, step + 1)
        )
        start = (before if after > before else step - before) * self._batch_size
        stream = self._streams[after > before]
        return [stream[start + i] for i in range(self._batch_size)]


def alike_in_shape(records: Sequence[Record], count: int) -> list[list[int]]:
    """Indices in groups of one orientation, for inference. A short group repeats its last."""
    ratios = [record.size[0] / record.size[1] for record in records]
    groups = []
    for wide in (True, False):
        order = sorted((i for i, r in enumerate(records) if r.wide == wide), key=ratios.__getitem__)
        order += order[-1:] * (-len(order) % count)
        groups += [order[start : start + count] for start in range(0, len(order), count)]
    return groups
