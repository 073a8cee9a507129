"""The real `RunContext`: one run's view of the state, the history and its keeper."""

import asyncio
import contextlib
import math
import signal
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NoReturn

from nodectl.core import events as e
from nodectl.core import exits, probes, text
from nodectl.core.exits import Exit, Kind
from nodectl.core.kinds import EventKind
from nodectl.core.order import StopPlan
from nodectl.core.reports import ExitReport, NamedProcess, ProcessEvidence
from nodectl.core.run import HelperResult, Member, Run
from nodectl.core.service import Service
from nodectl.core.spec import ServiceSpec
from nodectl.engine import processes
from nodectl.engine.driver import Command, RunContext
from nodectl.engine.helpers import Helper, Helpers
from nodectl.engine.keepers import KeeperHandle, Keepers
from nodectl.engine.recorder import Recorder
from nodectl.engine.storage import Storage
from nodectl.engine.tasks import Changes, Tasks
from nodectl.host import cgroups, procfs
from nodectl.host.protocol import Wave
from nodectl.store import history
from nodectl.store.logs import TAIL, Log

_MOST_LISTED = 50
_HELPER_OVERDUE = 3.0
"""By this long after its deadline, a helper has been killed and its journal says so."""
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
    before_launch: Callable[[RunContext], Awaitable[None]]


