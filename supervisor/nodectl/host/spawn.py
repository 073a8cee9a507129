"""Everything that happens to a run's process between fork and exec."""

import contextlib
import errno
import os
import resource
import warnings  # noqa: F401  (os.execvpe would import it lazily)
from collections.abc import Sequence

from nodectl.host import cgroups, ledger, linux, procfs, signals
from nodectl.host.protocol import Order


def become(order: Order, failures: int | None) -> None:
    """Run the order's program in this process. Returns only if that fails.

    It then says why on `failures`, or without that in the run's output.
    """
    step = _Step()
    try:
        _enter(order, step, [] if failures is None else [failures])
        step.doing = f"run {order['argv'][0]}"
        _execute(order["argv"], order["env"])
    except Exception as error:
        why = f"cannot {step.doing}: {getattr(error, 'strerror', None) or error}"
        line = f"nodectl: {why}\n" if failures is None else why
        os.write(failures or 2, line.encode(errors="replace"))


class _Step:
    doing = "start a process"


def _enter(order: Order, step: _Step, keep_open: list[int]) -> None:
    """Take on the session, cgroup, streams, limits, user and folder of the run."""
    if not order.get("in_job"):
        os.setsid()
    if not order["attached"]:  # The keeper's own input and output are /dev/null.
        if not order["discard_stdout"]:
            os.dup2(ledger.OUTPUT, 1)
        os.dup2(ledger.OUTPUT, 2)
    linux.close_all_but(*keep_open)
    if cgroup := order["cgroup"]:
        # Here and not from the parent afterwards: by then a grandchild could be outside.
        step.doing = f"enter the cgroup {cgroup}"
        cgroups.create_run(cgroup, order["cgroup_limits"])
        cgroups.enter(cgroup)
    _drop_oom_protection()
    for number, soft, hard in order["inherited_limits"]:
        with contextlib.suppress(OSError, ValueError):  # Our own hard limit may be lower.
            linux.set_limit(number, soft, hard)
    for name, value in order["limits"].items():
        step.doing = f"set the limit {name} to {'max' if value is None else value}"
        _set_limit(getattr(resource, f"RLIMIT_{name.upper()}"), value)
    os.umask(order["umask"])
    if (user := order["user"]) and user["uid"] != os.geteuid():
        step.doing = f"become the user {user['name']}"
        os.setgroups(user["groups"])
        os.setgid(user["gid"])
        os.setuid(user["uid"])
    step.doing = f"enter the folder {order['directory']}"
    os.chdir(order["directory"])
    for fd, path in enumerate(order.get("streams", ()), start=1):
        with contextlib.suppress(OSError):
            if path:
                os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666), fd)
    linux.reset_signals(keep=signals.shields() if order["attached"] else ())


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
    try:
        os.execvpe(argv[0], list(argv), env)
    except FileNotFoundError:
        there = "/" in argv[0] and os.path.exists(argv[0])
        why = "its #! line names no program (CRLF line ends?)" if there else "no such program"
        raise OSError(errno.ENOENT, why) from None
