"""`why`: each service's last exit from the history, and its present trouble if the node runs."""

import contextlib
import time
from typing import Any

import click

from nodectl.cli import options, past, render
from nodectl.cli.options import json_option, node_options, services_argument
from nodectl.client import NodectlError
from nodectl.core import text
from nodectl.store import history
from nodectl.store.logs import Log

_PATIENCE = 2.0


@click.command()
@services_argument
@json_option
@node_options
def why(services: tuple[str, ...], as_json: bool) -> None:
    """Explain each last exit and present trouble.

    \b
    Example:
      nodectl why api
    """
    folder = past.state_folder()
    with contextlib.closing(history.Reader(folder.events)) as reader:
        found = list(reader.read())
    past.warn_of_skipped(folder, reader)
    about: dict[str, list[history.Event]] = {
        n: [] for n in options.choose(services, past.known_services(folder, found))
    }
    for event in found:
        about.get(event["service"], []).append(event)
    answers = {name: _explain(name, events) for name, events in about.items()}
    with contextlib.suppress(NodectlError):
        for service in options.connect()[0]._get("status", _PATIENCE)["services"]:
            if service["name"] in answers and service["state"] not in ("stopped", "done", "failed"):
                answers[service["name"]] |= _present(service, Log(folder.logs, service["name"]))
    if as_json:
        render.say_json(list(answers.values()))
        return
    told = [a for a in answers.values() if services or a["exit"] or a["trouble"]]
    told.sort(key=_urgency, reverse=True)
    render.say("\n\n".join("\n".join(_in_words(a)) for a in told) or "no service has exited")


def _present(service: dict[str, Any], log: Log) -> dict[str, Any]:
    if service["ready"]:
        return {"state": service["state"], "trouble": None}
    trouble = ": ".join(filter(None, [service["state"], render.detail(service)]))
    recent = text.last_lines(log.tail(), 10) if service["pid"] else []
    return {"state": service["state"], "trouble": trouble, "recent_output": recent}


def _urgency(answer: dict[str, Any]) -> tuple[bool, float]:
    failures = [end for end in (answer, answer.get("before")) if end and _is_failure(end)]
    return bool(answer["trouble"]), failures[0]["time"] if failures else 0


def _is_failure(end: dict[str, Any]) -> bool:
    return bool(end["exit"]) and end["exit"]["kind"] not in ("stopped", "finished")


def _explain(name: str, events: list[history.Event]) -> dict[str, Any]:
    ends = [index for index, event in enumerate(events) if event["kind"] in ("exit", "survivor")]
    troubled = bool(events) and events[-1]["kind"] in ("waiting", "unready", "failed", "warning")
    answer = {"service": name, "exit": None, "trouble": events[-1]["message"] if troubled else None}
    if not ends:
        return answer
    # A stop that was asked for must not hide the crash that someone was woken by.
    failed = [index for index in ends[:-1] if _is_failure(events[index])]
    asked = events[ends[-1]]["exit"]["kind"] == "stopped"
    before = _ending(events, failed[-1]) if asked and failed else None
    return answer | _ending(events, ends[-1]) | {"before": before}


def _ending(events: list[history.Event], index: int) -> dict[str, Any]:
    end, evidence = events[index], None
    for earlier in reversed(events[:index]):
        if earlier["kind"] in ("start", "exit"):
            break
        evidence = earlier["processes"] if earlier["kind"] == "evidence" else evidence
    hidden = ("format", "kind", "message", "service")
    return {key: value for key, value in end.items() if key not in hidden} | {"evidence": evidence}


def _in_words(answer: dict[str, Any]) -> list[str]:
    name = answer["service"]
    lines = _ending_in_words(f"{name}: ", answer) if answer["exit"] else [f"{name}: has not exited"]
    if answer.get("before"):
        lines += _ending_in_words("before that: ", answer["before"])
    if now := answer["trouble"] or (answer.get("state") and "running, and ready"):
        lines += [f"  {'now' if answer.get('state') else 'since then'}: {now}"]
    lines += render.quoted(answer.get("recent_output", ()))
    return [text.printable(line) for line in lines]


def _ending_in_words(subject: str, end: dict[str, Any]) -> list[str]:
    ago = text.duration(round(time.time() - end["time"]))
    lines = [f"{subject}{end['exit']['cause']}", f"  at {render.clock(end['time'])}, {ago} ago"]
    if end["terminated"] or end["killed_count"] or "draining" in end["steps"]:
        lines.append(f"  {render.ladder(end)}")
    lines += [f"  it was never ready: {end['never_ready']}"] if end["never_ready"] else []
    lines += [f"  SURVIVED {render.stuck(process)}" for process in end["survivors"]]
    lines += [f"  NOT PROVED: {end['unproved']}"] if end["unproved"] else []
    for process in (end["evidence"] or [])[:10]:
        states = [f"{t['state']} {t['wchan'] or ''}".strip() for t in process["threads"]]
        summary = ", ".join(f"{states.count(state)} {state}" for state in dict.fromkeys(states))
        lines.append(f"  before the kill: {render.process(process)}; threads: {summary}")
    return [*lines, *render.quoted(end["output"])]
