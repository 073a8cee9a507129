"""The daemon's ends of its connections to the launcher and the warden, and to each run."""

import asyncio
import contextlib
import itertools
import json
import socket
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from functools import partial
from typing import Any, TypeVar

from nodectl.engine.storage import Disk
from nodectl.host import protocol
from nodectl.host.loop import FdChannel
from nodectl.host.protocol import (
    FromLauncher,
    FromWarden,
    Hello,
    Lost,
    RunRequest,
    RunUpdate,
    Spawn,
    ToLauncher,
    ToWarden,
)
from nodectl.store import journals

T = TypeVar("T")

_LONGEST_LINE = 1 << 24
_MESSAGES_PER_TURN = 100
_RETRY_AFTER = 0.1
_FORGET_WITHIN = 3.0


async def _lines(reader: asyncio.StreamReader) -> AsyncIterator[Any]:
    with contextlib.suppress(ConnectionError):
        while (line := await reader.readline()).endswith(b"\n"):
            yield json.loads(line)


class LauncherConnection:
    def __init__(
        self,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        hello: Hello,
        warden: "WardenConnection",
    ) -> None:
        self._reader = reader
        self._writer = writer
        self.hello = hello
        self.warden = warden

    @classmethod
    async def open(cls, fds: dict[str, int]) -> "LauncherConnection":
        reader, writer = await asyncio.open_unix_connection(
            sock=socket.socket(fileno=fds["launcher"])
        )
        hello = json.loads(await reader.readline())
        return cls(reader, writer, hello, WardenConnection(fds["warden"]))

    def send(self, message: ToLauncher) -> None:
        if not self._writer.is_closing():
            self._writer.write(protocol.encode(message))

    async def serve(
        self,
        on_signal: Callable[[str, float | None], None],
        pass_on: Callable[[int], None],
        warn: Callable[[str], None],
    ) -> None:
        """Handle the launcher's messages until it is dead."""
        message: FromLauncher
        async for message in _lines(self._reader):
            if message["type"] == "signal":
                on_signal(message["name"], message.get("grace"))
            elif message["type"] == "pass_on":
                pass_on(message["signal"])
            elif message["type"] == "warden":
                warn(f"the warden {message['replaced']} and was replaced")
                self.warden.connect()

    async def close(self) -> None:
        await self.warden.close()
        self._writer.close()
        with contextlib.suppress(ConnectionError):
            await self._writer.wait_closed()


