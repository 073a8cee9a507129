/* A stand-in for libnvidia-ml.so.1, with the signatures and return codes of nvml.h.
 *
 * The file $NVML_STAND_IN has a line "MINOR PID BYTES" for each process, or the word "hang".
 * GPUs 0 and 1 have each other's minor numbers, and GPU 2 has fallen off the bus.
 */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { SUCCESS = 0, INSUFFICIENT_SIZE = 7, GPU_IS_LOST = 15 };

typedef struct {
    unsigned pid;
    unsigned long long usedGpuMemory;
    unsigned gpuInstanceId, computeInstanceId;
} Process;

int nvmlInitWithFlags(unsigned flags) {
    if (fgetc(fopen(getenv("NVML_STAND_IN"), "r")) == 'h')
        sleep(60);
    return SUCCESS;
}

int nvmlShutdown(void) { return SUCCESS; }

int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = 3;
    return SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **device) {
    *device = (void *)(uintptr_t)(index + 1);
    return index == 2 ? GPU_IS_LOST : SUCCESS;
}

int nvmlDeviceGetMinorNumber(void *device, unsigned *minor) {
    *minor = 2 - (uintptr_t)device;
    return SUCCESS;
}

int nvmlDeviceGetComputeRunningProcesses_v3(void *device, unsigned *count, Process *processes) {
    FILE *file = fopen(getenv("NVML_STAND_IN"), "r");
    unsigned room = *count, minor;
    Process one = {0};
    *count = 0;
    while (fscanf(file, "%u %u %llu", &minor, &one.pid, &one.usedGpuMemory) == 3)
        if (minor == 2 - (uintptr_t)device && (*count)++ < room)
            processes[*count - 1] = one;
    fclose(file);
    return *count > room ? INSUFFICIENT_SIZE : SUCCESS;
}
