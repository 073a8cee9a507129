"""The `nodectl` command. It parses arguments, calls `control`, and prints the answers.

`app.py` lists the module of each command, and imports it only when that command is used.
`status` and `stop` must be quick, so the modules that they share with others import little.
"""

import gc
import os
import signal
import sys


def main() -> None:
    """Set up signals and standard streams, run the command, and exit with its code."""
    if os.getpid() == 1:  # For PID 1 the kernel drops a signal that has no handler.
        # A node that is stopped this early exits 0, unless it had a COMMAND, which has not run.
        serves = {"run", "--block"} & {*sys.argv} and "--" not in sys.argv
        signal.signal(signal.SIGTERM, lambda *_: os._exit(0 if serves else 1))
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    if sys.platform != "linux":
        sys.exit("nodectl: only Linux is supported")
    # Open /dev/null on any closed standard stream, so that the node's lock cannot be fd 0, 1 or 2.
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)
    if not (sys.stdout and sys.stderr):
        nowhere = open(os.devnull, "w")  # noqa: SIM115 (it stays open until we exit)
        sys.stdout, sys.stderr = sys.stdout or nowhere, sys.stderr or nowhere
    try:
        gc.disable()  # Modules are never garbage, so scanning them now and at exit wastes time.
        from nodectl.cli.app import run

        gc.freeze()
        gc.enable()
        sys.exit(run())
    except KeyboardInterrupt:
        sys.exit(130)
