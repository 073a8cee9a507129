"""A backend's interface to its run: the stored state, the history, the keeper and the helpers."""

import asyncio
import contextlib
import math
import os
import signal
import threading
import time
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NoReturn, TypeVar

from msgspec.structs import replace

from nodectl.core import events as e
from nodectl.core import probes, stacks, text
from nodectl.core.exits import Exit, Kind
from nodectl.core.order import StopPlan
from nodectl.core.records import EventKind
from nodectl.core.reports import ExitReport, NamedProcess, ProcessEvidence
from nodectl.core.run import HelperResult, Member, Run
from nodectl.core.service import Service
from nodectl.core.spec import ServiceSpec
from nodectl.engine import blocking, processes
from nodectl.engine.backend import Command
from nodectl.engine.keepers import Helper, Helpers, KeeperHandle, Keepers
from nodectl.engine.stacks import Dumper
from nodectl.engine.storage import Recorder, Storage
from nodectl.engine.tasks import Changes, Pauses, Tasks
from nodectl.host.protocol import Wave
from nodectl.linux import Identity, cgroups, procfs
from nodectl.linux.fs import OutOfResourcesError
from nodectl.store import history, threads
from nodectl.store.logs import TAIL, Log

T = TypeVar("T")

_MOST_LISTED = 50
_READ_TIMEOUT = 5.0
_STACKS_WITHIN = 1.5
_THREADS = "the threads of processes"
_LOOP_TIMEOUT = 3.0
"""The timeout for a read of /proc that blocks the event loop."""
_HELPER_OVERDUE = 3.0
"""By this long after its deadline, a helper has been killed and its journal says so."""
_LISTEN_TRIES, _LISTEN_TIMEOUT = 4, 0.25
_BLANK = Run()


@dataclass(frozen=True)
class Shared:
    """The parts of the engine that runs use."""

    storage: Storage
    recorder: Recorder
    keepers: Keepers
    helpers: Helpers
    tasks: Tasks
    changes: Changes
    post: Callable[[e.NodeEvent], None]
    exports_for: Callable[[ServiceSpec], dict[str, str]]
    on_output: Callable[[str], None]
    before_launch: Callable[["Context"], Awaitable[None]]
    pauses: Pauses
    dumper: Dumper


