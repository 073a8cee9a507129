"""Gives each of Ray's processes its role, such as "raylet" or "worker".

Command lines only label processes already known to be ours. They never decide which are ours.
"""

from collections.abc import Mapping, Sequence

from nodectl.core import text
from nodectl.core.records import Component
from nodectl.core.run import Member

_PROGRAMS = {
    "raylet": "raylet",
    "gcs_server": "gcs",
    "monitor.py": "autoscaler",
    "log_monitor.py": "log-monitor",
    "dashboard.py": "dashboard",
    "ray.util.client.server": "client-server",
}
_AGENTS = {
    "ray::DashboardAgent": "dashboard-agent",
    "/agent.py": "dashboard-agent",
    "ray::RuntimeEnvAgent": "runtime-env-agent",
    "/agent/main.py": "runtime-env-agent",
}
_WORKER_MARKS = ("/default_worker.py", "/setup_worker.py")
_JOB_WATCHER = "while kill -s 0"
_SSH_MASTER = "ssh: /tmp/ray_ssh_"


def component(argv: Sequence[str]) -> str | None:
    """Return the role of a program that `ray start` launches, or None for any other."""
    names = (word.rpartition("/")[2] for word in argv[:4])
    return next((_PROGRAMS[name] for name in names if name in _PROGRAMS), None)


def components(members: Sequence[Member]) -> dict[str, Member]:
    """Return the oldest process of each component, by role. Its forks have the same argv."""
    found: dict[str, Member] = {}
    for process in sorted(members, key=lambda process: process.started):
        if role := component(process.argv):
            found.setdefault(role, process)
    return found


def unidentified(members: Sequence[Member], known: Mapping[str, Component]) -> list[Member]:
    """Return the processes that may be components, but whose command cannot be read just now."""
    pids, identities = {p.pid for p in members}, {c.identity for c in known.values()}
    return [p for p in members if not (p.readable or p.ppid in pids or p.identity in identities)]


def agent(argv: Sequence[str]) -> str | None:
    """Return which of the raylet's two agents this is, if either."""
    title = " ".join(argv[:4])
    return next((name for mark, name in _AGENTS.items() if mark in title), None)


def is_daemon(argv: Sequence[str]) -> bool:
    """Return whether this is a program of Ray's own that `ray start` leaves running."""
    role = component(argv)
    return role == "client-server" or bool(role and "/ray/" in " ".join(argv[:4]))


def is_detached_helper(argv: Sequence[str]) -> bool:
    """Return whether this is a process that Ray means to outlive its parent.

    One is the loop that ends a job whose supervisor has died. The other is the shared SSH
    connection through which the autoscaler sets up a node.
    """
    return any(word.startswith((_JOB_WATCHER, _SSH_MASTER)) for word in argv[:3])


def is_job_watcher(argv: Sequence[str]) -> bool:
    """Return whether this is the loop that kills a job's driver once its supervisor is gone."""
    return any(word.startswith(_JOB_WATCHER) for word in argv[:3])


def looks_like_ray(argv: Sequence[str]) -> bool:
    return argv[0].startswith("ray::") or bool(component(argv) and "/ray/" in " ".join(argv[:4]))


def assign(members: Sequence[Member], known: Mapping[str, tuple[int, int]]) -> dict[int, str]:
    """Return the role of each PID. `members` has parents first, and `known` the components."""
    begun = {identity: role for role, identity in known.items()}
    found: dict[int, str] = {}
    titles: dict[int, str] = {}
    for process in members:
        titles[process.pid] = " ".join(process.argv[:4])
        found[process.pid] = begun.get(process.identity) or _role(
            titles[process.pid], found.get(process.ppid), titles.get(process.ppid, "")
        )
    return found


def _role(title: str, parent: str | None, parent_title: str) -> str:
    if parent in ("raylet", None) and agent([title]):
        return "agent"
    if parent == "raylet" or title.startswith("ray::") or any(m in title for m in _WORKER_MARKS):
        return "worker"
    if parent in ("driver", "client-server") or (
        parent == "worker" and "JobSupervisor" in parent_title
    ):
        return "driver"
    if parent in ("worker", "subprocess"):
        return "subprocess"
    return parent or "orphan"


def describe(
    members: Sequence[Member], role: Mapping[int, str], kinds: Mapping[int, str]
) -> list[str]:
    """Describe the tasks, actors and jobs here. `kinds` maps worker PIDs to "task" or "actor"."""
    found: dict[str, list[str]] = {"task": [], "actor": [], "job": []}
    for process in members:
        title = text.shorten(text.command_line(process.argv), 60)
        if process.pid in kinds:
            found[kinds[process.pid]].append(title.removeprefix("ray::"))
        elif role[process.pid] == "driver" and role.get(process.ppid) != "driver":
            found["job"] += [] if is_job_watcher(process.argv) else [title]
    return [
        f"{text.counted(len(titles), kind)} ({text.listing(list(dict.fromkeys(titles)), 3)})"
        for kind, titles in found.items()
        if titles
    ]
