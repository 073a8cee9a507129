"""Ways to stop the worker node. A replacement has joined before, so that work can move there.

Plain Ray runs as `ray start --block`, which drains for 30 s on SIGTERM. `ray stop` would end every
node on the machine, so its signals are sent here, to the one node.
"""

import os
import signal

from compare.disturbances import Disturbance
from harness import is_alive, kill, wait_for

STOP_TIMEOUT = 90


def terminate_block(node):
    node.command.terminate()
    node.command.wait(STOP_TIMEOUT)


def ray_stop(node):
    [raylet] = node.pids("raylet")
    os.kill(raylet, signal.SIGTERM)
    wait_for(lambda: not is_alive(raylet), STOP_TIMEOUT)


def ray_stop_force(node):
    kill(*(process.pid for process in node.processes()))


def ray_restart(node):
    terminate_block(node)
    node.start()


def command(*words):
    return lambda node: node.nodectl(*words)


def ended_by(trigger):
    def stop(node):
        [launcher] = node.own_pids("launcher")
        trigger(node, launcher)
        wait_for(lambda: not is_alive(launcher), STOP_TIMEOUT)

    return stop


def stop(name, supervised, plain):
    def apply(cluster):
        leaver, cluster.worker = cluster.worker, cluster.add_worker()
        cluster.worker.start()
        (supervised if cluster.supervised else plain)(leaver)
        cluster.remove(leaver)

    return [Disturbance(name, 0, apply, chaos=False)]


def restart(cluster):
    """With no replacement: the work waits for the same node."""
    (command("restart", "ray") if cluster.supervised else ray_restart)(cluster.worker)


WINDOWS = [
    stop("stop-drained", command("stop"), terminate_block),
    stop("stop-timed-out", command("stop", "--grace-period=15s"), terminate_block),
    stop("stop-no-drain", command("stop", "--no-drain"), ray_stop),
    stop("stop-force", command("stop", "--force"), ray_stop_force),
    stop("stop-signal", ended_by(lambda _, pid: os.kill(pid, signal.SIGTERM)), terminate_block),
    stop("stop-spot", ended_by(lambda node, _: node.cloud.give_notice(30)), terminate_block),
    [Disturbance("stop-restart", 0, restart, chaos=False)],
]
