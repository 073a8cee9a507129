"""The daemon's ends of its connections to the launcher and to keepers."""

import asyncio
import contextlib
import json
import socket
from collections.abc import AsyncGenerator, AsyncIterator, Callable

from nodectl.host import folder as sockets
from nodectl.host import records, wire
from nodectl.host.folder import Folder
from nodectl.host.wire import Message
from nodectl.store import state

_LONGEST_LINE = 1 << 24


async def _lines(reader: asyncio.StreamReader) -> AsyncIterator[Message]:
    with contextlib.suppress(ConnectionError):
        while (line := await reader.readline()).endswith(b"\n"):
            yield json.loads(line)


class LauncherLink:
    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, hello: Message
    ) -> None:
        self._reader = reader
        self._writer = writer
        self._spawns: dict[str, asyncio.Future[str | None]] = {}
        self.hello = hello

    @classmethod
    async def open(cls, fd: int) -> "LauncherLink":
        reader, writer = await asyncio.open_unix_connection(sock=socket.socket(fileno=fd))
        return cls(reader, writer, json.loads(await reader.readline()))

    def send(self, kind: str, **fields: object) -> None:
        if not self._writer.is_closing():
            self._writer.write(wire.encode({"type": kind, **fields}))

    def spawn(self, request: Message) -> asyncio.Future[str | None]:
        """Have a keeper forked. The result is why that failed, if it did."""
        self._spawns[request["run"]] = asyncio.get_running_loop().create_future()
        self.send("spawn", **request)
        return self._spawns[request["run"]]

    async def serve(self, on_signal: Callable[[str], None]) -> None:
        """Returns when the launcher is dead."""
        async for message in _lines(self._reader):
            if message["type"] == "signal":
                on_signal(message["name"])
            elif message["type"] == "spawned":
                reply = self._spawns.pop(message["run"])
                if not reply.done():
                    reply.set_result(message["error"])

    async def close(self) -> None:
        self._writer.close()
        with contextlib.suppress(ConnectionError):
            await self._writer.wait_closed()


class KeeperLink:
    def __init__(self, folder: Folder, run: str, complain: Callable[[str], None]) -> None:
        self._folder = folder
        self._run = run
        self._complain = complain
        self._writer: asyncio.StreamWriter | None = None
        self._standing: dict[str, Message] = {}

    def send(self, kind: str, **fields: object) -> None:
        """Tell the keeper now, and any keeper that we connect to later."""
        self._standing[kind] = {"type": kind, **fields}
        self._write(self._standing[kind])

    def _write(self, message: Message) -> None:
        if self._writer and not self._writer.is_closing():
            self._writer.write(wire.encode(message))

    async def messages(self) -> AsyncGenerator[Message, None]:
        """All that the keeper has to say, from its first word until it is gone."""
        journalled = 0
        if connection := await self._connect():
            reader, self._writer = await asyncio.open_unix_connection(
                sock=connection, limit=_LONGEST_LINE
            )
            with contextlib.closing(self._writer):
                for standing in self._standing.values():
                    self._write(standing)
                async for message in _lines(reader):
                    journalled += "at" in message
                    yield message
                    if message["type"] == "ended":
                        self._write({"type": "taken"})
                        with contextlib.suppress(ConnectionError):
                            await reader.read()  # The keeper, too, is gone when we return.
                        return
        for entry in self._stored()[journalled:]:
            yield entry

    async def _connect(self) -> socket.socket | None:
        while True:
            try:
                return sockets.connect(self._folder.keeper_socket(self._run))
            except OSError:  # Out of descriptors, say. It must not pass for the keeper's death.
                await asyncio.sleep(0.1)

    def _stored(self) -> list[Message]:
        path = self._folder.journal(self._run)
        try:
            entries = (records.read(path) or {"entries": []}).get("entries")
            if isinstance(entries, list) and all(
                isinstance(e, dict) and "at" in e for e in entries
            ):
                return entries
            fault = "is not a journal"
        except records.UnreadableError as error:
            fault = str(error)
        self._complain(f"{path} {fault}; it is set aside as {state.set_aside(path)}")
        return []
