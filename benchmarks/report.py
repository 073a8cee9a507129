"""The results as Markdown, and their place in the page."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import median

from leaks import Outcome
from results import Results
from targets import Finding, findings, seconds

_CELLS = {
    Outcome.GONE: "gone",
    Outcome.LATE: "late",
    Outcome.LEFT: "**left**",
    Outcome.FAILED: "**failed**",
}
_CASES = {
    "training": ("A worker is stopped under Tune and Train", "of 2 runs", "both have ended"),
    "raylet_crash": ("The head's raylet is killed", "of 3 things", "a new job runs"),
    "serve_head": ("A one-node Serve cluster is stopped under load", "requests", "it has stopped"),
    "serve_worker": ("A worker with a Serve proxy is stopped", "requests", "it has stopped"),
    "after_data": ("A head is stopped after a Data job", "", "it has stopped"),
}
"""For each of `ray_cases.CASES`: its title, what can be lost, and what ends its time."""


def sections(results: Results) -> dict[str, str]:
    return {
        "table": _figures(results),
        "work": _work(results),
        "leaks": _leaks(results),
        "machine": _machine(results),
    }


def publish(page: Path, results: Results) -> None:
    """Replace what stands between `<!-- NAME -->` and `<!-- /NAME -->`, for each section."""
    text = page.read_text()
    for name, body in sections(results).items():
        found = re.search(f"<!-- {name} -->\n(.*)<!-- /{name} -->", text, re.DOTALL)
        if not found:
            raise SystemExit(
                f"{page}: the markers <!-- {name} --> and <!-- /{name} --> are missing"
            )
        text = f"{text[: found.start(1)]}{body}\n{text[found.end(1) :]}"
    page.write_text(text)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [[cell.replace("|", r"\|") for cell in row] for row in (header, *rows)]
    lines.insert(1, ["---"] * len(header))
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _figures(results: Results) -> str:
    header = ["Work", "nodectl (range)", "Against", "Ratio", "Target", "Result", "Others"]
    rows = [_cells(finding) for finding in findings(results)]
    return _table(header, rows) if rows else ""


def beside(ours: Results, theirs: Results) -> str:
    """Compare two installations of nodectl, row by row."""
    other, rows = {f.row: f.median(f.row.subject) for f in findings(theirs)}, []
    for finding in findings(ours):
        row, median = finding.row, finding.median(finding.row.subject)
        if other.get(row):
            rows.append(
                [row.work, row.unit(median), row.unit(other[row]), f"{median / other[row]:.2f}"]
            )
    return _table(["Work", "This nodectl", "The other", "Ratio"], rows)


def _cells(finding: Finding) -> list[str]:
    row = finding.row

    def named(contender: str) -> str:
        return f"{contender} {row.unit(finding.median(contender))}"

    ours = finding.samples[row.subject]
    spread = f" ({row.unit(min(ours))} to {row.unit(max(ours))})" if len(ours) > 1 else ""
    others = sorted(finding.samples.keys() - {row.subject, row.peer})
    return [
        row.work,
        row.unit(finding.median(row.subject)) + spread,
        named(row.peer) if row.peer else "",
        finding.ratio,
        finding.target,
        "**missed**" if finding.verdict == "missed" else finding.verdict,
        ", ".join(map(named, others)),
    ]


def _work(results: Results) -> str:
    if "work" not in results:
        return ""
    samples, names = results["work"].samples, ("nodectl", "plain Ray")

    def row(case: str, title: str, unit: str, until: str) -> list[str]:
        lost, times = samples[f"{case} lost"], samples.get(f"{case} seconds", {})
        return [
            title,
            *(f"{max(lost[name]):.0f} {unit}" if unit else "" for name in names),
            until,
            *(seconds(median(times[name])) if name in times else "never" for name in names),
        ]

    header = ["Case", *(f"Lost: {name}" for name in names), "Time until", *names]
    return _table(header, [row(case, *words) for case, words in _CASES.items()])


def _leaks(results: Results) -> str:
    if "leaks" not in results:
        return ""
    matrix = {
        workload: {name: Outcome(max(values)) for name, values in outcomes.items()}
        for workload, outcomes in results["leaks"].samples.items()
    }
    names = list(next(iter(matrix.values())))
    rows = [[f"`{key}`", *(_CELLS[row[name]] for name in names)] for key, row in matrix.items()]
    gone = (sum(row[name] is Outcome.GONE for row in matrix.values()) for name in names)
    total = ["Gone", *(f"{count} of {len(matrix)}" for count in gone)]
    return _table(["Workload", *names], [*rows, total])


def _machine(results: Results) -> str:
    """One paragraph after a whole run, and one more for what was run again in other conditions."""
    runs: dict[tuple[str, int, str], list[str]] = {}
    for name, result in results.items():
        runs.setdefault((result.date, result.rounds, result.machine), []).append(f"`{name}`")
    return "\n\n".join(
        f"Measured{'' if len(runs) == 1 else ' ' + ', '.join(names)} on {date},"
        f" in {rounds} round{'s' * (rounds != 1)}: {machine}."
        for (date, rounds, machine), names in runs.items()
    )
