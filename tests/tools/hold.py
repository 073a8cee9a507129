"""Makes a process misbehave through ptrace, until this one is killed.

hold.py freeze TID   Stops one thread, and lets the others run.
hold.py exit PID     Holds the process at its exit, where not even SIGKILL can end it.
"""

import ctypes
import os
import signal
import sys

CONT, SEIZE, INTERRUPT = 7, 0x4206, 0x4207
TRACE_EXIT, EVENT_EXIT = 0x40, 6
WAIT_FOR_THREADS = 0x40000000

libc = ctypes.CDLL(None, use_errno=True)


def ptrace(request, tid, data=0):
    if libc.ptrace(request, tid, None, ctypes.c_long(data)) < 0:
        sys.exit(f"ptrace: {os.strerror(ctypes.get_errno())}")


def main(mode, tid):
    signal.alarm(120)
    ptrace(SEIZE, tid, TRACE_EXIT if mode == "exit" else 0)
    if mode == "freeze":
        ptrace(INTERRUPT, tid)
    print("held", flush=True)
    while os.WIFSTOPPED(status := os.waitpid(tid, WAIT_FOR_THREADS)[1]):
        if mode == "exit" and status >> 16 != EVENT_EXIT:
            libc.ptrace(CONT, tid, None, ctypes.c_long(0 if status >> 16 else os.WSTOPSIG(status)))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
