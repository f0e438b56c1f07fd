"""DANCE's part of the report: heatmaps, clusters, and the pseudo box chosen from each."""

import collections
from collections.abc import Iterator, Sequence

import numpy as np
from jax.sharding import Mesh
from ml_collections import ConfigDict

from ovwsod_jax.dance.batches import Source
from ovwsod_jax.dance.inference import Predictor, Regions
from ovwsod_jax.dance.model import Network
from ovwsod_jax.dance.prepare import Prepared
from ovwsod_jax.data.figures import Explanation, Figure, take_turns
from ovwsod_jax.data.records import Found, Record
from ovwsod_jax.nets.weights import Params
from ovwsod_jax.ops.host_boxes import rescale

_LEGEND = (
    "In what a class learnt from, its heatmap is the lit part. White boxes are some proposals of "
    "its clusters, and blue ones the pseudo boxes: each cluster's best, by the trained model."
)
_MEMBERS_SHOWN, _COUNTED = 6, 100


def explain(
    config: ConfigDict,
    network: Network,
    params: Params,
    mesh: Mesh,
    prepared: Prepared,
    classes: Sequence[str],
    images: int,
    detect: bool,
) -> Explanation:
    config = ConfigDict(config.to_dict())
    config.eval.tta = False
    figures, found = collections.defaultdict(list), []
    if records := take_turns(prepared.records, classes, images):
        shown, predictor = (
            prepared._replace(records=records),
            Predictor(config, network, params, mesh, in_order=True),
        )
        source = Source(config, shown)
        for group, regions in predictor.regions(shown):
            detections = predictor.found(regions) if detect else None
            for row, i in enumerate(group):
                own = regions[row]
                if detections:
                    found.append((records[i], Found.of(detections[row], own.size, records[i])))
                for name, figure in _figures(source, shown, records[i], own, classes):
                    figures[name].append(figure)
    return Explanation(_LEGEND, figures, list(_notes(config, prepared, classes)), found)


def _figures(
    source: Source, prepared: Prepared, record: Record, regions: Regions, classes: Sequence[str]
) -> Iterator[tuple[str, Figure]]:
    proposals = source.proposals(record, tuple(regions.size.tolist()), flip=False)
    boxes, heats = rescale(proposals.boxes, regions.size, record.size), {}
    if prepared.heatmaps and record in prepared.heatmaps:
        entry = prepared.heatmaps[record]
        heats = dict(zip(entry["classes"].tolist(), entry["maps"], strict=True))
    for name in record.tags:
        label = classes.index(name)
        clusters = list(
            map(np.flatnonzero, proposals.cluster_members[proposals.cluster_classes == label])
        )
        # Without a cluster, the best of all proposals teaches.
        chosen = [
            each[regions.scores[each, label].argmax()]
            for each in clusters or [np.arange(len(boxes))]
        ]
        members = [i for each in clusters for i in each[:: len(each) // _MEMBERS_SHOWN + 1]]
        caption = f"{len(clusters) or 'no'} cluster{'s' * (len(clusters) > 1)}"
        drawn = {"cluster": boxes[members], "found": boxes[chosen]}
        yield name, Figure(record, caption, drawn, heats.get(label))


def _notes(config: ConfigDict, prepared: Prepared, classes: Sequence[str]) -> Iterator[str]:
    tagged: collections.Counter[str] = collections.Counter()
    lacking: collections.Counter[str] = collections.Counter()
    crowded, records = 0, take_turns(prepared.records, classes, _COUNTED * min(len(classes), 50))
    for record in records:
        proposals = prepared.proposals(record)
        crowded += len(proposals.boxes) > config.proposals.limit
        tagged.update(record.tags)
        lacking.update(set(record.tags) - {classes[i] for i in proposals.cluster_classes})
    for name, count in lacking.items() if prepared.clustered else ():
        if 4 * count > tagged[name]:
            yield (
                f"“{name}” has no cluster in {count} of {tagged[name]} images that were looked at: "
                "its heatmaps are too faint or too small."
            )
    if crowded:
        yield (
            f"{crowded} of {len(records)} images that were looked at have more proposals than "
            f"proposals.limit, {config.proposals.limit}. The lowest ranked were dropped."
        )
