"""What papers say: their figures, which are never ranked with ours, and what backbones were trained on."""

import csv
import shlex
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from clbench.files import read_toml
from clbench.leaderboard.measures import method_page
from clbench.leaderboard.table import GAP, Cell, Table, number, page_of
from clbench.plugins.registry import built_in_methods
from clbench.protocol.registry import built_in_benchmarks
from clbench.results.ranking import Entry, Ranking, describe_settings
from clbench.results.schema import Result

_FOLDER = Path(__file__).parent / "papers"
_EXTRA_COLUMNS = {
    "Inc-Acc": ["inc_acc", "inc_spread"],
    "AUC-Acc": ["auc_acc"],
    "Learning": ["learning_acc"],
    "Forgetting": ["forgetting"],
}

_SPREAD = "Published accuracies are as printed, and ± is the paper's own spread over its runs."

Figure = dict[str, str]


_IMAGENET_1K = "ImageNet-1k, with labels"
_IMAGENET_21K = "ImageNet-21k, with labels"
_BOTH = "ImageNet-21k and then ImageNet-1k, with labels"
_PRETRAINED_ON = {
    "resnet18.a1_in1k": _IMAGENET_1K,
    "resnet50.a1_in1k": _IMAGENET_1K,
    "resnet50.tv_in1k": _IMAGENET_1K,
    "vit_base_patch16_224.augreg_in21k": _IMAGENET_21K,
    "vit_base_patch16_224.orig_in21k": _IMAGENET_21K,
    "google/vit-base-patch16-224-in21k": _IMAGENET_21K,
    "vit_base_patch16_224.augreg_in21k_ft_in1k": _BOTH,
    "google/vit-base-patch16-224": _BOTH,
    "facebook/dinov2-small": "142 million images without labels, ImageNet's among them",
    "clip-b16-openai": "unpublished pairs of images and texts from the web",
    "siglip-b16": "unpublished pairs of images and texts from the web",
}


