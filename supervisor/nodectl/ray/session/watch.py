"""Looks after the files of the session that a run of Ray works in."""

import asyncio
import contextlib
import fcntl
import functools
import os
import shutil
import socket

from msgspec.structs import replace

from nodectl.config import ray_command
from nodectl.core import text
from nodectl.engine import blocking
from nodectl.host import folder
from nodectl.host.folder import Folder
from nodectl.host.loop import until_tick
from nodectl.linux import fs, syscalls
from nodectl.linux.fs import OutOfResourcesError
from nodectl.ray.run import RayRun
from nodectl.ray.session import files
from nodectl.ray.session.access import on_disk, watching
from nodectl.store import threads

_LOOK_EVERY = 5.0
_SHORTEST_PAUSE = 0.02


async def watch(ray: RayRun) -> None:
    """Keep `systemd-tmpfiles` and other users out of the session, and a head's address file set."""
    session, locks = ray.state.session, list[int]()
    assert session

    def look(address: str | None) -> None:
        with contextlib.suppress(OSError):
            if locks and not os.path.samestat(os.fstat(locks[0]), os.stat(session)):
                unlock()  # The folder was removed, and made again.
            if not locks:
                locks.append(os.open(session, os.O_RDONLY | os.O_DIRECTORY))
            fcntl.flock(locks[0], fcntl.LOCK_SH | fcntl.LOCK_NB)
        if address:  # A later head may have overwritten the address file, and then removed it.
            _offer_address(session, address)

    def unlock() -> None:
        while locks:
            os.close(locks.pop())

    reopened = asyncio.Event()  # Each new worker gives the folder mode 0777.

    def note(path: str | None) -> None:
        if path in (session, None):
            reopened.set()

    changes = watching(os.path.dirname(session), syscalls.IN_ATTRIB, note, ray.watches)
    try:
        async with changes if ray.spec.private else contextlib.nullcontext() as renew:
            while True:
                if renew:
                    await renew()
                reopened.clear()
                await restrict(ray)
                offers = ray.context.service.ready and ray.is_head
                await on_disk(functools.partial(look, ray.gcs.address if offers else None), None)
                await asyncio.sleep(_SHORTEST_PAUSE)
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(reopened.wait(), until_tick(_LOOK_EVERY))
    finally:  # On a hung FUSE disk, even `close` never returns.
        await on_disk(unlock, None)


async def restrict(ray: RayRun, session: str | None = None) -> None:
    """Restrict a private head's session folder to the users of this node."""
    if not (ray.spec.private and (path := session or ray.state.session)):
        return
    account, users = ray.context.service.spec.user, ray.users()
    try:
        owner = account.uid if account else os.geteuid()
        await on_disk(lambda: files.restrict(path, owner, users), None)
    except (FileNotFoundError, OutOfResourcesError):
        pass
    except OSError as error:
        if not ray.warned_of_session:
            ray.warned_of_session = True
            warning = f"cannot give {path} to this node's users alone: {error.strerror}"
            ray.context.record("warning", f"{warning} (choose another --temp-dir)")


async def note_sockets(ray: RayRun, folder: Folder) -> None:
    """Store which socket files of the session are ours, to remove them later."""
    if not (session := ray.state.session):
        return
    paths = files.bound_by([p.pid for p in ray.processes()], session)
    if (raylet := ray.state.raylet) and not ray.state.joined and "raylet" not in ray.state.lost:
        # A raylet that has not joined may have died before we saw which sockets it holds.
        paths |= {raylet.socket, raylet.store_socket} - files.bound_by(None, session)
    found = await on_disk(lambda: files.mtimes(paths), dict[str, int]())
    ray.save(replace(ray.state, sockets=ray.state.sockets | found))
    sockets, components = ray.state.sockets, ray.state.components
    ray.context.store(lambda: files.record_session(folder, session, sockets, components))


