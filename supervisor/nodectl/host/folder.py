"""A node's state folder: its layout, its JSON files, and its sockets."""

import contextlib
import errno
import fcntl
import json
import os
import re
import signal
import socket
import stat
import struct
import zlib
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NoReturn

from nodectl.host import signals
from nodectl.linux import Identity, fs, procfs, syscalls

if TYPE_CHECKING:  # Every command imports this module, and few need that one.
    from nodectl.host.protocol import Handover


class UnsupportedFileSystemError(OSError):
    """The state folder's file system lacks locks, FIFOs or sockets, as some shared ones do."""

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
        self.joined = f"{path}/joined.json"
        self.fingerprints = f"{path}/fingerprints.json"
        self.tables = f"{path}/ray-tables"
        self.sessions = f"{path}/ray-sessions"
        self.events = f"{path}/events.jsonl"
        self.own_log = f"{path}/nodectl.log"
        self.logs = f"{path}/logs"
        self.runs = f"{path}/runs"

    def journal(self, run: str) -> str:
        return f"{self.runs}/{run}.json"

    def fifo(self, run: str) -> str:
        return f"{self.runs}/{run}.fifo"

    def known_runs(self) -> list[str]:
        """Return the name of every run and helper that has been launched and not yet forgotten."""
        try:
            names = [os.path.splitext(name) for name in os.listdir(self.runs)]
        except (FileNotFoundError, NotADirectoryError):
            return []
        return sorted({run for run, suffix in names if suffix in (".sock", ".json", ".fifo")})

    def forget(self, run: str) -> None:
        # A keeper of release 0.1 may have left its socket.
        for path in (self.fifo(run), f"{self.runs}/{run}.sock", self.journal(run)):
            remove_file(path)

    def try_lock(self) -> int | None:
        """Take the node's lock, which launcher and daemon hold. Return None if it is taken."""
        try:
            fd = private_opener(self.lock, os.O_RDWR | os.O_CREAT)
        except OSError as error:
            if error.errno != errno.EROFS or not os.path.exists(self.lock):
                raise
            fd = os.open(self.lock, os.O_RDONLY)  # Services must still be stopped or adopted.
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            os.close(fd)
            if isinstance(error, BlockingIOError):
                return None
            raise UnsupportedFileSystemError(self.path, "a lock", error) from None
        return fd

    def is_locked(self) -> bool:
        try:
            with open(self.lock, "rb", opener=private_opener) as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:
                    return True
                except OSError as error:
                    raise UnsupportedFileSystemError(self.path, "a lock", error) from None
        except (FileNotFoundError, NotADirectoryError):
            pass
        return False

    def try_special_files(self) -> None:
        """Raise `UnsupportedFileSystemError` if FIFOs or sockets fail here. Needs the lock."""
        path, kind = f"{self.runs}/trial", "a FIFO"
        try:
            remove_file(path)
            os.mkfifo(path, 0o600)
            os.close(os.open(path, os.O_RDWR))
            kind = "a socket"
            with listen(path), socket.socket(socket.AF_UNIX) as client, _short(path) as address:
                client.connect(address)
        except OSError as error:
            raise UnsupportedFileSystemError(self.path, kind, error) from None
        finally:
            remove_file(path)

    def _signature(self) -> str:
        return read_or_empty(self.lock, 4096).decode(errors="replace")

    def is_of_this_boot(self) -> bool:
        """Return whether the last launcher ran since this boot, and in our PID namespace."""
        return procfs.is_this_boot(self._signature().partition(" ")[0])

    def holders(self) -> list[Identity]:
        """Return the identities of the launcher and then its daemon, as written in the lock."""
        boot, _, signed = self._signature().partition(" ")
        found = re.findall(r"([0-9]{1,9}):([0-9]+)", signed) if procfs.is_this_boot(boot) else []
        return [(int(pid), int(started)) for pid, started in found if self.may_be_ours(int(pid))]

    def is_locked_elsewhere(self) -> bool:
        """Return whether the node runs in another PID namespace, or on another machine."""
        return bool(self._signature()) and not self.is_of_this_boot() and self.is_locked()

    def may_be_ours(self, pid: int) -> bool:
        """Return False if the folder is another user's and the process is not that user's.

        The folder's owner writes the lock, and must not get root to signal anyone else's process.
        """
        with contextlib.suppress(OSError):
            return os.stat(self.path).st_uid in (os.geteuid(), procfs.owner(pid))
        return True

    def why_too_old(self) -> str | None:
        """Return what to tell the user if a launcher or a keeper of release 0.1 runs here.

        Its keepers have no ledger, so a warden would take their services for leftovers.
        """
        # Only 0.1 has keepers that listen on a socket, and a lock file without "SIGURG" in it.
        is_later = signals.NUDGE.name in self._signature()
        sockets = (f"{self.runs}/{n}" for n in fs.listing(self.runs) if n.endswith(".sock"))
        if (is_later or not any(map(procfs.find, self.holders()))) and not any(
            map(is_listening, sockets)
        ):
            return None
        return (
            f"nodectl 0.1 still runs {self.name}, and this release cannot take over from it"
            " (run `nodectl stop` with the release that runs the node, then start it with this one)"
        )

    def is_foreground(self) -> bool:
        """Return whether the launcher is a `nodectl run`, as under systemd or in a container."""
        return "foreground" in self._signature()

    def nudge(self) -> None:
        """Wake a frozen launcher, and have it replace a silent daemon sooner than usual."""
        for launcher in self.holders()[:1]:
            procfs.send_signal(launcher, signal.SIGCONT)
            procfs.send_signal(launcher, signals.NUDGE)

    def offer_successor(self, python: str) -> None:
        """Name an interpreter for the launcher to move to, if it cannot start a daemon."""
        write_json(self.successor, {"python": python})

    def take_successor(self) -> str | None:
        try:
            return (read_json(self.successor) or {}).get("python")
        except UnreadableError:
            return None
        finally:
            remove_file(self.successor)

    def has_leftovers(self) -> bool:
        """Return whether `node.json` or any run's files remain. A clean stop removes both."""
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
    fd = os.open(parent, syscalls.O_PATH)
    try:
        yield f"{procfs.fd_path('self', fd)}/{name}"
    finally:
        os.close(fd)


