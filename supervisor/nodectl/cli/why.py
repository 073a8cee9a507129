"""`why`: each service's last exit from the history, and its present trouble if the node runs."""

import time

import click
import msgspec

from nodectl.cli import options, render
from nodectl.cli.options import json_option, node_options, services_argument
from nodectl.core import text
from nodectl.lifecycle import accelerators, describe, past
from nodectl.lifecycle.answers import StuckProcess
from nodectl.lifecycle.why import Explanation, PastEnding, explain


@click.command()
@services_argument
@json_option
@node_options
def why(services: tuple[str, ...], as_json: bool) -> None:
    """Explain why each service last exited, or is not ready.

    \b
    Example:
      nodectl why api
    """
    folder = past.existing(options.target().folder)
    answers, strangers = explain(folder, services, render.complain), accelerators.strangers(folder)
    if as_json:
        common = {"foreign_holders": strangers} if strangers else {}
        render.say_json([_as_json(answer) | common for answer in answers])
        return
    told = [
        answer
        for answer in answers
        if services or answer.failed_at or answer.last or _trouble(answer)
    ]
    told.sort(key=lambda answer: (bool(_trouble(answer)), answer.failed_at), reverse=True)
    render.say("\n\n".join("\n".join(_in_words(a)) for a in told) or "no service has exited")
    if strangers:
        render.say("", *accelerators.in_words(strangers))


def _trouble(answer: Explanation) -> str | None:
    """What is wrong with the service now, or by its latest event if it is not up."""
    if not (now := answer.now):
        return answer.trouble
    return None if now["ready"] else ": ".join(filter(None, [now["state"], render.detail(now)]))


def _as_json(answer: Explanation) -> dict[str, object]:
    shown: dict[str, object] = {
        "service": answer.service,
        "exit": None,
        "trouble": _trouble(answer),
    }
    if answer.last:
        shown |= {**answer.last, "before": answer.before}
    if answer.components:
        shown["components"] = answer.components
    if answer.death:
        shown |= {"worker": msgspec.to_builtins(answer.death), "worker_deaths": answer.deaths}
    if answer.ended_jobs:
        shown["ended_jobs"] = answer.ended_jobs
    if answer.now:
        shown["state"] = answer.now["state"]
        if not answer.now["ready"]:
            shown["recent_output"] = answer.recent_output
    return shown


def _in_words(answer: Explanation) -> list[str]:
    name, last = answer.service, answer.last
    lines = _ending_in_words(f"{name}: ", last) if last else []
    if answer.ended_jobs:
        lines.append(f"  {answer.ended_jobs}")
    if answer.before:
        lines += _ending_in_words("before that: ", answer.before)
    for end in answer.components:
        lines += [f"{name}.{end['component']}: {end['exit']['cause']}", _when(end["time"])]
        lines += [*_evidence(end["evidence"]), *render.quoted(end["output"])]
    lines = lines or [f"{name}: has not exited"]
    if answer.now:
        lines.append(f"  now: {_trouble(answer) or 'running, and ready'}")
    elif answer.trouble:
        lines.append(f"  since then: {answer.trouble}")
    lines += render.quoted(answer.recent_output)
    if death := answer.death:
        others = f"; the latest of {answer.deaths}" if answer.deaths > 1 else ""
        lines.append(f"{name}: {msgspec.structs.replace(death, skipped=0).message}")
        lines += [_when(death.died_at) + others, *render.quoted(death.output)]
    return [text.printable(line) for line in lines]


def _ending_in_words(subject: str, end: PastEnding) -> list[str]:
    lines = [f"{subject}{end['exit']['cause']}", _when(end["time"])]
    if end["terminated"] or end["killed_count"] or "draining" in end["steps"]:
        lines.append(f"  {render.ladder(end)}")
    else:
        lines += [f"  {words}" for words in render.aftermath(end)]
    lines += [f"  it was never ready: {end['never_ready']}"] if end["never_ready"] else []
    lines += [f"  SURVIVED {render.stuck(process)}" for process in end["survivors"]]
    lines += [f"  NOT PROVED: {end['unproved']}"] if end["unproved"] else []
    return [*lines, *_evidence(end["evidence"] or []), *render.quoted(end["output"])]


def _when(moment: float) -> str:
    return f"  at {render.clock(moment)}, {text.duration(round(time.time() - moment))} ago"


def _evidence(processes: list[StuckProcess]) -> list[str]:
    lines = []
    for process in processes[:10]:
        states = [f"{t['state']} {t['wchan'] or ''}".strip() for t in process["threads"]]
        summary = ", ".join(f"{states.count(state)} {state}" for state in dict.fromkeys(states))
        lines.append(f"  before the kill: {describe.process(process)}; threads: {summary}")
    return lines
