"""Short descriptions that both `doctor`'s findings and the command's output use."""

import os

from nodectl.core import text
from nodectl.lifecycle.answers import NamedProcess, Owner, Status


def state(status: Status) -> str:
    """The state of a running node, in a word or two."""
    if status["stopping"]:
        return "stopping"
    return "not ready" if not status["ready"] else "degraded" if status["degraded"] else "ready"


def endpoints(status: Status) -> str:
    """Where the node serves its health."""
    http, grpc = status["endpoints"]["http"], status["endpoints"]["grpc"]
    return " · ".join(filter(None, [http and f"http://{http}/readyz", grpc and f"gRPC {grpc}"]))


def command(line: str) -> str:
    """A command line without the folders of its program and its script."""
    words = line.split(" ")
    words[:3] = [
        os.path.basename(word)
        if word.startswith("/") and (not index or word.endswith(".py"))
        else word
        for index, word in enumerate(words[:3])
    ]
    return " ".join(words)


def owner(one: Owner | None) -> str:
    """The actor or task that a process came from and its job, as far as they are known."""
    if not one:
        return ""
    work = f"actor {one['actor']}" if one["actor"] else one["task"] and f"task {one['task']}"
    return " of ".join(filter(None, [work, one["job"] and f"job {one['job']}"]))


def process(one: NamedProcess) -> str:
    """A process's PID and the beginning of its command line."""
    return f"pid {one['pid']}, {text.shorten(command(one['command']), 60)}"