def listen(path: str) -> socket.socket:
    remove_file(path)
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


FORMAT = 1


class UnreadableError(Exception):
    """A record is half-written, corrupt, or from a newer release."""


def write_json(path: str, record: Mapping[str, object]) -> bool:
    """Write a record, and return whether that worked. A full disk must not stop the caller."""
    temporary = f"{path}.{os.getpid()}.tmp"
    try:
        with open(temporary, "wb", opener=private_opener) as file:
            file.write(json.dumps({"format": FORMAT, **record}).encode())
        os.replace(temporary, path)
    except OSError:
        remove_file(temporary)
        return False
    return True


def read_json(path: str) -> dict[str, Any] | None:
    try:
        with open(path, "rb", opener=private_opener) as file:
            record = json.loads(file.read())
    except FileNotFoundError:
        return None
    except PermissionError as error:
        raise UnreadableError(f"cannot be read ({error.strerror})") from None
    except (OSError, ValueError, RecursionError) as error:
        if getattr(error, "errno", None) in fs.SHORTAGES:  # That says nothing of the file.
            raise
        raise UnreadableError(f"is torn or corrupt ({error})") from None
    if not isinstance(record, dict) or not isinstance(record.get("format"), int):
        raise UnreadableError("has no format version")
    if record["format"] > FORMAT:
        raise UnreadableError(f"has format {record['format']}, from a newer nodectl")
    return record


def private_opener(path: str, flags: int) -> int:
    """Open a file of a state folder without blocking on a FIFO. A new file gets mode 0600.

    If we are root and another user owns the folder, only that user's regular files can be opened.
    """
    parent, flags = os.path.dirname(path), flags | os.O_NONBLOCK
    if os.geteuid() or not (owner := os.lstat(parent).st_uid or os.stat(parent).st_uid):
        return os.open(path, flags, 0o600)
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, fd := os.open(path, syscalls.O_PATH | os.O_NOFOLLOW))
        if stat.S_ISREG((found := os.fstat(fd)).st_mode) and found.st_uid == owner:
            return os.open(procfs.fd_path("self", fd), flags)
    raise FileNotFoundError(errno.ENOENT, "Not a plain file of the node's owner", path)


