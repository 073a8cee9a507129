"""The samples of each benchmark's latest run, kept so that one can be run again alone."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from measure import Sample


@dataclass
class Result:
    machine: str
    date: str
    rounds: int
    samples: dict[str, dict[str, list[float]]] = field(default_factory=dict)
    """By metric, then by contender."""

    def add(self, sample: Sample) -> None:
        values = self.samples.setdefault(sample.metric, {}).setdefault(sample.contender, [])
        values.append(float(f"{sample.value:.5g}"))


Results = dict[str, Result]


def load(path: Path) -> Results:
    stored = json.loads(path.read_text()) if path.exists() else {}
    return {name: Result(**fields) for name, fields in stored.items()}


def save(path: Path, results: Results) -> None:
    """A line for each benchmark, so that a diff shows which were run."""
    lines = (f"{json.dumps(name)}: {json.dumps(asdict(each))}" for name, each in results.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")
