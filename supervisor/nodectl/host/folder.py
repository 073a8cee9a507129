"""The layout of a node's state folder, and Unix sockets in it at any path length."""

import contextlib
import errno
import fcntl
import os
import re
import signal
import socket
from collections.abc import Iterator
from typing import TYPE_CHECKING

from nodectl.host import linux, procfs, records, signals

if TYPE_CHECKING:  # `status` starts sooner without it.
    from nodectl.host.protocol import Identity


class UnfitError(OSError):
    """The state folder's file system lacks something, as some that are shared do."""

    def __init__(self, path: str, kind: str, cause: OSError) -> None:
        super().__init__(
            f"the state folder {path} cannot hold {kind}: {cause.strerror}"
            " (choose one on a local disk with --state-dir or NODECTL_STATE_DIR)"
        )


class Folder:
    def __init__(self, path: str) -> None:
        self.path = path
        self.name = os.path.basename(path)
        self.lock = f"{path}/lock"
        self.control = f"{path}/control.sock"
        self.node = f"{path}/node.json"
        self.unit = f"{path}/unit.json"
        self.successor = f"{path}/successor.json"
        self.sessions = f"{path}/ray-sessions"
        self.events = f"{path}/events.jsonl"
        self.own_log = f"{path}/nodectl.log"
        self.logs = f"{path}/logs"
        self.runs = f"{path}/runs"

    def keeper_socket(self, run: str) -> str:
        return f"{self.runs}/{run}.sock"

    def journal(self, run: str) -> str:
        return f"{self.runs}/{run}.json"

    def fifo(self, run: str) -> str:
        return f"{self.runs}/{run}.fifo"

    def known_runs(self) -> list[str]:
        """Return the name of every run and helper that has been launched and not yet forgotten."""
        try:
            names = [os.path.splitext(name) for name in os.listdir(self.runs)]
        except FileNotFoundError:
            return []
        return sorted({run for run, suffix in names if suffix in (".sock", ".json", ".fifo")})

    def forget(self, run: str) -> None:
        for path in (self.fifo(run), self.keeper_socket(run), self.journal(run)):
            records.remove(path)

    def try_lock(self) -> int | None:
        """Take the lock that a node's launcher and daemon hold for as long as either lives."""
        try:
            fd = records.private(self.lock, os.O_RDWR | os.O_CREAT)
        except OSError as error:
            if error.errno != errno.EROFS or not os.path.exists(self.lock):
                raise
            fd = os.open(self.lock, os.O_RDONLY)  # What runs must still be stopped or adopted.
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            os.close(fd)
            if isinstance(error, BlockingIOError):
                return None
            raise UnfitError(self.path, "a lock", error) from None
        return fd

    def is_locked(self) -> bool:
        try:
            with open(self.lock, "rb") as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:
                    return True
                except OSError as error:
                    raise UnfitError(self.path, "a lock", error) from None
        except (FileNotFoundError, NotADirectoryError):
            pass
        return False

    def try_special_files(self) -> None:
        """Raise `UnfitError` unless FIFOs and sockets work here. Call it with the lock held."""
        path, kind = f"{self.runs}/trial", "a FIFO"
        try:
            records.remove(path)
            os.mkfifo(path, 0o600)
            os.close(os.open(path, os.O_RDWR))
            kind = "a socket"
            with listen(path), socket.socket(socket.AF_UNIX) as client, _short(path) as address:
                client.connect(address)
        except OSError as error:
            raise UnfitError(self.path, kind, error) from None
        finally:
            records.remove(path)

    def holders(self) -> "list[Identity]":
        """Return the launcher and then its daemon, to signal them when they do not answer."""
        boot, _, signed = procfs.read_file(self.lock).decode(errors="replace").partition(" ")
        found = re.findall(r"([0-9]+):([0-9]+)", signed) if procfs.is_this_boot(boot) else []
        return [(int(pid), int(started)) for pid, started in found if self.may_be_ours(int(pid))]

    def is_locked_elsewhere(self) -> bool:
        """Return whether the node runs in another PID namespace, or on another machine."""
        boot = procfs.read_file(self.lock).decode(errors="replace").partition(" ")[0]
        return bool(boot) and not procfs.is_this_boot(boot) and self.is_locked()

    def may_be_ours(self, pid: int) -> bool:
        """Return False for a process of anyone but the folder's owner.

        That user writes the lock, and must not get root to signal another's process.
        """
        with contextlib.suppress(OSError):
            return os.stat(self.path).st_uid in (os.geteuid(), os.stat(f"/proc/{pid}").st_uid)
        return True

    def is_foreground(self) -> bool:
        """Return whether the launcher is a `nodectl run`, as under systemd or in a container."""
        return b"foreground" in procfs.read_file(self.lock)

    def nudge(self) -> None:
        """Wake a frozen launcher, and have it replace a silent daemon sooner than usual."""
        # The launcher of nodectl 0.1 takes SIGUSR1 for this. Later ones say so in the lock.
        is_later = signals.NUDGE.name.encode() in procfs.read_file(self.lock)
        for launcher in self.holders()[:1]:
            procfs.send_signal(launcher, signal.SIGCONT)
            procfs.send_signal(launcher, signals.NUDGE if is_later else signal.SIGUSR1)

    def offer_successor(self, python: str) -> None:
        """Name an interpreter for the launcher to move to, if it cannot start a daemon."""
        records.write(self.successor, {"python": python})

    def take_successor(self) -> str | None:
        try:
            return (records.read(self.successor) or {}).get("python")
        except records.UnreadableError:
            return None
        finally:
            records.remove(self.successor)

    def has_leftovers(self) -> bool:
        """Return whether state or runs are stored. A clean stop leaves neither."""
        return os.path.exists(self.node) or bool(self.known_runs())


def sign_lock(fd: int, pids: list[int], foreground: bool) -> None:
    holders = [f"{pid}:{started}" for pid, started in map(procfs.identify, pids)]
    words = [procfs.boot(), *holders, signals.NUDGE.name, "foreground" if foreground else ""]
    with contextlib.suppress(OSError):
        os.pwrite(fd, " ".join(words).ljust(255).encode() + b"\n", 0)


@contextlib.contextmanager
def _short(path: str) -> Iterator[str]:
    # A socket address holds 107 bytes, so reach the file through a descriptor of its folder.
    parent, name = os.path.split(path)
    fd = os.open(parent, linux.O_PATH)
    try:
        yield f"/proc/self/fd/{fd}/{name}"
    finally:
        os.close(fd)


def listen(path: str) -> socket.socket:
    records.remove(path)
    with contextlib.ExitStack() as on_error, _short(path) as address:
        listener = on_error.enter_context(socket.socket(socket.AF_UNIX))
        listener.bind(address)
        os.chmod(path, 0o600)
        listener.listen(1024)
        on_error.pop_all()
    return listener


def connect(path: str, timeout: float = 0) -> socket.socket | None:
    """Connect, or return None if nobody listens there."""
    with contextlib.ExitStack() as on_error:
        connection = on_error.enter_context(socket.socket(socket.AF_UNIX))
        connection.settimeout(timeout)
        try:
            with _short(path) as address:
                connection.connect(address)
        except (FileNotFoundError, NotADirectoryError, ConnectionRefusedError):
            return None
        on_error.pop_all()
    return connection


def is_listening(path: str) -> bool:
    try:
        connection = connect(path)
    except BlockingIOError:  # Its queue is full.
        return True
    if connection:
        connection.close()
    return connection is not None