def read_or_empty(path: str, most: int = -1) -> bytes:
    """Return the content of a file of a state folder, or nothing if it cannot be read."""
    with contextlib.suppress(OSError), open(fs.call(private_opener, path, os.O_RDONLY), "rb") as f:
        return f.read(most) or b""
    return b""


def remove_file(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)


_CREDENTIALS = struct.Struct("iII")


def spare_address(folder: Folder) -> str:
    """Return the address of the spare control socket, for when the state folder is gone or hangs.

    It is abstract, so no file permission guards it, and each end checks the other's user. The PID
    namespace in it tells apart containers that share a network.
    """
    path = os.fsencode(folder.path)  # It may be longer than an address can be.
    digest = f"{zlib.crc32(path):08x}{zlib.adler32(path):08x}"
    return f"\0nodectl/control/{procfs.namespace('self', 'pid')}/{os.geteuid()}/{digest}"


def connect_spare(folder: Folder, timeout: float) -> socket.socket | None:
    """Connect to the spare control socket, or return None unless our own user listens there."""
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(timeout)
    if connection.connect_ex(spare_address(folder)) == 0 and peer(connection)[1] == os.geteuid():
        return connection
    connection.close()
    return None


def peer(connection: socket.socket) -> tuple[int, int]:
    """Return the PID and the user of the other end."""
    found = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    pid, uid, _ = _CREDENTIALS.unpack(found)
    return pid, uid


def may_control(client: socket.socket) -> bool:
    """Return whether a client is our own user, and not in a container that shares our network."""
    pid, uid = peer(client)
    try:
        return uid == os.geteuid() and procfs.shares_namespace(pid, "pid")
    except OSError:
        return False


SYSTEM_STATE = "/var/lib/nodectl"


def is_systems(folder: Folder) -> bool:
    return os.path.dirname(folder.path) == SYSTEM_STATE


def public_address(folder: Folder) -> str:
    """Return the socket address at which other users read the status.

    It is abstract, since they cannot enter the state folder. The inode tells apart nodes of one
    name in containers that share a network.
    """
    found = os.stat(folder.path)
    return f"\0nodectl/status/{found.st_dev}:{found.st_ino}"


# Handing the folder and its descriptors to a launcher or a daemon that is being started

HANDOVER = "NODECTL_HANDOVER"
_LONGEST_HANDOVER = 64 << 10


def pack_handover(handover: "Handover") -> tuple[str, list[int]]:
    """Return the value of `HANDOVER`, and the descriptors that must be inherited with it.

    A variable holds 128 KiB at most, so a long handover is put in a file, and the value is the
    number of its descriptor.
    """
    text, fds = json.dumps(handover), [*handover["fds"].values(), *handover["fifos"].values()]
    if len(text) <= _LONGEST_HANDOVER:
        return text, fds
    fd = syscalls.nameless_file("handover", handover["folder"])
    with open(fd, "w", closefd=False) as file:
        file.write(text)
    return str(fd), [*fds, fd]


def take_handover() -> "Handover":
    value = os.environ.pop(HANDOVER)
    if value.isdigit():
        with open(int(value)) as file:
            file.seek(0)
            value = file.read()
    handover: Handover = json.loads(value)
    return handover


def handover_argv(python: str, module: str, handover: "Handover") -> list[str]:
    return [python, "-P", "-m", module, handover["folder"]]


def exec_with_handover(python: str, module: str, handover: "Handover") -> NoReturn:
    """Exec a launcher or a daemon. Blocked signals stay pending across the exec."""
    value, fds = pack_handover(handover)
    for fd in fds:
        os.set_inheritable(fd, True)
    os.execve(python, handover_argv(python, module, handover), {**os.environ, HANDOVER: value})
