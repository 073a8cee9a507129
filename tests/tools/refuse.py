"""refuse.py CALL[,CALL...] ERRNO COMMAND...: run COMMAND with those system calls failing.

It installs a seccomp filter, as a sandbox does, so it holds for COMMAND's descendants alone.
"""

import ctypes
import errno
import os
import platform
import struct
import sys

EVERYWHERE = {"pidfd_send_signal": [424], "pidfd_open": [434], "close_range": [436]}
NUMBERS = {
    "x86_64": {
        "splice": [275],
        "memfd_create": [319],
        "flock": [73],
        "mknod": [133, 259],
        "bind": [49],
    },
    "aarch64": {"splice": [76], "memfd_create": [279], "flock": [32], "mknod": [33], "bind": [200]},
}
LOAD, JUMP_IF_EQUAL, RETURN = 0x20, 0x15, 0x06
FAIL, ALLOW = 0x0005_0000, 0x7FFF_0000
PR_SET_SECCOMP, PR_SET_NO_NEW_PRIVS, MODE_FILTER = 22, 38, 2

calls, error, *command = sys.argv[1:]
steps = [(LOAD, 0, 0, 0)]
for call in calls.split(","):
    for number in (EVERYWHERE | NUMBERS[platform.machine()])[call]:
        steps += [(JUMP_IF_EQUAL, 0, 1, number), (RETURN, 0, 0, FAIL | getattr(errno, error))]
steps.append((RETURN, 0, 0, ALLOW))
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
program = struct.pack("HP", len(steps), ctypes.addressof(code))
prctl = ctypes.CDLL(None).prctl
assert prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0
assert prctl(PR_SET_SECCOMP, MODE_FILTER, program, 0, 0) == 0
os.execvp(command[0], command)
