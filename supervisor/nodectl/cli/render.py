"""Turns the daemon's answers into lines of text, and prints them."""

import datetime
import json
import os
import sys
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import TYPE_CHECKING

import click

from nodectl.core import text
from nodectl.core.answers import (
    Ending,
    NamedProcess,
    Owner,
    Process,
    RayStatus,
    Report,
    Result,
    Service,
    Status,
    StuckProcess,
)
from nodectl.linux import systemd

if TYPE_CHECKING:
    from nodectl.store.history import Event


def say(*lines: str) -> None:
    """Print to standard output."""
    if lines:
        click.echo("\n".join(lines), color=None if wants_colour() else False)


def complain_if(message: str | None) -> None:
    if message:
        complain(message)


def complain(message: str, priority: int = systemd.WARNING) -> None:
    """Print to standard error. `priority` is the log level if that is systemd's journal."""
    click.echo(f"{systemd.priority_prefix(priority)}nodectl: {message}", err=True)


def say_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))


def wants_colour() -> bool:
    return not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def terminal_width() -> int | None:
    return os.get_terminal_size().columns if sys.stdout.isatty() else None


def table(rows: Iterable[Sequence[str]], right: Collection[int] = ()) -> list[str]:
    """Align rows in columns, to the right for the indexes in `right`. Empty columns are dropped."""
    rows = list(rows)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            cell.rjust(width) if index in right else cell.ljust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
            if width
        ).rstrip()
        for row in rows
    ]


def clock(moment: float) -> str:
    """The local date and time, with milliseconds."""
    return datetime.datetime.fromtimestamp(moment).isoformat(" ", "milliseconds")


def headline(status: Status) -> str:
    """The first line of `status` and `top`."""
    word = node_state(status)
    colour = {"ready": "green", "not ready": "red"}.get(word, "yellow")
    up = text.duration(round(status["seconds"]))
    state = click.style(word.upper(), fg=colour, bold=True)
    return f"{status['name']}  {state}  up {up}  containment: {status['containment']}"


def deadline(service: Service) -> str:
    """What happens to a service next and when, or "" if it has no timer."""
    if service["seconds_left"] is None or service["state"] == "killing":
        return ""
    next_steps = {"backoff": "restart", "terminating": "SIGKILL", "cleaning": "SIGKILL"}
    what = next_steps.get(service["state"], "signal")
    return f"{what} in {text.duration(service['seconds_left'])}"


def detail(service: Service) -> str:
    """What a service waits for or what is wrong with it, and its deadline."""
    return "; ".join(filter(None, [service["detail"], deadline(service)]))


def status(status: Status) -> list[str]:
    rows = []
    for service in status["services"]:
        words = [detail(service)]
        if service["restarts"]:
            words.append(text.counted(service["restarts"], "restart"))
        if service["dropped_bytes"]:
            words.append(f"{text.size(service['dropped_bytes'])} of output dropped")
        pid = f"pid {service['pid']}" if service["pid"] else ""
        since = text.duration(round(service["seconds"]))
        rows.append([service["name"], service["state"], since, pid, "; ".join(filter(None, words))])
    lines = [headline(status), *table(rows, right=[2])]
    footer = [["health:", endpoints(status)]]
    if (ray := status["ray"]) and ray.get("checks"):
        footer.insert(0, ["ray:", ray_line(ray)])
    if ray and (dashboard := ray.get("dashboard")):
        url = dashboard if "://" in dashboard else f"http://{dashboard}"
        footer.append(["dashboard:", url if ray.get("head") else f"{url} (on the head)"])
    if ray and (session := ray.get("session_dir")):
        footer.append(["session:", text.printable(session)])
    if ray and (flags := ray.get("flags")):
        footer.append(["flags:", flags])
    if ray and (tables := ray.get("tables")):
        footer.append(["durable:", text.printable(tables)])
    if ray and (place := ray.get("store_on_disk")):
        why = "/dev/shm is too small for it (see `nodectl doctor`)"
        footer.append(["store:", text.printable(f"on disk in {place}, which is slow: {why}")])
    if status["stopping"]:
        footer.append(["stop:", status["reasons"][0]])
    footer += [["degraded:", warning] for warning in status["warnings"]]
    if changed := status.get("changed_files"):
        footer.append(["config:", unapplied(changed)])
    return [*lines, "", *table(footer)]


