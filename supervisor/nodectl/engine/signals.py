"""Acts on the signals that a node receives: stop, reload, or pass on to the COMMAND of `run`."""

import asyncio
import signal

from nodectl.core import events as e
from nodectl.core import order, text
from nodectl.core.order import StopRequest
from nodectl.engine import blocking
from nodectl.engine.operations import Operations
from nodectl.linux import procfs
from nodectl.store.history import Event


class Signals:
    def __init__(self, operations: Operations) -> None:
        self._operations = operations
        self._engine = operations.engine
        self._interrupts = 0

    def take(self, name: str, grace: float | None = None) -> None:
        """Act on a signal that the launcher has passed on, or that came to the daemon itself."""
        if name == "SIGHUP":
            self._engine.tasks.spawn(self._reload(1))
            return
        self._interrupts += name == "SIGINT"
        force = name == "SIGQUIT" or (name == "SIGINT" and self._interrupts > 1)
        request = StopRequest(name, grace=0.0 if force else grace)
        if name == "SIGTERM" and grace is None:
            request = self._container_stop() or request
        self._engine.post(e.ShutdownAsked(request))
        self._engine.storage.save()

    def _container_stop(self) -> StopRequest | None:
        engine = self._engine
        if engine.keepers.launcher_identity[0] != 1:
            return None
        specs = [service.spec for service in engine.node.services.values()]
        return order.container_stop(specs, engine.state.launch.invocation.env)

    def pass_on(self, number: int) -> None:
        """Send a signal to the COMMAND of `run`, if that is running."""
        self._engine.tasks.spawn(blocking.retry(lambda: self._pass_on(number)))

    async def _pass_on(self, number: int) -> None:
        engine, outcome = self._engine, "ignored, since no COMMAND of `run` is running"
        await engine.changes.until(lambda: engine.resumed)
        for context in (runner.context for runner in engine.runners.values()):
            leader = context.keeper.began and context.keeper.began.get("leader")
            if context.service.spec.attached and leader and procfs.send_signal(leader, number):
                outcome = "passed on to the command"
        engine.recorder.add(Event("notice", None, f"{text.signal_name(number)} was {outcome}"))

    def listen(self) -> None:
        """Install the daemon's signal handlers, and reload for any SIGHUP still pending."""
        for signum in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(signum, self.take, signum.name)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signum])
        if request := self._container_stop():
            message = f"as PID 1, {order.describe_container_stop(request)}"
            self._engine.recorder.add(Event("notice", None, message))
        if hangups := self._engine.launcher.hello.get("hangups"):
            self._engine.tasks.spawn(self._reload(hangups))

    async def _reload(self, hangups: int) -> None:
        await self._engine.changes.until(lambda: self._engine.resumed)
        await self._operations.reload("SIGHUP", dry_run=False, timeout=None)
        self._engine.launcher.send({"type": "reloaded", "hangups": hangups})
