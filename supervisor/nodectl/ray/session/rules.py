"""Parses the log names of Ray's workers and jobs, and notes such as `:task_name:` in the logs."""

import re
from typing import NamedTuple

from nodectl.core import text
from nodectl.core.records import Owner

_OUTPUT = re.compile(
    r".*/(?:io_)?worker-([0-9a-f]{56})-(?:([0-9a-f]{8})-)?([0-9]+)(?=\.(?:out|err))"
)
_JOB = re.compile(r".*/job-driver-(.+)\.log")
_NOTE = re.compile(r"^:(job_id|actor_name|task_name|task_attempt_\w+):(.*)\n?", re.MULTILINE)


class Output(NamedTuple):
    """The pair of files that are a worker's standard output and error."""

    stem: str
    """Their path without `.out` or `.err`."""
    worker_id: str
    pid: int
    job_id: str | None


def output(path: str) -> Output | None:
    found = _OUTPUT.match(path)
    return Output(found[0], found[1], int(found[3]), found[2]) if found else None


def submission(path: str) -> str | None:
    """Return the id of the submitted job that has this file as its output."""
    found = _JOB.match(path)
    return found[1] if found else None


def name(word: str | None) -> str | None:
    """Make a name that a user chose safe to show."""
    return text.shorten(text.mask(text.printable(word[:1000])), 100) if word else None


def job_id(word: str | None) -> str | None:
    """Return the word if it is the id of a job. A worker that has no job yet shows `ffffffff`."""
    return word if re.fullmatch("[0-9a-f]{8}", word or "") and word != "ffffffff" else None


def owner(files: Output, content: str) -> Owner:
    """Return what a worker is, or last was, working for. `content` is from one of its files."""
    notes = dict(_NOTE.findall(content))
    job = job_id(files.job_id) or job_id(notes.get("job_id"))
    actor = name(notes.get("actor_name"))
    return Owner(job, job, actor, None if actor else name(notes.get("task_name")), files.pid)


def is_note(line: str) -> bool:
    """Return whether a line is one of Ray's notes, which Ray also hides from a worker's output."""
    return bool(_NOTE.match(line))


def without_notes(content: str) -> str:
    return _NOTE.sub("", content)