def unapplied(files: Sequence[str]) -> str:
    """The warning that files of the config have changed since they were read."""
    have = "have" if files[1:] else "has"
    advice = "the old settings hold until `nodectl reload`"
    return text.printable(f"{text.listing(files, 3)} {have} changed; {advice}")


def ray_line(ray: RayStatus) -> str:
    """Ray's role and health checks. Only for a status that has `checks`."""
    role = "head" if ray["head"] else "joined" if ray["joined"] else "NOT joined to"
    words = [f"{role} {ray['address']}"]
    for name, check in ray["checks"].items():
        words.append(f"{name} {'ok' if check['ok'] else 'FAILING'}")
        if name == "plasma" and (store := ray["store"]):
            words[-1] += f" ({text.size(store['used'])} of {text.size(store['capacity'])})"
    return " · ".join(words)


def tree(processes: Sequence[Process]) -> list[str]:
    """The branch to draw before each process. Parents must come before their children."""
    last_child = {process["ppid"]: process["pid"] for process in processes}
    indents: dict[int, str] = {}
    branches = []
    for process in processes:
        indent = indents.get(process["ppid"])
        last = last_child[process["ppid"]] == process["pid"]
        branches.append("" if indent is None else indent + ("└─ " if last else "├─ "))
        indents[process["pid"]] = "" if indent is None else indent + ("   " if last else "│  ")
    return branches


_RAYS_HELPERS = ("dashboard", "agent", "autoscaler", "log-monitor", "client-server", "driver")
_DISPENSABLE = ("PGID", "THR", "AGE", "SERVICE", "OWNER", "CPU")
"""The columns that `ps` drops, in this order, to make room for the command."""
_ROOM_FOR_COMMAND = 24


def is_work(process: Process) -> bool:
    """Whether a process is the user's, and not an idle worker or a part of Ray or of nodectl."""
    if process["service"] != "ray":
        return process["service"] is not None and process["role"] != "keeper"
    if process["role"] in ("worker", "driver"):
        # A submitted job's JobSupervisor actor, and the loop that watches it, are Ray's own.
        is_rays = (its := process.get("owner")) and its["actor"] == "JobSupervisor"
        return not (is_rays or process["command"].startswith("ray::IDLE"))
    return process["role"] in ("subprocess", "orphan", "hook")


def folded(processes: Sequence[Process]) -> list[Process]:
    """The user's work first, then Ray's core, and one row each for idle workers and helpers."""
    rays = [
        process for process in processes if process["service"] == "ray" and not is_work(process)
    ]
    idle = [process for process in rays if process["command"].startswith("ray::IDLE")]
    helpers = [p for p in rays if p["role"] in ("worker", *_RAYS_HELPERS) and p not in idle]
    rest = [process for process in rays if process not in idle and process not in helpers]

    def one_row(some: list[Process], role: str, words: str) -> list[Process]:
        if not some:
            return []
        summed = some[0].copy()
        summed.update({"pid": 0, "ppid": -1, "role": role, "command": words, "owner": None})
        summed["threads"] = sum(process["threads"] for process in some)
        summed["cpu_percent"] = sum(process["cpu_percent"] for process in some)
        summed["memory_bytes"] = sum(process["memory_bytes"] for process in some)
        summed["devices"] = {k: v for one in some for k, v in one.get("devices", {}).items()}
        summed["state"] = "".join(sorted({process["state"] for process in some}))
        return [summed]

    roles = ", ".join(sorted({process["role"] for process in helpers} - {"driver", "worker"}))
    return [
        *(process for process in processes if process["service"] != "ray" or is_work(process)),
        *rest,
        *one_row(idle, "worker", f"({len(idle)} idle)"),
        *one_row(helpers, "helpers", f"({len(helpers)} of Ray's own: {roles})"),
    ]


