"""Prints the GPU memory of each process, as one line of JSON. The daemon runs it as a helper.

A call to a hung driver can be unkillable, even by SIGKILL, so the daemon itself never loads NVML.
"""

import contextlib
import json

import pynvml


def memory() -> dict[str, dict[int, int | None]]:
    found: dict[str, dict[int, int | None]] = {}
    for index in range(pynvml.nvmlDeviceGetCount()):
        with contextlib.suppress(pynvml.NVMLError):  # The GPU is lost, or we lack permission.
            device = pynvml.nvmlDeviceGetHandleByIndex(index)
            # The number in /dev/nvidiaN is the minor number, which need not be the index.
            users = found[f"nvidia{pynvml.nvmlDeviceGetMinorNumber(device)}"] = {}
            for process in pynvml.nvmlDeviceGetComputeRunningProcesses(device):
                size = process.usedGpuMemory
                users[process.pid] = size and size + (users.get(process.pid) or 0)
    return found


if __name__ == "__main__":
    pynvml.nvmlInit()
    print(json.dumps(memory(), separators=(",", ":")))
    pynvml.nvmlShutdown()
