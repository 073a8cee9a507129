"""Which of a run's processes is what, and the order in which Ray's are stopped.

Names only label processes that are known to be ours. They never choose one.
"""

import contextlib
import os
import re
from collections.abc import Mapping, Sequence

from nodectl.config import flags
from nodectl.core import text
from nodectl.core.order import Order
from nodectl.host import procfs
from nodectl.host.procfs import Process
from nodectl.host.wire import Message

VITAL = ("raylet", "gcs")
_PROGRAMS = {
    "raylet": "raylet",
    "gcs_server": "gcs",
    "monitor.py": "autoscaler",
    "log_monitor.py": "log-monitor",
    "dashboard.py": "dashboard",
    "ray.util.client.server": "client-server",
}
_AGENT_MARKS = ("ray::DashboardAgent", "ray::RuntimeEnvAgent", "/agent.py", "/agent/main.py")
_WORKER_MARKS = ("/default_worker.py", "/setup_worker.py")
_JOB_WATCHER = "while kill -s 0"


def component(process: Process) -> str | None:
    names = (os.path.basename(word) for word in procfs.argv(process)[:4])
    return next((_PROGRAMS[name] for name in names if name in _PROGRAMS), None)


def looks_like_ray(process: Process) -> bool:
    argv = procfs.argv(process)
    return argv[0].startswith("ray::") or bool(component(process) and "/ray/" in " ".join(argv[:4]))


def flag(process: Process, name: str) -> str | None:
    return flags.value(procfs.argv(process), name) or None


def log_files(process: Process) -> list[str]:
    paths = [flag(process, "--stdout_filepath"), flag(process, "--stderr_filepath")]
    for fd in (1, 2):  # Older releases redirect, and have no such flags.
        with contextlib.suppress(OSError):
            paths.append(os.readlink(f"/proc/{process.pid}/fd/{fd}"))
    return list(dict.fromkeys(path for path in paths if path and os.path.isfile(path)))


def roles(members: Sequence[Process], components: Mapping[str, Sequence[int]]) -> dict[int, str]:
    """`members` has parents first. `components` has the identities of what `ray start` began."""
    begun = {tuple(identity): role for role, identity in components.items()}
    found: dict[int, str] = {}
    titles: dict[int, str] = {}
    for process in members:
        titles[process.pid] = " ".join(procfs.argv(process)[:4])
        found[process.pid] = begun.get(process.identity) or _role(
            titles[process.pid], found.get(process.ppid), titles.get(process.ppid, "")
        )
    return found


def _role(title: str, parent: str | None, parent_title: str) -> str:
    if parent in ("raylet", None) and any(mark in title for mark in _AGENT_MARKS):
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


def work(members: Sequence[Process], role: Mapping[int, str], actors: set[int]) -> list[str]:
    """The tasks, actors and jobs at work here, in words."""
    found: dict[str, list[str]] = {"task": [], "actor": [], "job": []}
    for process in members:
        title = text.shorten(text.command_line(procfs.argv(process)), 60)
        if process.pid in actors:
            found["actor"].append(title.removeprefix("ray::"))
        elif role[process.pid] == "worker" and re.match(r"ray::(?!IDLE)", title):
            found["task"].append(title.removeprefix("ray::"))
        elif role[process.pid] == "driver" and role.get(process.ppid) != "driver":
            found["job"] += [] if _JOB_WATCHER in title else [title]
    return [
        f"{text.counted(len(titles), kind)} ({text.listing(list(dict.fromkeys(titles)), 3)})"
        for kind, titles in found.items()
        if titles
    ]


def waves(
    members: Sequence[Process],
    role: Mapping[int, str],
    order: Order,
    stuck: Sequence[str],
    joined: bool,
) -> list[Message]:
    """Workers and drivers; the raylet; the rest; the GCS.

    A raylet that gets SIGTERM kills its workers at once, so they go first and have nearly all
    of the time. The `stuck` roles are known not to exit, and are not waited for: a frozen raylet,
    or a raylet and an autoscaler without their GCS. Nor is an agent whose raylet was killed, or
    a GCS that other nodes are connected to.
    """
    spare = min((order.kill_at - order.term_at) / 5, 1.0)

    def wave(wanted: Sequence[str] | None, until: float, kill: bool = False) -> Message:
        chosen = [p.identity for p in members if role[p.pid] in wanted] if wanted else None
        return {"members": chosen, "until": until, "kill": kill}

    def brief(only: Sequence[str] | None, until: float, seconds: float) -> Message:
        return wave(only, until, kill=True) | {"within": seconds}

    workers = wave(("worker", "driver"), order.kill_at - spare, kill=True)
    if not joined:
        # Half-started components wait for each other, deaf to SIGTERM, and still spawn more.
        return [workers, brief(None, order.kill_at, 2.0), brief(None, order.kill_at, 1.0)]
    raylet_until = order.kill_at - spare / 2
    return [
        workers,
        brief(stuck, raylet_until, 1.0) if stuck else wave(("raylet",), raylet_until),
        brief(("agent",), raylet_until, 1.0),
        wave(None, order.kill_at - spare / 4),
        brief(("gcs",), order.kill_at, 2.0),
    ]
