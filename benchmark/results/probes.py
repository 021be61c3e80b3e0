"""Relative scores on probes, task by task and as the means of their groups."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from statistics import fmean

from clbench.protocol.registry import find_suite, suites
from clbench.results.identity import shared_overrides, suite_key
from clbench.results.ranking import Entry, describe_settings, local_mark, rank
from clbench.results.schema import Result

ALL = "All"
FROZEN = "frozen backbone: a different measurement from fine-tuning"


@dataclass(frozen=True)
class ProbeScores:
    """One backbone, probed one way."""

    tasks: Mapping[str, Entry]
    """By benchmark."""
    groups: Mapping[str, str]
    """The group of each benchmark that belongs to the set, whether it has run or not."""

    def relative(self, name: str) -> float | None:
        """Of a task, a group or all. A mean that lacks a task or a reference is a gap."""
        members = [task for task, group in self.groups.items() if name in (ALL, group.title())] or [name]
        scores = [self.tasks[task].relative if task in self.tasks else None for task in members]
        present = [score for score in scores if score is not None]
        return fmean(present) if len(present) == len(scores) else None


def group_names(groups: Mapping[str, str]) -> list[str]:
    return [ALL, *dict.fromkeys(group.title() for group in groups.values() if group)]


def measurement(run: Result) -> str:
    """A name that is equal for probes made the same way."""
    details = describe_settings(run.changed_settings | run.execution | shared_overrides(run))
    return run.method + (f" ({details})" if details else "") + ("" if run.trains_backbone else f", {FROZEN}")


def newest(entries: Iterable[Entry]) -> dict[str, Entry]:
    """For each benchmark. There are several only where its data or its recipe has changed."""
    by_time = sorted(entries, key=lambda entry: max(run.environment.finished_at for run in entry.runs))
    in_order = sorted(by_time, key=lambda entry: not entry.runs[0].origin.superseded)
    return {entry.runs[0].benchmark: entry for entry in in_order}


@dataclass(frozen=True)
class SuiteSummary:
    """The methods that probed one backbone on a suite."""

    suite: str
    backbone: str
    overrides: str
    custom: bool
    groups: Mapping[str, str]
    rows: Mapping[str, ProbeScores]
    scratch: Mapping[str, float]

    def shows(self, results: Iterable[Result]) -> bool:
        own = {run.id for row in self.rows.values() for entry in row.tasks.values() for run in entry.runs}
        return not own.isdisjoint(run.id for run in results)


def summarise_probe_suites(results: Iterable[Result]) -> list[SuiteSummary]:
    """Each backbone under the smallest suite that holds all the probes it has run."""
    by_backbone = defaultdict(list)
    for ranking in rank(results):
        run = ranking.example
        if run.kind == "probe" and ranking.entries:
            by_backbone[suite_key(run)].append(ranking)
    members = {name: {found.name: found.group for found in find_suite(name)} for name in suites()}
    summaries = []
    for rankings in by_backbone.values():
        run = rankings[0].example
        backbone, overrides = run.backbone, describe_settings(shared_overrides(run))
        names = {ranking.example.benchmark for ranking in rankings}
        fitting = [suite for suite, groups in members.items() if names & groups.keys()]
        if not fitting:
            continue
        suite = max(fitting, key=lambda suite: (len(names & members[suite].keys()), -len(members[suite])))
        rankings = [ranking for ranking in rankings if ranking.example.benchmark in members[suite]]
        entries = defaultdict(list)
        is_mixed = any(entry.runs[0].origin.entry for ranking in rankings for entry in ranking.entries)
        for entry in (entry for ranking in rankings for entry in ranking.entries):
            # A ranking marks local rows only where it has verified ones itself.
            label = entry.label.replace(" [local]", "") + local_mark(entry.runs[0]) * is_mixed
            entries[label + ("" if entry.runs[0].trains_backbone else f", {FROZEN}")].append(entry)
        rows = {label: ProbeScores(newest(found), members[suite]) for label, found in sorted(entries.items())}
        scratch = {r.example.benchmark: r.reference.accuracy for r in rankings if r.reference}
        custom = any(ranking.example.custom for ranking in rankings)
        summaries.append(SuiteSummary(suite, backbone, overrides, custom, members[suite], rows, scratch))
    return summaries
