"""The kinds of event in the history. `docs/alerts.md` explains each."""

from typing import Literal

EventKind = Literal[
    "node",
    "request",
    "refused",
    "waiting",
    "start",
    "ready",
    "unready",
    "evidence",
    "drain",
    "signal",
    "exit",
    "survivor",
    "backoff",
    "failed",
    "component",
    "healed",
    "worker",
    "job",
    "orphan",
    "disk",
    "pruned",
    "preemption",
    "notice",
    "warning",
    "stopped",
]
