"""The daemon's ends of its connections to the launcher and to keepers."""

import asyncio
import contextlib
import json
import socket
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from typing import Any

from nodectl.host import folder as sockets
from nodectl.host import protocol
from nodectl.host.folder import Folder
from nodectl.host.protocol import FromKeeper, FromLauncher, Hello, Spawn, ToKeeper, ToLauncher
from nodectl.store import journals

_LONGEST_LINE = 1 << 24


async def _lines(reader: asyncio.StreamReader) -> AsyncIterator[Any]:
    with contextlib.suppress(ConnectionError):
        while (line := await reader.readline()).endswith(b"\n"):
            yield json.loads(line)


class LauncherConnection:
    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, hello: Hello
    ) -> None:
        self._reader = reader
        self._writer = writer
        self._spawns: dict[str, asyncio.Future[str | None]] = {}
        self.hello = hello

    @classmethod
    async def open(cls, fd: int) -> "LauncherConnection":
        reader, writer = await asyncio.open_unix_connection(sock=socket.socket(fileno=fd))
        return cls(reader, writer, json.loads(await reader.readline()))

    def send(self, message: ToLauncher) -> None:
        if not self._writer.is_closing():
            self._writer.write(protocol.encode(message))

    def spawn(self, request: Spawn) -> asyncio.Future[str | None]:
        """Have a keeper forked. The result is why that failed, if it did."""
        self._spawns[request["run"]] = asyncio.get_running_loop().create_future()
        self.send(request)
        return self._spawns[request["run"]]

    async def serve(self, on_signal: Callable[[str], None], pass_on: Callable[[int], None]) -> None:
        """Handle the launcher's messages until it is dead."""
        message: FromLauncher
        async for message in _lines(self._reader):
            if message["type"] == "signal":
                on_signal(message["name"])
            elif message["type"] == "pass_on":
                pass_on(message["signal"])
            elif message["type"] == "spawned":
                reply = self._spawns.pop(message["run"])
                if not reply.done():
                    reply.set_result(message["error"])

    async def close(self) -> None:
        self._writer.close()
        with contextlib.suppress(ConnectionError):
            await self._writer.wait_closed()


class KeeperConnection:
    def __init__(self, folder: Folder, run: str, complain: Callable[[str], None]) -> None:
        self._folder = folder
        self._run = run
        self._complain = complain
        self._writer: asyncio.StreamWriter | None = None
        self._standing: dict[str, ToKeeper] = {}

    def send(self, message: ToKeeper) -> None:
        """Send now. The last message of each type is also sent on every later connection."""
        self._standing[message["type"]] = message
        self._write(message)

    def _write(self, message: ToKeeper) -> None:
        if self._writer and not self._writer.is_closing():
            self._writer.write(protocol.encode(message))

    async def messages(self) -> AsyncGenerator[FromKeeper, None]:
        """Yield the keeper's messages from the start of its journal, until the keeper is gone."""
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
                            await reader.read()  # Wait for the keeper's own exit.
                        return
        for entry in journals.load(self._folder, self._run, self._complain)[journalled:]:
            yield entry

    async def _connect(self) -> socket.socket | None:
        while True:
            try:
                return sockets.connect(self._folder.keeper_socket(self._run))
            except OSError:  # Such as a lack of descriptors. The keeper may well be alive.
                await asyncio.sleep(0.1)