class Context:
    def __init__(self, shared: Shared, service: Service, on_change: Callable[[], None]) -> None:
        self.run = service.run
        self.keeper = KeeperHandle(shared.keepers, shared.keepers.request(self.run, service.spec))
        self.fed_watchdog = False
        self._heard_until = 0.0
        self.closed = False
        """The run is over, so `save` does nothing: a late call must not recreate its record."""
        self._shared = shared
        self._service = service
        self._on_change = on_change
        self._changes = Changes()
        self._changed_after_save = -1
        self._giving_up: asyncio.Task[None] | None = None

    @property
    def service(self) -> Service:
        """The service as it is, or as it last was during this run."""
        current = self._shared.storage.state.node.services.get(self.run.service)
        if current and current.number == self.run.number and current.has_run:
            self._service = current
        return self._service

    @property
    def state(self) -> Run:
        return self._shared.storage.state.runs.get(str(self.run), _BLANK)

    def save(self, state: Run) -> None:
        """Replace the record. Probes that are no longer due are cancelled, and new ones start."""
        if state != self.state and not self.closed:
            self._shared.storage.state.runs[str(self.run)] = state
            self._shared.storage.touch()
            self._shared.changes.announce()
            self.changed()

    def changed(self) -> None:
        """Wake the callers of `until` and update the probes. The record or service has changed."""
        self._changed_after_save = self._shared.storage.saves.revision
        self._changes.announce()
        self._on_change()

    async def until(self, condition: Callable[[], object], timeout: float | None = None) -> bool:
        return await self._changes.until(condition, timeout)

    async def stored(self) -> None:
        """Wait until the state as it is now has been saved."""
        storage = self._shared.storage
        storage.touch()
        await storage.saves.after(storage.saves.revision)

    def commit(self) -> None:
        """Write the record to the disk now, before a step that a new daemon must know of."""
        self._shared.storage.save_if_changed()

    def post(self, event: e.RunEvent) -> None:
        self._shared.post(event)

    def record(self, kind: EventKind, message: str, details: history.Details | None = None) -> None:
        self._shared.recorder.of_run(self.run, kind, message, details)

    def mark_skipped(self, probe: str, why: str | None) -> None:
        """Record why a probe was skipped, and warn of the first skip. None clears the reason."""
        if why and not self.state.skipped:
            self.record("warning", text.printable(f"nodectl cannot make its {probe} probe: {why}"))
        if why or self.state.skipped:
            self.save(probes.with_skipped(self.state, probe, why))

    def store(self, write: Callable[[], None]) -> None:
        """Write to the state folder, unless its disk hangs."""
        self._shared.storage.disk.attempt(write, None)

    def record_part(
        self, part: str, ended: Exit, output: Sequence[str], evidence: Sequence[ProcessEvidence]
    ) -> None:
        """Add to the history that one part has ended, while the run goes on."""
        details = history.PartEnd(part, ExitReport.of(ended), list(output), list(evidence))
        self.record("component", ended.cause, details)

    def environment(self) -> dict[str, str]:
        spec, launch = self.service.spec, self._shared.keepers.launch
        # Python holds back what it prints to a pipe, and loses that to a signal. Ray sees to its
        # own output, and the COMMAND of `run` has the user's streams.
        defaults = {} if spec.ray or spec.attached else {"PYTHONUNBUFFERED": "1"}
        inherited = spec.inherited(launch.invocation.env, os.geteuid())
        return defaults | inherited | self._shared.exports_for(spec) | spec.env

    # Processes and their output

    async def read(self, work: Callable[[], T], timeout: float = _READ_TIMEOUT) -> T:
        """Call `work` in a thread, to read command lines or other memory of the run's processes.

        Such a read takes the process's mmap lock, which one of its threads may hold on a hung disk.
        Called outside `read`, `members` and `find` can block the loop until they time out.
        """
        return await blocking.call(f"the processes of {self.run}", work, timeout)

    def _read_now(self, work: Callable[[], T]) -> T:
        if threading.current_thread() is not threading.main_thread():  # Within `read`.
            return work()
        return threads.call(f"the processes of {self.run}", work, _LOOP_TIMEOUT)

    def members(self) -> list[Member]:
        """Return the run's live processes, parents first. Prefer to call it within `read`."""
        return self._read_now(lambda: [*map(processes.member, processes.members(self.keeper))])

    def find(self, identity: tuple[int, int]) -> Member | None:
        """Return a process that `members` has listed, if it still lives."""
        process = procfs.find(identity)
        return self._read_now(lambda: processes.member(process)) if process else None

    def keepers(self) -> list[tuple[ServiceSpec, Identity]]:
        """Return the service and the keeper of each run of the node."""
        state = self._shared.storage.state
        runs = ((s.spec, state.runs.get(str(s.run), _BLANK)) for s in state.node.services.values())
        return [(spec, run.keeper) for spec, run in runs if run.keeper]

    def outside_cgroup(self) -> list[int]:
        """Return the PIDs of the run that have left its cgroup, if it has one."""
        if not (cgroup := self.keeper.began and self.keeper.began["cgroup"]):
            return []
        members, inside = processes.members(self.keeper), set(cgroups.pids(cgroup))
        return [p.pid for p in members if p.pid not in inside and procfs.find(p.identity)]

    async def evidence(self, first: Collection[int] = ()) -> list[ProcessEvidence]:
        """Return where the run's processes are waiting, beginning with these PIDs."""
        listed = await blocking.call(_THREADS, partial(self.evidence_now, first), _READ_TIMEOUT)
        found = {process.pid: process for process in listed}
        until = time.monotonic() + _STACKS_WITHIN
        await self._shared.dumper.add_stacks(found, self.service.spec, until)
        return [*found.values()]

    def evidence_now(self, first: Collection[int] = ()) -> list[ProcessEvidence]:
        """Return what `evidence` does, but synchronously and without Python stacks."""
        return [*map(processes.evidence, self._listed(first))]

    def _listed(self, first: Collection[int]) -> list[procfs.Process]:
        keepers = [self.keeper, *(h.keeper for h in self._shared.helpers.running(self.run))]
        found = [process for keeper in keepers for process in processes.members(keeper)]
        return sorted(found, key=lambda p: not (p.pid in first or p.ppid in first))[:_MOST_LISTED]

    async def look_before_kill(
        self,
        term_at: float,
        kill_at: float,
        signalled: Collection[int],
        found: dict[int, ProcessEvidence],
    ) -> None:
        """Shortly before the stop's SIGKILL, put in `found` why each process is still there."""
        spec = self.service.spec

        def look() -> dict[int, ProcessEvidence]:
            return {
                p.pid: processes.evidence_of_stop(p, spec.stop.signal, p.pid in signalled)
                for p in self._listed(signalled)
            }

        for moment in stacks.times_to_look(term_at, kill_at):
            await asyncio.sleep(moment - time.monotonic())
            with contextlib.suppress(*blocking.NO_ANSWER):
                for pid, seen in (await blocking.call(_THREADS, look, _READ_TIMEOUT)).items():
                    # The earlier stacks stand until py-spy has given new ones.
                    found[pid] = replace(seen, stacks=found.get(pid, seen).stacks)
                until = min(kill_at, time.monotonic() + _READ_TIMEOUT)
                await self._shared.dumper.add_stacks(found, spec, until)

    def record_kill(self, seen: Sequence[ProcessEvidence], part: str | None = None) -> None:
        """Add to the history what `look_before_kill` found out about the killed processes."""
        if seen:
            message = f"saved before the kill of pid {seen[0].pid}: {seen[0].signal}"
            self.record("evidence", message, history.Evidence([*seen], [], part))

    def output(self, most: int) -> str:
        """Return up to `most` of the last bytes that the run wrote."""
        began = self.keeper.began
        if not began or self.service.spec.attached:
            return ""
        log = Log(self._shared.keepers.folder.logs, self.run.service)
        since = 0 if self.keeper.lost else began["offset"]
        with contextlib.suppress(OSError):
            return self._shared.storage.disk.attempt(lambda: log.tail(since, most), "")
        return ""

    def last_lines(self) -> list[str]:
        return text.last_lines(self.output(TAIL))

    def last_pause(self) -> float:
        """Return when the daemon's last pause ended. The run may have been paused too."""
        return self._shared.pauses.last()

    def heard(self, until: float) -> None:
        self._heard_until = until
        self._changes.announce()

    async def take_watchdog(self) -> bool:
        """Return whether WATCHDOG=1 has come since the last call.

        Raises `OutOfResourcesError` if one may be pending in the keeper or the warden.
        """
        now = time.monotonic()
        for _ in range(_LISTEN_TRIES):
            if self.fed_watchdog or self._heard_until >= now:
                fed, self.fed_watchdog = self.fed_watchdog, False
                return fed
            self.keeper.connection.send({"type": "listen"})
            await self.until(lambda: self._heard_until >= now, _LISTEN_TIMEOUT)
        raise OutOfResourcesError("its keeper or the warden does not pass on WATCHDOG=1")

    def track(self, labels: Mapping[int, str]) -> None:
        """Have the exits of these orphans of the run passed to `Backend.judge`."""
        self.keeper.connection.send({"type": "watch", "processes": list(labels.items())})

    def signal(self, plan: StopPlan, waves: list[Wave] | None = None) -> None:
        """Send the stop signal now, and SIGKILL at the plan's deadline."""
        self.keeper.stop(self.service.spec.stop.signal, plan.term_at, plan.kill_at, waves)

    def send_signal(self, process: Member | procfs.Process, signum: int) -> None:
        procfs.send_signal(process.identity, signum)

    def hang_up(self, process: Member) -> None:
        if procfs.send_signal(process.identity, signal.SIGHUP):
            named = NamedProcess(process.pid, text.shorten(text.command_line(process.argv), 300))
            self.record("signal", f"SIGHUP to {process.pid}", history.Signal("SIGHUP", 1, [named]))

    async def start_beside(
        self, label: str, generation: int, command: Command, streams: Sequence[str | None]
    ) -> NoReturn:
        """Ask the warden to start and track one more process in the run, once per generation.

        The request is repeated until this call is cancelled. `Backend.on_started` gets the answer.
        """
        self._shared.storage.save()  # A new daemon that finds the process must know what it is.
        while True:
            self.keeper.connection.send(
                {
                    "type": "start",
                    "label": label,
                    "generation": generation,
                    "argv": command.argv,
                    "env": {**self.environment(), **command.env},
                    "streams": streams,
                    "directory": command.directory or self.service.spec.directory,
                }
            )
            await asyncio.sleep(1.0)

    def give_up(self, ended: Exit) -> None:
        """End an unresponsive run, after recording where its processes are stuck."""
        self._giving_up = self._giving_up or self._shared.tasks.spawn(self._give_up(ended))

    async def _give_up(self, ended: Exit) -> None:
        found = []
        with contextlib.suppress(*blocking.NO_ANSWER):  # End the run even with no evidence.
            found = await self.evidence()
        current = self._shared.storage.state.node.services.get(self.run.service)
        if current and current.run == self.run and current.serving:
            evidence = history.Evidence(found, self.last_lines())
            self.record("evidence", f"saved before the kill: {ended.cause}", evidence)
            self.post(e.Ended(self.run, ended))
            # Save now: the journal records our signal, but not why it was sent.
            self._shared.storage.save()

    # Helpers

    def helper(self, purpose: str) -> Helper | None:
        return self._shared.helpers.get(self.run.of_helper(purpose))

    def has_helper(self, purpose: str) -> bool:
        """Return whether any daemon has started this helper, and it has not been dismissed."""
        return self.helper(purpose) is not None

    async def run_helper(
        self, purpose: str, command: Command, until: float, *, discard_stdout: bool = False
    ) -> HelperResult:
        """Run a helper with the deadline `until`. Until it is dismissed, later calls reuse it.

        If nodectl itself failed to run it in time, its exit is `skipped`.
        """
        timeout = until - time.monotonic()
        helper = self.start_helper(purpose, command, until, discard_stdout)
        try:
            while not helper.task.done():
                overdue = max(until, self.last_pause() + timeout) + _HELPER_OVERDUE
                if overdue <= time.monotonic():
                    break
                await asyncio.wait([helper.task], timeout=overdue - time.monotonic())
        finally:
            if not helper.task.done():
                helper.stop()
        return result_of(helper, launch_by=until - timeout / 2)

    def start_helper(
        self, purpose: str, command: Command, until: float, discard_stdout: bool = False
    ) -> Helper:
        shared, run = self._shared, self.run.of_helper(purpose)
        if not (helper := shared.helpers.get(run)):
            env = {**self.environment(), "NODECTL_PID": str(self.service.pid or ""), **command.env}
            request = shared.keepers.request(run, self.service.spec, command.argv, env)
            request["discard_stdout"] = discard_stdout
            request["directory"] = command.directory or request["directory"]
            helper = shared.helpers.start(run, request, until)
        return helper

    async def dismiss_helper(self, purpose: str) -> None:
        """Forget a helper that has ended, once all that followed from its result is stored."""
        if helper := self.helper(purpose):
            await self._shared.storage.saves.after(self._changed_after_save)
            self._shared.helpers.dismiss(helper)


def result_of(helper: Helper, launch_by: float = math.inf) -> HelperResult:
    """Return how a helper has ended or why it has not. If nodectl is at fault, it is `skipped`."""
    began, result = helper.keeper.began, helper.outcome
    if result is None:
        if processes.members(helper.keeper):
            ended = Exit(Kind.UNRESPONSIVE, "did not end in time")
        else:
            silent = "its keeper" if began else "the launcher"
            ended = Exit(Kind.LOST, f"{silent} does not answer", skipped=True)
        return HelperResult(ended, "", time.monotonic())
    ended = result.exit
    if ended.kind is Kind.LOST:
        ended = Exit(Kind.LOST, "its keeper was killed", skipped=True)
    elif ended.kind is Kind.UNRESPONSIVE and began and began["at"] > launch_by:
        ended = Exit(Kind.UNRESPONSIVE, "it was launched too late", skipped=True)
    return HelperResult(ended, result.output, result.at)
