"""How a daemon begins: it loads the state, and reads from the journals what it has missed."""

import json
import os
import time
from collections.abc import Callable

import msgspec
from msgspec.structs import replace

from nodectl.core import events as e
from nodectl.core import node as core
from nodectl.core.ids import RunId
from nodectl.core.order import StopRequest
from nodectl.engine.engine import Engine
from nodectl.engine.runner import catch_up_on_hook
from nodectl.engine.tasks import Changes
from nodectl.host.folder import Folder
from nodectl.host.protocol import Handover
from nodectl.host.trees import ScanCutoff, Table
from nodectl.linux import fs, procfs
from nodectl.store import logs
from nodectl.store import state as stored
from nodectl.store.history import Event, NodeStart
from nodectl.store.state import Launch, State

_JOURNAL_TIMEOUT = 0.5
"""How long to wait for one more journal. A frozen keeper must not hold up the others."""


class UnrecordableError(Exception):
    """A new node cannot create any file in its state folder, and so starts nothing."""


def load_state(handover: Handover, complain: Callable[[str], None]) -> tuple[State, bool]:
    """Return the stored state or else a new one, and whether it is new."""
    fd, folder = handover["fds"]["launch"], Folder(handover["folder"])
    launch = msgspec.convert(json.loads(os.pread(fd, os.fstat(fd).st_size, 0)), Launch)
    state = stored.load(folder, complain)
    if state and state.launch.token == launch.token:
        return state, False
    node = core.new(launch.spec.services, launch.began, launch.strict_for)
    reactions, sources = launch.spec.reactions, launch.sources
    # What a reload can change is kept in the state alone.
    launch = replace(launch, spec=replace(launch.spec, services=()), sources=None)
    ends = {name: logs.Log(folder.logs, name).end() for name in logs.names(folder.logs)}
    return State(launch, node, mirrored=ends, reactions=reactions, sources=sources), True


async def take_over(
    engine: Engine, handover: Handover, is_new: bool, version: str, on_signal: Callable[[str], None]
) -> None:
    """Bring the state up to date with the keepers and the launcher, and let the engine act."""
    hello = engine.launcher.hello
    names = set(await engine.launcher.warden.known_runs())
    names.update(engine.disk.attempt(engine.folder.known_runs, []))
    if not (is_new or hello["replaced"] or handover["upgraded"]):
        names.update(map(str, _unrecorded(engine)))
    engine.recorder.recall(
        {*names, *(str(s.run) for s in engine.node.services.values() if s.number)}
    )
    if hello["replaced"]:
        engine.recorder.warn(f"the daemon {hello['replaced']} and was replaced")
    else:
        start = NodeStart(is_new and not handover["stop"])
        did = "started" if start.new else "took over"
        engine.recorder.add(Event("node", None, f"nodectl {version} {did} the node", None, start))
    known = sorted(filter(None, map(RunId.parse, names)))
    later = _discover(engine, [run for run in known if not run.helper])
    # Post this before reading the journals, so that the stop reports every run that they end.
    if handover["stop"]:
        engine.post(e.ShutdownAsked(msgspec.convert(handover["stop"], StopRequest)))
    for name in hello["signals"]:
        on_signal(name)
    if hello["kill_at"] and not engine.node.shutdown:
        grace = max(hello["kill_at"] - time.monotonic(), 0)
        engine.post(e.ShutdownAsked(StopRequest("an earlier request", grace=grace)))
    if is_new:
        engine.post(e.StartAsked(engine.state.launch.wanted))
    await _replay_journals(engine, known, later)
    if not engine.storage.save() and is_new and not (known or handover["stop"]):
        _require_inodes(engine)
    engine.resume()
    engine.recorder.expire_recalled_events()


def _require_inodes(engine: Engine) -> None:
    """Raise if no inode is free: with no file, a node that lost its launcher cannot be swept."""
    disk = engine.disk.attempt(lambda: os.statvfs(engine.folder.path), None)
    if disk and disk.f_files and not disk.f_ffree:
        raise UnrecordableError(f"the disk of {engine.folder.path} has no free inode")


def _unrecorded(engine: Engine) -> list[RunId]:
    """Return the runs that began while nothing could be stored, found by their NODECTL_RUN."""
    launch, services = engine.state.launch, engine.node.services
    since = ScanCutoff(int(launch.began * procfs.TICKS_PER_SECOND), set())
    with fs.retrying_in_shortage():
        marks = [mark.partition(":") for mark in Table(lambda: since).marked]
    runs = filter(None, (RunId.parse(run) for token, _, run in marks if token == launch.token))
    launched = {name: service.launched for name, service in services.items()}
    return [run for run in runs if run.number > launched.get(run.service, 0)]


def _discover(engine: Engine, runs: list[RunId], at_once: bool = False) -> list[RunId]:
    """Tell the core of runs that it does not know. Return those that must wait their turn.

    A run waits while the state has an earlier one of its service as live, since that one's
    journal has yet to tell how it ended.
    """
    later = []
    for run in runs:
        service = engine.node.services.get(run.service)
        if service and service.live and run.number > service.number and not at_once:
            later.append(run)
        else:
            engine.post(e.Discovered(run))
    for service in engine.node.services.values():
        if service.has_run:
            engine.runner_for(service)
    return later


async def _replay_journals(engine: Engine, known: list[RunId], later: list[RunId]) -> None:
    helpers = [engine.helpers.adopt(run) for run in known if run.helper]
    # Helpers first: what a run's exit means for its drain depends on how the drain command ended.
    await _count_down(engine.helpers.progress, lambda: sum(not h.caught_up for h in helpers))
    replayed = await _replay_runs(engine)
    while later:
        waiting = _discover(engine, later)
        # No progress means that the earlier runs have frozen keepers or have lost their journals.
        later = waiting if waiting != later else _discover(engine, later, at_once=True)
        replayed |= await _replay_runs(engine)
    current = {runner.run for runner in engine.runners.values()}
    helpers += [
        engine.helpers.adopt(run) for run in known if not run.helper and run not in replayed
    ]
    for helper in helpers:
        if helper.run.owner not in current:
            helper.keeper.stop_within(0)
            engine.helpers.dismiss(helper)


async def _replay_runs(engine: Engine) -> set[RunId]:
    """Follow the live runs that are not followed yet, until each has caught up. Return them."""
    fresh = [r for r in engine.runners.values() if r.has_keeper and not r.following]
    for runner in fresh:
        runner.follow()
    await _count_down(
        engine.changes,
        lambda: sum(not r.caught_up and engine.runners.get(r.run.service) is r for r in fresh),
    )
    for runner in list(engine.runners.values()):
        catch_up_on_hook(runner.context)
    return {runner.run for runner in fresh}


async def _count_down(changes: Changes, left: Callable[[], int]) -> None:
    """Wait until every journal is read, or until none has finished for `_JOURNAL_TIMEOUT`."""

    async def falls_below(count: int) -> bool:
        return await changes.until(lambda: left() < count, _JOURNAL_TIMEOUT)

    while (count := left()) and await falls_below(count):
        pass
