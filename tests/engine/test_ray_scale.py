"""What nodectl costs a GCS in a large cluster, and how it judges a slow or unusual GCS."""

import ctypes
import shutil
import socket
import struct

import psutil
import pytest

import rays
from harness import free_port, held, holds_for, kill, wait_for

pytestmark = pytest.mark.workloads

SYS_PIDFD_OPEN, SYS_PIDFD_GETFD = 434, 438
REGISTER = """
    import grpc
    from ray.core.generated import gcs_pb2, gcs_service_pb2 as messages, gcs_service_pb2_grpc
    gcs = gcs_service_pb2_grpc.NodeInfoGcsServiceStub(grpc.insecure_channel("127.0.0.2:6379"))
    cluster_id = gcs.GetClusterId(messages.GetClusterIdRequest()).cluster_id
    cluster = [("ray_cluster_id", cluster_id.hex())]
    for number in range(3000):
        node = gcs_pb2.GcsNodeInfo(
            node_id=os.urandom(28), node_manager_address="127.0.0.9", node_manager_port=9
        )
        gcs.RegisterNode(messages.RegisterNodeRequest(node_info=node), metadata=cluster)
        gcs.UnregisterNode(messages.UnregisterNodeRequest(node_id=node.node_id), metadata=cluster)
"""


def traffic(pid):
    """The bytes that a process has received from the GCS, and the segments that it has sent."""
    syscall, received, sent = ctypes.CDLL(None).syscall, 0, 0
    with open(syscall(SYS_PIDFD_OPEN, pid, 0)) as process:
        for connection in psutil.Process(pid).net_connections("tcp"):
            if connection.raddr and connection.raddr.port == 6379:
                fd = syscall(SYS_PIDFD_GETFD, process.fileno(), connection.fd, 0)
                with socket.socket(fileno=fd) as copy:
                    info = copy.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 160)
                received += struct.unpack_from("Q", info, 128)[0]
                sent += struct.unpack_from("I", info, 156)[0]
    return received, sent


def bytes_for_each_call(node):
    daemon = node.status()["pids"]["daemon"]
    before = traffic(daemon)
    after = wait_for(lambda: (now := traffic(daemon))[1] >= before[1] + 60 and now, 60)
    return (after[0] - before[0]) / (after[1] - before[1])


def test_nodes_at_rest_move_no_more_bytes_among_3000_than_among_two(nodes):
    env = {"RAY_AUTH_MODE": "disabled", "RAY_maximum_gcs_dead_node_cached_count": "5000"}
    live = {"interval": 0.05, "timeout": 20}
    both = rays.head(nodes, env, live=live), rays.worker(nodes, env=env, live=live)
    rays.start_together(*both)
    among_two = list(map(bytes_for_each_call, both))
    with rays.driver(both[0], REGISTER) as registrar:
        rays.output(registrar, 200)
    assert len(both[0].client.nodes()["nodes"]) == 3002
    for node, before in zip(both, among_two, strict=True):
        assert bytes_for_each_call(node) <= 1.5 * before  # A whole list would be 1,000 times it.


@pytest.mark.parametrize("thread", ["gcs_server", "node_manager_io"])
def test_a_gcs_that_is_held_is_left_alone_and_one_in_a_deadlock_is_not(node, thread):
    rays.private(node, live={"interval": 0.3, "timeout": 1, "failures": 3})("start")
    [gcs] = node.pids(role="gcs")
    with held("freeze", rays.thread(gcs, thread)):
        wait_for(lambda: "it is traced" in node.service("ray")["detail"], 30, node.status)
        holds_for(lambda: node.service("ray")["state"] == "running", 9)
    node.wait("ray", ready=True, restarts=0)
    rays.deadlock(rays.thread(gcs, thread))
    cause = node.wait("ray", 60, restarts=1)["last_exit"]["cause"]
    assert "the GCS has not answered" in cause
    assert "which is a deadlock" in cause


def test_a_head_with_rocksdb_loses_no_state_with_its_gcs(nodes, folder):
    (folder / "tables").mkdir()
    node = nodes(env={"RAY_gcs_storage": "rocksdb", "RAY_gcs_storage_path": f"{folder}/tables"})
    deploy = {"type": "oneshot", "command": ["true"], "restart_with": ["ray"]}
    node.start(ray={"args": rays.SMALL_HEAD}, deploy=deploy)
    kill(*node.pids(role="gcs"))
    wait_for(lambda: (now := node.status())["ready"] and now["ray"]["restarts"]["gcs"], 60)
    [end] = node.events("component")
    assert end["message"] == "the GCS was killed by SIGKILL, not sent by nodectl"
    assert node.service("ray")["restarts"] == 0
    assert len(node.events("start", "deploy")) == 1


def test_a_standby_head_is_called_that_and_left_alone(nodes):
    if not shutil.which("redis-server"):
        pytest.skip("redis-server is not installed")
    address = f"127.0.0.1:{free_port()}"
    redis = ["redis-server", "--bind", "127.0.0.1", "--port", address[10:], "--save", ""]
    nodes("store").start(redis={"command": redis, "ready": {"tcp": address}})
    node = rays.private(nodes(env={"RAY_REDIS_ADDRESS": address}), live=rays.QUICK_PROBES)
    node("start")
    node("stop")
    node.env["RAY_ENABLE_GCS_LEADER_ELECTION"] = "1"
    node("start", "--no-wait")
    wait_for(lambda: "this head is a standby" in node.service("ray")["detail"], 60)
    holds_for(lambda: node.service("ray")["restarts"] == 0 and not node.status()["ready"], 4)
    assert all(check["ok"] for check in node.status()["ray"]["checks"].values())