def ps(processes: Sequence[Process], width: int) -> list[str]:
    """The table of `ps`. On a narrow screen, columns are dropped to make room for the command."""
    columns: dict[str, Callable[[Process], str]] = {
        "SERVICE": lambda p: p["service"] or "-",
        "PID": lambda p: str(p["pid"] or "-"),
        "PGID": lambda p: str(p["pgid"]) if p["pid"] else "-",
        "ROLE": lambda p: "raylet+plasma" if p["role"] == "raylet" else p["role"],
        "S": lambda p: p["state"],
        "THR": lambda p: str(p["threads"]),
        "CPU": lambda p: f"{p['cpu_percent']:.0f}%",
        "MEMORY": lambda p: text.size(p["memory_bytes"]),
        "AGE": lambda p: text.duration(round(p.get("seconds", 0))) if p["pid"] else "-",
        "GPU": lambda p: accelerators([p]),
        "OWNER": owner,
    }
    cells = {name: [name, *map(cell, processes)] for name, cell in columns.items()}
    cells = {name: column for name, column in cells.items() if any(column[1:]) or not processes}
    for name in _DISPENSABLE:
        if sum(max(map(len, column)) + 2 for column in cells.values()) + _ROOM_FOR_COMMAND > width:
            if name == "OWNER" and name in cells:  # `logs --job` needs the id.
                jobs = ((its := p.get("owner")) and its["job"] for p in processes)
                cells[name] = ["JOB", *(job or "" for job in jobs)]
            else:
                cells.pop(name, None)
    commands = (a + command(p["command"]) for a, p in zip(tree(processes), processes, strict=True))
    right = [
        i for i, name in enumerate(cells) if name in ("PID", "PGID", "THR", "CPU", "MEMORY", "AGE")
    ]
    rows = zip(*cells.values(), ["COMMAND", *commands], strict=True)
    return [text.shorten(line, width) for line in table(rows, right)]


def owner(process: Process) -> str:
    words = owner_name(process.get("owner"))
    return f"{words} (ended)" if words and process.get("abandoned") else words


def accelerators(processes: Sequence[Process]) -> str:
    """Name the two devices on which these processes use the most memory, and count the rest."""
    used: dict[str, int] = {}
    for process in processes:
        for name, size in process.get("devices", {}).items():
            used[name] = used.get(name, 0) + (size or 0)
    names = sorted(used, key=lambda name: (-used[name], name))
    return text.listing([f"{n} {text.size(used[n])}" if used[n] else n for n in names], 2)


def stuck(one: StuckProcess) -> str:
    """A process with its state and wait channel."""
    where = f" in {one['wchan']}" if one["wchan"] else ""
    return f"{process(one)}: state {one['state']}{where}"


def stacks(
    processes: Sequence[StuckProcess], prefix: str = "", most: int | None = None
) -> list[str]:
    """Where processes are waiting. Those that are at the same place are shown together."""
    groups: dict[object, list[StuckProcess]] = {}
    for one in processes:
        place = [s["frames"] for s in one.get("stacks", ())] or [[one["command"], _waits(one)]]
        groups.setdefault(repr([place, one.get("signal"), one.get("missing")]), []).append(one)
    lines = []
    for first, *same in [*groups.values()][:most]:
        lines.append(f"{prefix}{process(first)}; threads: {_waits(first)}")
        if same:
            lines.append(f"  the same in {text.listing([process(one) for one in same], 3)}")
        lines += [f"  {first['signal']}"] if "signal" in first else []
        for stack in first.get("stacks", ()):
            gil = ", holding the GIL" if stack["holds_gil"] else ""
            lines.append(f"  {text.listing(stack['threads'], 3)}{gil}:")
            lines += [f"    {frame}" for frame in stack["frames"]]
        if "missing" in first and "stacks" not in first:
            lines.append(f"  no Python stack: {first['missing']}")
    if most and len(groups) > most:
        lines.append(f"and {len(groups) - most} more, in `why --json`")
    return lines


