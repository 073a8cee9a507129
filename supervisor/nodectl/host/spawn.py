"""Everything that happens to a leader between fork and exec."""

import contextlib
import errno
import os
import resource
import warnings  # noqa: F401  (os.execvpe would import it lazily)
from collections.abc import Iterator, Sequence

from nodectl.host import cgroups, linux, procfs, signals
from nodectl.host.protocol import Spawn


class _RefusedError(Exception):
    pass


def spawn(request: Spawn, output: int | None) -> tuple[int, int]:
    """Fork a leader. Return its PID, and a pipe that ends at its exec or says why there was none.

    Without `output`, the leader shares our standard streams.
    """
    read_end, write_end = os.pipe()
    pid = os.fork()
    if pid == 0:
        try:
            _enter(request, output, write_end)
            _execute(request["argv"], request["env"])
        except Exception as error:
            os.write(write_end, str(error).encode(errors="replace"))
        finally:
            os._exit(127)
    os.close(write_end)
    return pid, read_end


def spawn_beside(request: Spawn, output: int, streams: Sequence[str | None]) -> int:
    """Fork one more process for a run, and return its PID. It reports a failure in its output."""
    pid = os.fork()
    if pid == 0:
        try:
            _enter(request, output)
            for fd, path in enumerate(streams, start=1):
                with contextlib.suppress(OSError):
                    if path:
                        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666), fd)
            _execute(request["argv"], request["env"])
        except Exception as error:
            os.write(2, f"nodectl: {error}\n".encode(errors="replace"))
        finally:
            os._exit(127)
    return pid


@contextlib.contextmanager
def _step(what: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise _RefusedError(f"cannot {what}: {getattr(error, 'strerror', None) or error}") from None


def _enter(request: Spawn, output: int | None, *keep_open: int) -> None:
    """Take on the session, cgroup, streams, limits, user and folder of the run."""
    if not request.get("in_job"):
        os.setsid()
    if cgroup := request["cgroup"]:
        # Here and not from the parent afterwards: by then a grandchild could be outside.
        with _step(f"enter the cgroup {cgroup}"):
            cgroups.create_run(cgroup, request["cgroup_limits"])
            cgroups.enter(cgroup)
    if output is not None:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(output, 1)
        os.dup2(output, 2)
    if request["discard_stdout"]:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    linux.close_all_but(*keep_open)
    _drop_oom_protection()
    for number, soft, hard in request["inherited_limits"]:
        with contextlib.suppress(OSError, ValueError):  # Our own hard limit may be lower.
            linux.set_limit(number, soft, hard)
    for name, value in request["limits"].items():
        with _step(f"set the limit {name} to {'max' if value is None else value}"):
            _set_limit(getattr(resource, f"RLIMIT_{name.upper()}"), value)
    os.umask(request["umask"])
    if (user := request["user"]) and user["uid"] != os.geteuid():
        with _step(f"become the user {user['name']}"):
            os.setgroups(user["groups"])
            os.setgid(user["gid"])
            os.setuid(user["uid"])
    with _step(f"enter the folder {request['directory']}"):
        os.chdir(request["directory"])
    linux.reset_signals(keep=signals.shields() if request["attached"] else ())


def _drop_oom_protection() -> None:
    path = "/proc/self/oom_score_adj"
    if procfs.read_file(path).startswith(b"-"):
        with contextlib.suppress(OSError), open(path, "wb") as file:
            file.write(b"0")


def _set_limit(number: int, value: int | None) -> None:
    _, hard = resource.getrlimit(number)
    value = hard if value is None else value
    resource.setrlimit(number, (value, value))


def _execute(argv: Sequence[str], env: dict[str, str]) -> None:
    with _step(f"run {argv[0]}"):
        try:
            os.execvpe(argv[0], list(argv), env)
        except FileNotFoundError:
            there = "/" in argv[0] and os.path.exists(argv[0])
            why = "its #! line names no program (CRLF line ends?)" if there else "no such program"
            raise OSError(errno.ENOENT, why) from None
