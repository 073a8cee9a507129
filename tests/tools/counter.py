"""The service of the chaos test: it numbers its lines, and notes beside the log how far it got.

It has a child in another session that ignores SIGTERM. Both hold a lock, so a second copy of
the service finds out that it is one.
"""

import fcntl
import os
import signal
import sys
import time

LIFE = 600


def main(name):
    lock = os.open(f"{name}.lock", os.O_WRONLY | os.O_CREAT)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        with open("duplicates", "a") as file:
            print(name, file=file)
        sys.exit(1)
    if os.fork() == 0:
        os.setsid()
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        time.sleep(LIFE)
        return
    run = os.urandom(6).hex()
    progress = os.open(f"progress/{name}@{run}", os.O_WRONLY | os.O_CREAT)
    for number in range(LIFE * 50):
        os.write(1, f"{run} {number}\n".encode())
        os.pwrite(progress, b"%10d" % (number + 1), 0)
        time.sleep(0.02)


if __name__ == "__main__":
    main(sys.argv[1])