@cache
def figures() -> list[Figure]:
    with (_FOLDER / "figures.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


@cache
def papers() -> dict[str, Any]:
    return read_toml(_FOLDER / "papers.toml")


def figures_of(benchmarks: Iterable[str]) -> list[Figure]:
    names = set(benchmarks)
    return [figure for figure in figures() if figure["benchmark"] in names]


def paper_on_other_weights(benchmarks: Iterable[str], backbone: str) -> str | None:
    """The paper that has figures for these benchmarks, if none of them is on this backbone."""
    found = figures_of(benchmarks)
    if not found or any(figure["backbone"] == backbone for figure in found):
        return None
    return str(papers()[found[0]["paper"]]["cite"])


def page(rankings: Sequence[Ranking]) -> dict[str, Any]:
    """Every figure, by its source, and before them those that have been measured too."""
    ours, sources = _measured(rankings), []
    for key, paper in papers().items():
        if found := [figure for figure in figures() if figure["paper"] == key]:
            table = figures_table(f"by-{key}", found, rankings)
            sources.append({"paper": paper, "table": table, "notes": notes(found)})
    both = [figure for figure in figures() if _setting(figure) in ours]
    return {
        "count": len(figures()),
        "measured": both and {"table": figures_table("and-measured", both, rankings), "notes": notes(both)},
        "sources": sources,
    }


def suite_table(name: str, benchmarks: Sequence[str], found: Sequence[Figure]) -> Table:
    """The main tables, without the ablations: those are on each benchmark's page."""
    main = [figure for figure in found if figure["table"] in ("", "1", "2")] or found
    lines: dict[tuple[str, ...], dict[str, Figure]] = defaultdict(dict)
    for figure in main:
        lines[figure["paper"], figure["row"], figure["backbone"]][figure["benchmark"]] = figure

    online = dict.fromkeys(figure["benchmark"] for figure in main if figure["auc_acc"])

    def row(line: Mapping[str, Figure]) -> dict[str, object]:
        first = next(iter(line.values()))
        printed = {key: _printed(figure["accuracy"], figure["spread"]) for key, figure in line.items()}
        return {
            "Row": first["row"],
            "Backbone": first["backbone"] or GAP,
            **dict.fromkeys(benchmarks),
            **printed,
            **{f"{key}, AUC-Acc": _printed(line[key]["auc_acc"] if key in line else "") for key in online},
            "Source": _source(list(line.values())),
            "Command": command(first, list(line)),
        }

    meanings = dict.fromkeys(benchmarks, "The accuracy on that benchmark.")
    meanings |= {f"{key}, AUC-Acc": "The mean of the tests along that benchmark's stream." for key in online}
    rows = map(row, lines.values())
    return Table.of(f"published-{name}", rows, caption=_citation(main), footnote=_SPREAD, meanings=meanings)


def figures_table(name: str, found: Sequence[Figure], rankings: Sequence[Ranking]) -> Table:
    """Each figure, beside the measured row that comes closest to its setting."""
    ours = _measured(rankings)
    extras = {title: keys for title, keys in _EXTRA_COLUMNS.items() if any(each[keys[0]] for each in found)}

    def row(figure: Figure) -> dict[str, object]:
        entry, line = ours.get(_setting(figure)), command(figure, [figure["benchmark"]])
        reasons = _differences(entry, figure) if entry else ["Not run." if line else "Not built in."]
        return {
            "Row": figure["row"],
            "Benchmark": Cell(figure["benchmark"], page=page_of("benchmark", figure["benchmark"])),
            "Backbone": figure["backbone"] or GAP,
            "Published": _printed(figure["accuracy"], figure["spread"]),
            "Measured": replace(number(entry.accuracy), page=method_page(entry.runs[0])) if entry else None,
            "Difference": number(entry.accuracy - float(figure["accuracy"]), sign="+") if entry else None,
            "Why they may differ": " ".join([*reasons, figure["note"]]).strip(),
            "Source": _source([figure]),
            "Command": line,
            **{f"Their {title}": _printed(*(figure[key] for key in keys)) for title, keys in extras.items()},
        }

    meanings = {f"Their {title}": "The source's other scores, where it gives them." for title in extras}
    rows = map(row, found)
    return Table.of(f"published-{name}", rows, caption=_citation(found), footnote=_SPREAD, meanings=meanings)


def command(figure: Figure, benchmarks: Sequence[str]) -> str | None:
    """The run that comes closest. Weights that were never released give way to the usual ones."""
    if figure["method"].partition("+")[0] not in built_in_methods():
        return None
    words = ["clbench", "run", "--method", figure["method"], "--benchmark", ",".join(benchmarks)]
    if " " not in figure["backbone"] and figure["backbone"] != built_in_benchmarks()[benchmarks[0]].backbone:
        words += ["--backbone", figure["backbone"]]
    for setting in filter(None, figure["settings"].split(", ")):
        words += ["--set", setting]
    if _overrides(figure):
        words += ["--override", _overrides(figure)]
    return shlex.join([*words, "--no-reference"])


def _citation(found: Sequence[Figure]) -> str:
    cited = (papers()[key] for key in dict.fromkeys(figure["paper"] for figure in found))
    return " ".join(f"From {paper['cite']}, “{paper['title']}”." for paper in cited)


def _source(found: Sequence[Figure]) -> str:
    paper, tables = papers()[found[0]["paper"]], sorted({figure["table"] for figure in found} - {""})
    places = [f"Table {table}" for table in tables] or [paper["read_in"]]
    source = ", ".join([paper["cite"], *places])
    return f"{source} (second-hand)" if any(figure["second_hand"] for figure in found) else source


def _measured(rankings: Sequence[Ranking]) -> dict[tuple[str, ...], Entry]:
    """Of the rows that fit one figure, that on its weights counts, then that with its settings."""
    entries = [entry for ranking in rankings for entry in ranking.rows]
    pairs = [(entry, figure) for entry in entries if (figure := _match(entry.runs[0]))]
    pairs.sort(key=lambda pair: (*_closeness(pair[0].runs[0], pair[1]), len(pair[0].seeds)))
    return {_setting(figure): entry for entry, figure in pairs}


def notes(found: Sequence[Figure]) -> list[str]:
    """How the papers' protocols differ from ours in general."""
    lines = []
    for figure in found:
        paper = papers()[figure["paper"]]
        own = [*paper.get("differences", []), paper.get("table_differences", {}).get(figure["table"])]
        lines += [f"{paper['cite']}: {line}" for line in own if line]
    return list(dict.fromkeys(lines))


def _setting(figure: Figure) -> tuple[str, ...]:
    return figure["benchmark"], figure["backbone"], figure["method"], figure["settings"], _overrides(figure)


def _overrides(figure: Figure) -> str:
    return papers()[figure["paper"]].get("overrides", "")


def _match(run: Result) -> Figure | None:
    """The closest figure. Other weights and settings are allowed, and `_differences` names them."""
    alike = [
        figure
        for figure in figures_of([run.benchmark])
        if run.built_in
        and not run.origin.superseded
        and figure["method"] == run.method
        and figure["settings"] in ("", describe_settings(run.changed_settings))
        and describe_settings(run.overrides) in ("", _overrides(figure))
        and figure["backbone"].endswith(".random") == run.backbone.endswith(".random")
    ]
    return max(alike, key=lambda figure: _closeness(run, figure), default=None)


def _closeness(run: Result, figure: Figure) -> tuple[bool, ...]:
    is_usual = figure["backbone"].endswith(("in1k", "supervised weights"))
    has_settings = figure["settings"] == describe_settings(run.changed_settings)
    has_protocol = _overrides(figure) == describe_settings(run.overrides)
    has_weights = figure["backbone"] == run.backbone
    return has_weights, has_settings, has_protocol, is_usual


def _differences(entry: Entry, figure: Figure) -> Iterable[str]:
    run, paper = entry.runs[0], papers()[figure["paper"]]
    if run.origin.beside_entries:
        yield "A local run."
    if run.backbone != figure["backbone"]:
        yield f"Other weights: {run.backbone}."
    if (settings := describe_settings(run.changed_settings | run.execution)) != figure["settings"]:
        yield f"Settings: {settings}."
    if _overrides(figure) and not run.overrides:
        yield f"Without {_overrides(figure)}."
    if (theirs := paper.get("seeds")) and len(entry.seeds) != theirs:
        yield f"Seeds: {len(entry.seeds)} here, {theirs} there."
    yield f"Computed in {run.environment.precision}."
    if remark := paper.get("method_differences", {}).get(run.method.partition("+")[0]):
        yield remark


def _printed(value: str, spread: str = "") -> Cell:
    numbers = {key: float(text) for key, text in (("", value), ("margin", spread)) if text}
    return Cell(f"{value} ± {spread}" if spread else value or GAP, numbers)


def pretraining_note(backbone: str, benchmarks: Iterable[str]) -> str:
    if not (data := _PRETRAINED_ON.get(backbone)):
        return ""
    known = built_in_benchmarks()
    seen = [name for name in benchmarks if name in known and _is_cut_from_imagenet(known[name].dataset)]
    if seen and "ImageNet" in data:
        return (
            f"Pre-trained on {data}. The images of {' and '.join(seen)} come from ImageNet too, so the "
            "scores there overstate what transfers to new data."
        )
    return f"Pre-trained on {data}. We have not searched that for these test images."


def _is_cut_from_imagenet(dataset: str) -> bool:
    return dataset == "imagenet" or dataset.startswith("tinyimagenet")
