"""Turns the daemon's answers into lines of text, and prints them."""

import json
import os
import sys
import time
from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING

import click

from nodectl.core import text
from nodectl.host import journald
from nodectl.lifecycle import describe
from nodectl.lifecycle.answers import (
    Ending,
    Process,
    RayStatus,
    Report,
    Result,
    Service,
    Status,
    StuckProcess,
)

if TYPE_CHECKING:
    from nodectl.store.history import Event


def say(*lines: str) -> None:
    """Print to standard output."""
    if lines:
        click.echo("\n".join(lines), color=None if wants_colour() else False)


def complain(message: str, priority: int = journald.WARNING) -> None:
    """Print to standard error. `priority` counts if that is systemd's journal."""
    click.echo(f"{journald.prefix(priority)}nodectl: {message}", err=True)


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
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(moment)) + f"{moment % 1:.3f}"[1:]


def headline(status: Status) -> str:
    """The first line of `status` and `top`."""
    word = describe.state(status)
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
    footer = [["health:", describe.endpoints(status)]]
    if (ray := status["ray"]) and ray.get("checks"):
        footer.insert(0, ["ray:", ray_line(ray)])
    if ray and (dashboard := ray.get("dashboard")):
        url = dashboard if "://" in dashboard else f"http://{dashboard}"
        footer.append(["dashboard:", url if ray.get("head") else f"{url} (on the head)"])
    if ray and (session := ray.get("session_dir")):
        footer.append(["session:", text.printable(session)])
    if status["stopping"]:
        footer.append(["stop:", status["reasons"][0]])
    footer += [["degraded:", warning] for warning in status["warnings"]]
    if changed := status.get("changed_files"):
        footer.append(["config:", unapplied(changed)])
    return [*lines, "", *table(footer)]


def unapplied(files: Sequence[str]) -> str:
    """Says that files of the config have changed since they were read."""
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


def ps(processes: Sequence[Process]) -> list[str]:
    headings = "SERVICE PID PGID ROLE THR CPU MEMORY AGE GPU OWNER COMMAND"
    rows = [headings.split()]
    for process, branch in zip(processes, tree(processes), strict=True):
        rows.append(
            [
                process["service"] or "-",
                str(process["pid"]),
                str(process["pgid"]),
                "raylet+plasma" if process["role"] == "raylet" else process["role"],
                str(process["threads"]),
                f"{process['cpu_percent']:.0f}%",
                text.size(process["memory_bytes"]),
                text.duration(round(process["seconds"])) if "seconds" in process else "",
                accelerators([process]),
                owner(process),
                branch + describe.command(process["command"]),
            ]
        )
    if not accelerators(processes):
        rows[0][rows[0].index("GPU")] = ""
    if not any(map(owner, processes)):
        rows[0][rows[0].index("OWNER")] = ""
    return table(rows, right=[1, 2, 4, 5, 6, 7])


def owner(process: Process) -> str:
    words = describe.owner(process.get("owner"))
    return f"{words} (ended)" if words and process.get("abandoned") else words


def accelerators(processes: Sequence[Process]) -> str:
    """The devices that these processes hold, those with the most memory in use first."""
    used: dict[str, int] = {}
    for process in processes:
        for name, size in process.get("devices", {}).items():
            used[name] = used.get(name, 0) + (size or 0)
    names = sorted(used, key=lambda name: (-used[name], name))
    return text.listing([f"{n} {text.size(used[n])}" if used[n] else n for n in names], 2)


def stuck(one: StuckProcess) -> str:
    """A process with its state and wait channel."""
    where = f" in {one['wchan']}" if one["wchan"] else ""
    return f"{describe.process(one)}: state {one['state']}{where}"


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
        named = [describe.process(one) for one in report["killed"]]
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
