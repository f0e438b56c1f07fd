"""The page itself. Every text that a user wrote passes through `escape`."""

import collections
from collections.abc import Iterable, Iterator, Mapping, Sequence
from html import escape
from typing import NamedTuple

from ovwsod_jax.data.figures import Explanation, Figure
from ovwsod_jax.data.parallel import prefetch
from ovwsod_jax.data.records import Dataset
from ovwsod_jax.report import pictures
from ovwsod_jax.report.cases import SHOWN, Cases

_FEW_IMAGES, _MOST_SECTIONS, _MOST_NAMED = 20, 80, 30
_CAPACITIES = {
    "clusters_dropped": "Some images have more clusters than train.cluster_slots",
    "objects_dropped": "Some images have more objects than train.object_slots",
    "crowded_votes": "Some of SLV's votes give more regions than it keeps",
}
_STYLE = """
:root { color-scheme: light dark; font: 16px/1.45 system-ui, sans-serif }
body { max-width: 76rem; margin: auto; padding: 1rem; overflow-wrap: anywhere }
h3 { border-top: 1px solid #8886; padding-top: 1rem } h4 { margin: .6rem 0 .3rem }
.row { display: grid; gap: .8rem;
  grid-template-columns: repeat(auto-fill, minmax(min(45%, 15rem), 1fr)) }
figure { margin: 0 } img { width: 100%; aspect-ratio: 4/3; object-fit: contain; background: #8882 }
small { display: block; opacity: .7 } table { border-collapse: collapse }
td, th { padding: .15rem .7rem; text-align: right; border-bottom: 1px solid #8884 }
tr > :first-child { text-align: left } tr > :not(:first-child) { overflow-wrap: normal }
.wide { overflow-x: auto } .scores span { margin-right: 1.5rem; display: inline-block }
.scores b { font-size: 1.6rem } path { fill: none; stroke: #888 }
polyline { fill: none; stroke: #1e9bff; stroke-width: 2; stroke-linecap: round }
text { fill: currentColor; font-size: 11px; text-anchor: end }
"""
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


class Report(NamedTuple):
    """`judged` says which images the `cases` come from, and `lines` are those of metrics.jsonl."""

    title: str
    classes: Sequence[str]
    splits: Mapping[str, Dataset]
    lines: Sequence[Mapping[str, float]]
    headlines: Mapping[str, float]
    scores: Mapping[str, float]
    explanation: Explanation
    judged: str
    cases: Mapping[str, Cases]


def html(report: Report) -> str:
    images = {
        split: collections.Counter(tag for record in dataset.records for tag in record.tags)
        for split, dataset in report.splits.items()
        if split != "eval"
    }
    names = list(dict.fromkeys([*report.classes, *report.cases, *report.explanation.figures]))
    shown = [n for n in names if n in report.cases or n in report.explanation.figures]
    shown = sorted(shown, key=lambda name: name not in report.explanation.figures)[:_MOST_SECTIONS]
    anchors = {name: f"class{i}" for i, name in enumerate(names) if name in shown}
    scores = "".join(
        f"<span><b>{v:.1f}</b> {escape(k)}</span>" for k, v in report.headlines.items()
    )
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{escape(report.title)}</title><style>{_STYLE}</style>",
        f"<h1>{escape(report.title)}</h1>",
        f'<p class="scores">{scores or "There were no boxes to score against."}</p>',
        "<h2>Things to look at</h2>",
        _list(list(_notes(report, images)) or ["Nothing was skipped, scarce or over a capacity."]),
        *(
            f"<details><summary>Skipped in {escape(each.source.name)}</summary>"
            f"{_list(each.skipped)}</details>"
            for each in report.splits.values()
            if each.skipped
        ),
        f"<h2>Classes</h2>{_table(report.scores, names, images, anchors)}",
        f"<h2>Losses by step</h2>{_row(_losses(report.lines))}",
        "<h2>Class by class</h2>" * bool(anchors),
        f"<p>{escape(report.explanation.legend)}</p>" * bool(report.explanation.figures),
        f"<p>{escape(report.judged)}</p>" * bool(report.cases),
        *prefetch(lambda name: _section(report, name, anchors[name]), list(anchors)),
    ]
    return "\n".join(parts) + "\n"


def _notes(report: Report, images: Mapping[str, Mapping[str, int]]) -> Iterator[str]:
    for dataset in report.splits.values():
        if count := len(dataset.skipped):
            yield f"Skipped as missing or unreadable: {count} of the images of {dataset.source}."
    totals = {name: sum(each[name] for each in images.values()) for name in report.classes}
    if few := [f"{name} ({count})" for name, count in totals.items() if count < _FEW_IMAGES]:
        more = f", and {len(few) - _MOST_NAMED} more" * (len(few) > _MOST_NAMED)
        yield f"Fewer than {_FEW_IMAGES} training images: {', '.join(few[:_MOST_NAMED])}{more}."
    yield from report.explanation.notes
    for name, text in _CAPACITIES.items():
        if most := max((line.get(name, 0) for line in report.lines), default=0):
            yield f"{text}. The rest were dropped: up to {most:.2g} an image, on average."


def _table(
    scores: Mapping[str, float],
    names: Sequence[str],
    images: Mapping[str, Mapping[str, int]],
    anchors: Mapping[str, str],
) -> str:
    metrics = list(dict.fromkeys(key.partition("/")[0] for key in scores if "/" in key))
    titles = [f"{split} images" for split in images] + [m.replace("mAP", "AP50") for m in metrics]
    rows = [f"<tr><th>class{''.join(f'<th>{escape(title)}' for title in titles)}"]
    for name in names:
        text = f'<a href="#{anchors[name]}">{escape(name)}</a>' if name in anchors else escape(name)
        values = (scores.get(f"{metric}/{name}") for metric in metrics)
        cells = [
            *(each[name] for each in images.values()),
            *("" if v is None else f"{v:.1f}" for v in values),
        ]
        rows.append(f"<tr><td>{text}{''.join(f'<td>{cell}' for cell in cells)}")
    return f'<div class="wide"><table>{"".join(rows)}</table></div>'


def _losses(lines: Sequence[Mapping[str, float]]) -> Iterator[str]:
    for name in dict.fromkeys(name for line in lines for name in line if name.startswith("loss")):
        steps, values = zip(
            *((line["step"], line[name]) for line in lines if name in line), strict=True
        )
        if any(values):
            yield pictures.chart(name, steps, values)


def _section(report: Report, name: str, anchor: str) -> str:
    best, errors, curve = report.cases.get(name, Cases())
    groups: dict[str, Sequence[Figure]] = {
        "What it learnt from": report.explanation.figures.get(name, ())[:SHOWN],
        "Best detections": best,
        "Worst errors": errors,
    }
    rows = (
        f"<h4>{title}</h4>{_row(map(pictures.figure, own))}" for title, own in groups.items() if own
    )
    chart = _row([pictures.chart("precision by recall, at IoU 0.5", *curve, True)]) if curve else ""
    return f'<h3 id="{anchor}">{escape(name)}</h3>{chart}{"".join(rows)}'


def _list(texts: Iterable[str]) -> str:
    return f"<ul>{''.join(f'<li>{escape(text)}' for text in texts)}</ul>"


def _row(figures: Iterable[str]) -> str:
    return f'<div class="row">{"".join(figures)}</div>'
