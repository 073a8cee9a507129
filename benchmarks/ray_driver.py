"""ray_driver.py HEAD_ADDRESS WORKER_IP FIFO: run one task that prefers the worker node.

Each attempt at the task writes the address of its node to FIFO.
"""

import sys
import time
from pathlib import Path

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

LIFETIME = 120


@ray.remote(max_retries=1)
def attempt(report_to: str, seconds: float) -> None:
    Path(report_to).write_text(f"{ray.util.get_node_ip_address()}\n")
    time.sleep(seconds)


def main(address: str, worker_ip: str, fifo: str) -> None:
    head_ip = address.partition(":")[0]
    ray.init(address, _node_ip_address=head_ip)
    ids = {node["NodeManagerAddress"]: node["NodeID"] for node in ray.nodes() if node["Alive"]}

    def run_on(ip: str, report_to: str, seconds: float) -> None:
        preference = NodeAffinitySchedulingStrategy(ids[ip], soft=True)
        ray.get(attempt.options(scheduling_strategy=preference).remote(report_to, seconds))

    run_on(head_ip, "/dev/null", 0)  # So that the retry need not wait for a new worker process.
    run_on(worker_ip, fifo, LIFETIME)


if __name__ == "__main__":
    main(*sys.argv[1:])