def _waits(one: StuckProcess) -> str:
    states = [f"{t['state']} {t['wchan'] or ''}".strip() for t in one["threads"]]
    return ", ".join(f"{states.count(state)} {state}" for state in dict.fromkeys(states))


def ladder(report: Ending) -> str:
    """The steps that it took to stop one run, with their times."""
    steps, words = report["steps"], []
    if "draining" in steps:
        took = text.duration(steps["draining"])
        fault = report["drain_fault"]
        words.append(f"{fault} after {took}" if fault else f"drained in {took}")
    if report["terminated"]:
        count = f" {report['terminated']}" if report["terminated"] > 1 else ""
        took = text.duration(steps.get("terminating", 0))
        alone = report["terminated"] <= report["killed_count"] == 1
        words.append(
            f"ignored its stop signal for {took}" if alone else f"terminated{count} in {took}"
        )
    if report["killed_count"]:
        named = [process(one) for one in report["killed"]]
        more = f"; and {len(named) - 8} more, in `why --json`" if len(named) > 8 else ""
        words.append(f"killed {report['killed_count']} ({'; '.join(named[:8])}{more})")
    return " · ".join([*(words or [report["exit"]["cause"]]), *aftermath(report)])


def aftermath(report: Ending) -> list[str]:
    """What went wrong after a run's last process was gone."""
    words = [report["hook_fault"]] if "hook_fault" in report else []
    if left := report.get("left_in_shm"):
        words.append(f"left {text.listing(left)}")
    return words


def stop_report(reports: Sequence[Report]) -> list[str]:
    """A row for each stopped run, and one for each process that survived."""
    rows = []
    for report in reports:
        rows.append([report["service"], ladder(report)])
        rows += [["", f"SURVIVED {stuck(one)}"] for one in report["survivors"]]
        rows += [["", f"NOT PROVED: {report['unproved']}"]] if report["unproved"] else []
    return table(rows)


def failure(report: Report, most: int = 10) -> list[str]:
    """Why a run did not become ready, and at most `most` of its last lines of output."""
    cause = report["exit"]["cause"]
    if report["exit"]["kind"] == "finished":
        cause += ' before it was ready (if it is meant to, set type = "oneshot")'
    return [f"{report['service']}: {cause}", *quoted(report["output"][-most:])]


def conclude(result: Result) -> int:
    """Print what went wrong with an operation, if anything, and return its exit code."""
    if changed := result.get("changed_files"):
        complain(unapplied(changed))
    if result["code"]:
        for report in result.get("failures", [])[:3]:
            click.echo("\n".join(failure(report)), err=True)
        for fault in [*result.get("faults", []), *result["message"].splitlines()]:
            complain(fault)
    return result["code"]


def quoted(lines: Iterable[str]) -> list[str]:
    """Lines of a service's output, marked as such and safe for a terminal."""
    return [f"  | {text.printable(line)}" for line in lines]


def event(one: "Event", width: int = 0) -> str:
    """One line of the history, with the service's name padded to `width`."""
    service = (one.service or "-").ljust(width)
    return text.printable(f"{clock(one.time)}  {service}  {one.message}")


def node_state(status: Status) -> str:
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


def owner_name(one: Owner | None) -> str:
    """The actor or task that a process came from and its job, as far as they are known."""
    if not one:
        return ""
    work = f"actor {one['actor']}" if one["actor"] else one["task"] and f"task {one['task']}"
    return " of ".join(filter(None, [work, one["job"] and f"job {one['job']}"]))


def process(one: NamedProcess) -> str:
    """A process's PID and the beginning of its command line."""
    return f"pid {one['pid']}, {text.shorten(command(one['command']), 60)}"
