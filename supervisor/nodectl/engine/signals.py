"""What the signals that a node receives mean."""

import asyncio
import signal

from nodectl.core import events as e
from nodectl.core import text
from nodectl.core.order import StopRequest
from nodectl.engine.operations import Operations
from nodectl.host import procfs
from nodectl.store.history import Event


class Signals:
    def __init__(self, operations: Operations) -> None:
        self._operations = operations
        self._engine = operations.engine
        self._interrupts = 0

    def take(self, name: str) -> None:
        """Act on a signal that the launcher has passed on, or that came to the daemon itself."""
        if name == "SIGHUP":
            self._engine.tasks.spawn(self._reload(1))
            return
        self._interrupts += name == "SIGINT"
        force = name == "SIGQUIT" or (name == "SIGINT" and self._interrupts > 1)
        self._engine.post(e.ShutdownAsked(StopRequest(name, grace=0.0 if force else None)))
        self._engine.storage.save()

    def pass_on(self, number: int) -> None:
        """Send a signal to the COMMAND of `run`, if that is running."""
        self._engine.tasks.spawn(self._pass_on(number))

    async def _pass_on(self, number: int) -> None:
        engine, outcome = self._engine, "ignored, since no COMMAND of `run` is running"
        await engine.changes.until(lambda: engine.resumed)
        for context in (runner.context for runner in engine.runners.values()):
            leader = context.keeper.began and context.keeper.began.get("leader")
            if context.service.spec.attached and leader and procfs.send_signal(leader, number):
                outcome = "passed on to the command"
        engine.recorder.add(Event("notice", None, f"{text.signal_name(number)} was {outcome}"))

    def listen(self) -> None:
        """Take the daemon's own signals from now on, and any SIGHUP that no daemon has acted on."""
        for signum in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(signum, self.take, signum.name)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signum])
        if hangups := self._engine.launcher.hello.get("hangups"):
            self._engine.tasks.spawn(self._reload(hangups))

    async def _reload(self, hangups: int) -> None:
        await self._engine.changes.until(lambda: self._engine.resumed)
        await self._operations.reload("SIGHUP", dry_run=False, timeout=None)
        self._engine.launcher.send({"type": "reloaded", "hangups": hangups})