class WardenConnection:
    """One connection to the warden for all runs. Pending requests are resent to a new warden."""

    def __init__(self, connect_fd: int) -> None:
        self.pid: int | None = None
        self._connect_socket = FdChannel(socket.socket(fileno=connect_fd))
        self._runs: asyncio.Future[list[str]] = asyncio.get_running_loop().create_future()
        self._writer: asyncio.StreamWriter | None = None
        self._unsent: list[bytes] = []
        self._task: asyncio.Task[None] | None = None
        self._attached: dict[str, RunConnection] = {}
        self._forgetting: set[str] = set()
        self._all_forgotten = asyncio.Event()

    async def known_runs(self) -> list[str]:
        """Connect, and return the runs that were launched and not forgotten."""
        if not self._task:
            self.connect()
        return await self._runs

    def connect(self) -> None:
        if self._task:
            self._task.cancel()
        self._writer = None
        self._task = asyncio.get_running_loop().create_task(self._serve())

    async def _serve(self) -> None:
        # A warden with no free descriptor closes the connection without sending anything.
        while not await self._converse():
            await asyncio.sleep(_RETRY_AFTER)

    async def _converse(self) -> bool:
        """Handle one connection until it ends. Return whether the warden said anything."""
        heard = False
        reader, writer = await asyncio.open_unix_connection(
            sock=await self._new_socket(), limit=_LONGEST_LINE
        )
        self._writer = writer
        self._unsent.clear()
        with contextlib.closing(writer):
            for run in self._forgetting:
                self.send({"type": "forget", "run": run})
            for connection in self._attached.values():
                self._introduce(connection)
            turn = itertools.cycle(range(_MESSAGES_PER_TURN))
            async for message in _lines(reader):
                heard = True
                self._take(message)
                if next(turn) == _MESSAGES_PER_TURN - 1:  # Let polls and heartbeats run.
                    await asyncio.sleep(0)
        return heard

    async def _new_socket(self) -> socket.socket:
        """Make a connection, and send its other end to the warden."""
        while True:
            with contextlib.suppress(OSError):  # Such as a lack of descriptors.
                ours, theirs = socket.socketpair()
                with theirs:
                    self._connect_socket.send({}, [theirs.fileno()])
                return ours
            await asyncio.sleep(_RETRY_AFTER)

    def _take(self, message: FromWarden) -> None:
        if message["type"] == "of":
            if (run := message["run"]) in self._attached and run not in self._forgetting:
                self._attached[run].take(message["message"])
        elif message["type"] == "forgotten" and message["run"] in self._forgetting:
            self._forgetting.remove(message["run"])
            if connection := self._attached.get(message["run"]):
                self._introduce(connection)
            if not self._forgetting:
                self._all_forgotten.set()
        elif message["type"] == "runs":
            self.pid = message["pid"]
            if not self._runs.done():
                self._runs.set_result(message["runs"])

    def send(self, message: ToWarden) -> None:
        """Send at the end of this turn of the loop, so that many launches arrive as one batch."""
        if not self._unsent:
            asyncio.get_running_loop().call_soon(self.flush)
        self._unsent.append(protocol.encode(message))

    def flush(self) -> None:
        if self._writer and not self._writer.is_closing():
            self._writer.write(b"".join(self._unsent))
        self._unsent.clear()

    def attach(self, connection: "RunConnection") -> None:
        self._attached[connection.run] = connection
        self._introduce(connection)

    def detach(self, connection: "RunConnection") -> None:
        if self._attached.get(connection.run) is connection:
            del self._attached[connection.run]

    def tell(self, connection: "RunConnection", message: RunRequest) -> None:
        if self._attached.get(run := connection.run) is connection and run not in self._forgetting:
            self.send({"type": "to", "run": run, "message": message})

    def _introduce(self, connection: "RunConnection") -> None:
        # Helper names are reused, so wait until the warden has forgotten the previous helper.
        if connection.run not in self._forgetting:
            self.send({"type": "attach", "run": connection.run, "spawn": connection.request})
            for message in connection.standing.values():
                self.tell(connection, message)

    def forget(self, run: str) -> None:
        self._attached.pop(run, None)
        if run not in self._forgetting:
            self._forgetting.add(run)
            self.send({"type": "forget", "run": run})

    async def close(self) -> None:
        self._all_forgotten.clear()
        if self._forgetting:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._all_forgotten.wait(), _FORGET_WITHIN)


class RunConnection:
    """The messages to and from one run, through the warden."""

    def __init__(
        self, warden: WardenConnection, disk: Disk, run: str, complain: Callable[[str], None]
    ) -> None:
        self.run = run
        self.request: Spawn | None = None
        """The launch request, kept for resending until the warden's first message on this run."""
        self.standing: dict[str, RunRequest] = {}
        self._warden = warden
        self._disk = disk
        self._complain = complain
        self._inbox: asyncio.Queue[RunUpdate | Lost] | None = None

    def spawn(self, request: Spawn | None) -> None:
        self.request, self._inbox = request, asyncio.Queue()
        self._warden.attach(self)

    def send(self, message: RunRequest) -> None:
        """Send now. The last message of each type is also sent on every later connection."""
        self.standing[message["type"]] = message
        self._warden.tell(self, message)

    def take(self, message: RunUpdate | Lost) -> None:
        self.request = None
        if self._inbox:
            self._inbox.put_nowait(message)

    async def messages(self) -> AsyncGenerator[RunUpdate, None]:
        """Yield the run's journal from its start, and other updates, until its keeper is gone.

        After the warden is replaced, the journal is yielded from its start again.
        """
        if not self._inbox:
            self.spawn(None)
        assert self._inbox
        try:
            while (message := await self._inbox.get())["type"] != "lost":
                yield message
                if message["type"] == "ended":
                    return
        finally:
            self._inbox = None
            self._warden.detach(self)
        if message.get("unknown"):
            complaints: list[str] = []
            load = partial(journals.load, self._disk.folder, self.run, complaints.append)
            entries = await self._read(load)
            for complaint in complaints:
                self._complain(complaint)
            for entry in entries:
                yield entry

    async def _read(self, work: Callable[[], T]) -> T:
        """Retry `work` until the disk answers. A hung disk is no proof that a run is gone."""
        while True:
            with contextlib.suppress(OSError):  # Such as a lack of descriptors.
                if found := self._disk.attempt(lambda: [work()], None):
                    return found[0]
            await asyncio.sleep(_RETRY_AFTER)