async def clear_raylet(ray: RayRun) -> set[str]:
    """Remove the sockets of a raylet that is gone. Return its socket paths that still exist.

    Another node that shares the session folder may have taken a name since.
    """
    assert ray.state.raylet
    paths = ray.state.raylet.socket, ray.state.raylet.store_socket
    ours = {path: born for path, born in ray.state.sockets.items() if path in paths}
    user = ray.context.service.spec.user
    ids = (user.uid, user.gid) if user else (os.geteuid(), os.getegid())

    def clear() -> set[str]:
        files.remove_sockets(ours)
        for name in ("sockets", "logs"):  # Somebody may have removed them.
            with contextlib.suppress(OSError), syscalls.files_as(*ids):
                os.makedirs(f"{ray.state.session}/{name}", exist_ok=True)
        return set(filter(os.path.lexists, paths))

    while (taken := await on_disk(clear, None)) is None:  # No raylet can start on a hung disk.
        await asyncio.sleep(1.0)
    for renew in list(ray.watches):
        if renew in ray.watches:
            await renew()
    await restrict(ray)
    return taken


async def remove_spilled(ray: RayRun, timeout: float) -> None:
    """Remove what a raylet that is gone has spilled. No other raylet looks there."""
    if not (ray.node_id and ray.state.session and "raylet" in ray.state.components):
        return
    argv, name = ray.state.components["raylet"].argv, f"ray_spilled_objects_{ray.node_id}"
    spills = {ray.state.session, *files.spills(argv, ray.spec.args, ray.settings.env)}
    paths = [os.path.join(ray.context.service.spec.directory, spill, name) for spill in spills]

    def remove() -> None:
        for path in paths:
            shutil.rmtree(path, ignore_errors=True)

    threads.Call(name, remove, timeout, lambda: None)  # Unlike `blocking.call`, never cancelled.
    with contextlib.suppress(TimeoutError):
        await blocking.call(name, lambda: None, timeout)


async def leave(ray: RayRun, folder: Folder) -> None:
    """Remove what a run that is over has left in the session, and record that for `prune`."""
    await note_sockets(ray, folder)
    await restrict(ray)
    state, is_head = ray.state, ray.is_head

    def clean() -> None:
        files.remove_sockets(state.sockets)
        if is_head and state.session and state.raylet:
            _withdraw_address(state.session, state.raylet.gcs_address)

    await on_disk(clean, None)
    await remove_spilled(ray, 1.0)


def _address_file(session: str) -> str:
    return f"{os.path.dirname(session)}/ray_current_cluster"


async def offer_address(ray: RayRun) -> None:
    """Write a new head's address to `ray_current_cluster`, where `ray.init()` looks for it."""
    if ray.is_head and (session := ray.state.session):
        await on_disk(functools.partial(_offer_address, session, ray.gcs.address), None)


def _offer_address(session: str, address: str) -> None:
    path, offered = _address_file(session), ray_command.for_drivers(address)
    with contextlib.suppress(OSError):
        if offered != address and fs.read_or_empty(path) == address.encode():
            os.unlink(path)
        with open(path, "x") as file:
            file.write(offered)


def _withdraw_address(session: str, address: str) -> None:
    """Remove `ray_current_cluster` if it names this head, so `ray.init()` does not try it."""
    content = fs.read_or_empty(path := _address_file(session))
    written = content.decode(errors="replace").strip()
    if (written == address or _is_alias(written, address)) and fs.read_or_empty(path) == content:
        folder.remove_file(path)


def _is_alias(written: str, address: str) -> bool:
    """Return whether both name one head. A worker node on its machine may write another name."""
    with contextlib.suppress(ValueError, OSError):
        (name, port), ours = text.parse_address(written), text.parse_address(address)
        found = socket.getaddrinfo(name, port) if port == ours[1] else []
        return any(entry[4][0] in (ours[0], "127.0.0.1", "0.0.0.0") for entry in found)
    return False
