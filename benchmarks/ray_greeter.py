"""ray_greeter.py HEAD_ADDRESS FIFO: run one task on each worker node as soon as it is listed.

The task writes a line to FIFO.
"""

import sys
import time
from pathlib import Path

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

LIFETIME = 120


@ray.remote(max_retries=0)
def greet(report_to: str) -> None:
    Path(report_to).write_text("\n")


def main(address: str, fifo: str) -> None:
    head_ip = address.partition(":")[0]
    ray.init(address, _node_ip_address=head_ip)
    known = {node["NodeID"] for node in ray.nodes()}
    Path(fifo).write_text("\n")
    tasks, deadline = [], time.monotonic() + LIFETIME
    while time.monotonic() < deadline:
        for node_id in {node["NodeID"] for node in ray.nodes()} - known:
            known.add(node_id)
            there = NodeAffinitySchedulingStrategy(node_id, soft=False)
            tasks.append(greet.options(scheduling_strategy=there).remote(fifo))
        time.sleep(0.05)


if __name__ == "__main__":
    main(*sys.argv[1:])
