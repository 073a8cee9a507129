"""Every ratio against its target, on one axis."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from results import Results
from targets import findings

_COLOURS = {"met": "#2a78b5", "missed": "#d1492e"}
_STYLE = {
    "font.size": 9,
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans"],
    "svg.fonttype": "none",  # Text and not outlines, for a small file.
    "svg.hashsalt": "nodectl",  # The same figures give the same file.
}
_LONGEST = 2.0
"""A longer bar is cut off, so that one bad miss does not flatten the rest."""


def draw(path: Path, results: Results) -> None:
    judged = [finding for finding in findings(results) if finding.used is not None]
    if not judged:
        return
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(9, 1.1 + 0.27 * len(judged)), layout="constrained")
        axes = figure.subplots()
        for place, finding in enumerate(judged):
            axes.barh(place, finding.used, height=0.62, color=_COLOURS[finding.verdict])
            score = finding.ratio or finding.row.unit(finding.score)
            axes.annotate(
                f"{finding.verdict}: {score}, target {finding.target}",
                (1.02, place),
                xycoords=axes.get_yaxis_transform(),
                va="center",
                color=_COLOURS["missed"] if finding.verdict == "missed" else "#333333",
            )
        axes.axvline(1, color="#333333", linewidth=1)
        axes.set_yticks(range(len(judged)), [finding.row.work for finding in judged])
        axes.set_xticks([0, 0.5, 1, 1.5, _LONGEST], ["0", "0.5", "target", "1.5", "2 or more"])
        axes.set(xlim=(0, _LONGEST), ylim=(len(judged) - 0.4, -0.6))
        axes.set_xlabel("Cost, as a share of what the target allows (shorter is better)")
        axes.tick_params(axis="y", length=0)
        axes.spines[["top", "right", "left"]].set_visible(False)
        figure.suptitle("nodectl against its targets", fontweight="bold")
        figure.savefig(path, metadata={"Date": None, "Creator": None})
