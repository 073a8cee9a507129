"""The command: parse, call, print.

`status` and `stop` must be quick, so whatever they do not need is imported where it is used.
"""

import gc
import os
import signal
import sys


def main() -> None:
    if os.getpid() == 1:  # For PID 1 the kernel drops a signal that has no handler.
        # A node that is stopped before it began has stopped cleanly. A COMMAND has not run.
        serves = {"run", "--block"} & {*sys.argv} and "--" not in sys.argv
        signal.signal(signal.SIGTERM, lambda *_: os._exit(0 if serves else 1))
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    if sys.platform != "linux":
        sys.exit("nodectl: only Linux is supported")
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:  # Or a lock could land on a closed stream.
        os.set_inheritable(fd, True)
    os.close(fd)
    if not (sys.stdout and sys.stderr):
        nowhere = open(os.devnull, "w")  # noqa: SIM115 (for as long as we run)
        sys.stdout, sys.stderr = sys.stdout or nowhere, sys.stderr or nowhere
    try:
        gc.disable()  # What is imported stays. Collecting it, now and at exit, only takes time.
        from nodectl.cli.app import run

        gc.freeze()
        gc.enable()
        sys.exit(run())
    except KeyboardInterrupt:
        sys.exit(130)