class Context:
    def __init__(self, shared: Shared, service: Service, on_change: Callable[[], None]) -> None:
        self.run = service.run
        self.keeper = KeeperHandle(shared.keepers, shared.keepers.request(self.run, service.spec))
        self.fed_watchdog = False
        self.closed = False
        """The run is over. A call to Ray that outlasts it must not bring its record back."""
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
        if state != self.state and not self.closed:
            self._shared.storage.state.runs[str(self.run)] = state
            self._shared.storage.touch()
            self._shared.changes.announce()
            self.changed()

    def changed(self) -> None:
        """Note that the record or the service has changed."""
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

    def post(self, event: e.RunEvent) -> None:
        self._shared.post(event)

    def record(self, kind: EventKind, message: str, details: history.Details | None = None) -> None:
        self._shared.recorder.of_run(self.run, kind, message, details)

    def hindered(self, probe: str, why: str | None) -> None:
        if why and not self.state.hindered:
            self.record("warning", text.printable(f"nodectl cannot make its {probe} probe: {why}"))
        if why or self.state.hindered:
            self.save(probes.with_hindrance(self.state, probe, why))

    def store(self, write: Callable[[], None]) -> None:
        self._shared.storage.disk.attempt(write, None)

    def record_part(
        self, part: str, ended: Exit, output: Sequence[str], evidence: Sequence[ProcessEvidence]
    ) -> None:
        details = history.PartEnd(part, ExitReport.of(ended), list(output), list(evidence))
        self.record("component", ended.cause, details)

    def environment(self) -> dict[str, str]:
        spec, launch = self.service.spec, self._shared.keepers.launch
        # Python holds back what it prints to a pipe, and loses that to a signal. Ray sees to its
        # own output, and the COMMAND of `run` has the user's streams.
        defaults = {} if spec.ray or spec.attached else {"PYTHONUNBUFFERED": "1"}
        return defaults | launch.invocation.env | self._shared.exports_for(spec) | spec.env

    # Processes and their output

    def members(self) -> list[Member]:
        return [processes.member(process) for process in processes.members(self.keeper)]

    def find(self, identity: tuple[int, int]) -> Member | None:
        return processes.member(process) if (process := procfs.find(identity)) else None

    def outside_cgroup(self) -> list[int]:
        if not (cgroup := self.keeper.began and self.keeper.began["cgroup"]):
            return []
        members, inside = processes.members(self.keeper), set(cgroups.pids(cgroup))
        return [p.pid for p in members if p.pid not in inside and procfs.find(p.identity)]

    async def evidence(self) -> list[ProcessEvidence]:
        return await asyncio.to_thread(self.evidence_now)

    def evidence_now(self) -> list[ProcessEvidence]:
        keepers = [self.keeper, *(h.keeper for h in self._shared.helpers.running(self.run))]
        found = [process for keeper in keepers for process in processes.members(keeper)]
        return [processes.evidence(process) for process in found[:_MOST_LISTED]]

    def output(self, most: int) -> str:
        began = self.keeper.began
        if not began or self.service.spec.attached:
            return ""
        log = Log(self._shared.keepers.folder.logs, self.run.service)
        since = 0 if self.keeper.lost else began["offset"]
        with contextlib.suppress(OSError):  # Such as a lack of descriptors.
            return self._shared.storage.disk.attempt(lambda: log.tail(since, most), "")
        return ""

    def last_lines(self) -> list[str]:
        return text.last_lines(self.output(TAIL))

    def take_watchdog(self) -> bool:
        fed, self.fed_watchdog = self.fed_watchdog, False
        return fed

    def track(self, labels: Mapping[int, str]) -> None:
        self.keeper.connection.send({"type": "watch", "processes": list(labels.items())})

    def signal(self, plan: StopPlan, waves: list[Wave] | None = None) -> None:
        self.keeper.stop(self.service.spec.stop.signal, plan.term_at, plan.kill_at, waves)

    def send_signal(self, process: Member, signum: int) -> None:
        procfs.send_signal(process.identity, signum)

    def hang_up(self, process: Member) -> None:
        if procfs.send_signal(process.identity, signal.SIGHUP):
            named = NamedProcess(process.pid, text.shorten(text.command_line(process.argv), 300))
            self.record("signal", f"SIGHUP to {process.pid}", history.Signal("SIGHUP", 1, [named]))

    def can_start_beside(self) -> bool:
        return bool(self.keeper.began and self.keeper.began.get("starts"))

    async def start_beside(
        self, label: str, generation: int, command: Command, streams: Sequence[str | None]
    ) -> NoReturn:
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
                }
            )
            await asyncio.sleep(1.0)

    def give_up(self, ended: Exit) -> None:
        self._giving_up = self._giving_up or self._shared.tasks.spawn(self._give_up(ended))

    async def _give_up(self, ended: Exit) -> None:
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
        return self.helper(purpose) is not None

    async def run_helper(
        self, purpose: str, command: Command, until: float, *, discard_stdout: bool = False
    ) -> HelperResult:
        halfway = (time.monotonic() + until) / 2
        helper = self.start_helper(purpose, command, until, discard_stdout)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(until + _HELPER_OVERDUE - time.monotonic()):
                await helper.result()
        return result_of(helper, halfway)

    def start_helper(
        self, purpose: str, command: Command, until: float, discard_stdout: bool = False
    ) -> Helper:
        shared, run = self._shared, self.run.of_helper(purpose)
        if not (helper := shared.helpers.get(run)):
            env = {**self.environment(), "NODECTL_PID": str(self.service.pid or ""), **command.env}
            request = shared.keepers.request(run, self.service.spec, command.argv, env)
            request["discard_stdout"] = discard_stdout
            helper = shared.helpers.start(run, request, until)
        return helper

    async def dismiss_helper(self, purpose: str) -> None:
        if helper := self.helper(purpose):
            await self._shared.storage.saves.after(self._changed_after_save)
            self._shared.helpers.dismiss(helper)


def result_of(helper: Helper, launch_by: float = math.inf) -> HelperResult:
    """Return how a helper has ended or why it has not, and whether nodectl is to blame."""
    began, result = helper.keeper.began, helper.outcome
    if result is None:
        if processes.members(helper.keeper):
            ended = Exit(Kind.UNRESPONSIVE, "did not end in time")
        else:
            silent = "its keeper" if began else "the launcher"
            ended = Exit(Kind.LOST, f"{silent} does not answer", hindered=True)
        return HelperResult(ended, "", time.monotonic())
    ended = result.exit
    if ended.kind is Kind.NOT_LAUNCHED:
        ended = exits.of_refusal(ended.cause, began is not None)
    elif ended.kind is Kind.LOST:
        ended = Exit(Kind.LOST, "its keeper was killed", hindered=True)
    elif ended.kind is Kind.UNRESPONSIVE and began and began["at"] > launch_by:
        ended = Exit(Kind.UNRESPONSIVE, "it was launched too late", hindered=True)
    return HelperResult(ended, result.output, result.at)
