"""Makes a process misbehave through ptrace, until this one is killed.

hold.py freeze TID   Stops one thread, and lets the others run.
hold.py exit PID     Holds the process at its exit, where not even SIGKILL can end it.
hold.py deadlock TID Leaves one thread asleep for good, with no debugger attached. For x86-64.
"""

import ctypes
import os
import signal
import sys

CONT, GETREGS, SETREGS, DETACH, SEIZE, INTERRUPT, SETSIGMASK = 7, 12, 13, 17, 0x4206, 0x4207, 0x420B
RAX, ORIG_RAX, RIP, SYS_PAUSE = 10, 15, 16, 34
TRACE_EXIT, EVENT_EXIT = 0x40, 6
WAIT_FOR_THREADS = 0x40000000

libc = ctypes.CDLL(None, use_errno=True)


def ptrace(request, tid, data=0, address=0):
    if libc.ptrace(request, tid, ctypes.c_long(address), ctypes.c_long(data)) < 0:
        sys.exit(f"ptrace: {os.strerror(ctypes.get_errno())}")


def deadlock(tid):
    """Catch the thread in a system call, and have it call `pause` instead, with signals blocked."""
    registers, mask = (ctypes.c_long * 27)(), ctypes.c_long(-1)
    ptrace(SEIZE, tid)
    while True:
        ptrace(INTERRUPT, tid)
        os.waitpid(tid, WAIT_FOR_THREADS)
        ptrace(GETREGS, tid, ctypes.addressof(registers))
        if registers[ORIG_RAX] >= 0:
            break
        ptrace(CONT, tid)
    registers[RAX], registers[ORIG_RAX] = SYS_PAUSE, -1
    registers[RIP] -= 2  # The length of the `syscall` instruction.
    ptrace(SETREGS, tid, ctypes.addressof(registers))
    ptrace(SETSIGMASK, tid, ctypes.addressof(mask), ctypes.sizeof(mask))
    ptrace(DETACH, tid)


def main(mode, tid):
    signal.alarm(120)
    if mode == "deadlock":
        deadlock(tid)
        return
    ptrace(SEIZE, tid, TRACE_EXIT if mode == "exit" else 0)
    if mode == "freeze":
        ptrace(INTERRUPT, tid)
    print("held", flush=True)
    while os.WIFSTOPPED(status := os.waitpid(tid, WAIT_FOR_THREADS)[1]):
        if mode == "exit" and status >> 16 != EVENT_EXIT:
            libc.ptrace(CONT, tid, None, ctypes.c_long(0 if status >> 16 else os.WSTOPSIG(status)))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
