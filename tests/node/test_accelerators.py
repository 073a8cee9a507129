"""Accelerators, with stand-ins for their device files and for NVIDIA's library."""

import contextlib
import json
import os
import shutil
import subprocess
from pathlib import Path
from unittest import mock

import pytest

from harness import (
    NOBODY,
    SLEEP,
    TOOLS,
    held,
    is_alive,
    kill,
    python,
    running,
    shell,
    strangers,
    taking,
    wait_for,
)
from nodectl.cli import accelerators, top
from nodectl.core.order import StopRequest
from nodectl.core.records import Held, Holder
from nodectl.core.spec import ServiceSpec
from nodectl.host.folder import Folder
from nodectl.linux import procfs
from nodectl.observers.accelerators import holders
from nodectl.observers.accelerators import rules as accelerators_rules
from nodectl.observers.accelerators.watch import RELEASE_WITHIN, Accelerators, GpuMemory
from simulation import NO_SUCH_PID, simulated

NVML = "nodectl.observers.accelerators.nvml"
DEVICES = ["nvidia0", "nvidia1", "kfd", "dri/renderD128", "accel0", "vfio/7", "neuron0"]
OTHERS = ["nvidiactl", "nvidia-uvm", "dri/card0", "vfio/vfio", "dri/renderD129", "vfio/8"]
VENDORS = {
    "class/drm/renderD128/device": "0x1002",
    "class/drm/renderD129/device": "0x8086",
    "kernel/iommu_groups/7/devices/0000:00:04.0": "0x1ae0",
    "kernel/iommu_groups/8/devices/0000:00:05.0": "0x15b3",
}


@pytest.fixture
def stand_ins(folder):
    """In the tests' own mount namespace, cover /dev and two folders of /sys with files of ours."""
    covered = ["/sys/class", "/sys/kernel", "/dev"]
    for name in [*DEVICES, *OTHERS, "null", "zero", "urandom", "shm/file"]:
        (folder / "dev" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "dev" / name).touch()
    for path, vendor in VENDORS.items():
        (folder / "sys" / path).mkdir(parents=True)
        (folder / "sys" / path / "vendor").write_text(f"{vendor}\n")
    with contextlib.ExitStack() as undo:
        kept = [(f"/dev/{name}", f"{folder}/dev/{name}") for name in ("null", "zero", "urandom")]
        for source, target in [*kept, *((f"{folder}{path}", path) for path in covered)]:
            subprocess.run(["mount", "--no-mtab", "--rbind", source, target], check=True)
            undo.callback(subprocess.run, ["umount", "--no-mtab", "--lazy", target], check=True)
        yield


@pytest.fixture
def node(stand_ins, nodes, folder):
    """A node whose real nvidia-ml-py finds tools/nvml.c in place of NVIDIA's library."""
    if not shutil.which("gcc"):
        pytest.skip("gcc is not installed")
    library = folder / "libnvidia-ml.so.1"
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", library, TOOLS / "nvml.c"], check=True)
    (folder / "nvml").touch()
    return nodes(env={"LD_LIBRARY_PATH": str(folder), "NVML_STAND_IN": str(folder / "nvml")})


def driver_says(node, *lines):
    (node.folder / "nvml.new").write_text("\n".join(lines))
    (node.folder / "nvml.new").rename(node.folder / "nvml")


def held_by(node, service):
    return next(p["devices"] for p in node.client.processes() if p["service"] == service)


def test_the_files_of_each_make_count_and_no_others(stand_ins):
    with contextlib.ExitStack() as files:
        for name in DEVICES + OTHERS:
            files.enter_context(open(f"/dev/{name}"))
        [holder] = holders.holders(procfs.scan(), holders.present())
    assert (holder.pid, holder.devices) == (os.getpid(), sorted(DEVICES))


def test_a_holder_is_found_when_it_looks_defunct_and_its_file_was_made_anew(stand_ins):
    code = """if True:
        import ctypes, threading, time
        device = open("/dev/nvidia0")
        threading.Thread(target=time.sleep, args=[300]).start()
        ctypes.CDLL(None).pthread_exit(None)
    """
    with running(*python(code)) as child:
        wait_for(lambda: procfs.read(child.pid).state == "Z")
        os.unlink("/dev/nvidia0")
        Path("/dev/nvidia0").touch()
        [holder] = holders.holders(procfs.scan(), holders.present())
    assert (holder.pid, holder.devices) == (child.pid, ["nvidia0"])


@pytest.mark.filterwarnings("ignore::ResourceWarning")  # The hung process is not waited for.
def test_nvml_names_the_holders_whose_files_a_user_cannot_see(node, monkeypatch):
    def found(is_host):
        monkeypatch.setattr(holders, "sees_host_pids", lambda: is_host)
        with mock.patch.dict(os.environ, node.env), mock.patch("os.geteuid", return_value=NOBODY):
            return accelerators.foreign_holders(Folder(str(node.state)))

    with running(*SLEEP) as other:
        driver_says(node, f"1 {other.pid} 1")
        assert found(True) == [{"pid": other.pid, "command": "sleep 300", "devices": ["nvidia1"]}]
        assert found(False) == []
        driver_says(node, "hang")
        monkeypatch.setattr(accelerators, "_NVML_WITHIN", 0.5)
        with taking(at_most=10):
            assert found(True) == []


@pytest.mark.parametrize(("is_host", "running_by_then"), [(True, []), (False, ["a@2"])])
def test_a_restart_waits_for_the_memory_of_a_dead_process_that_no_look_saw(
    tmp_path, monkeypatch, is_host, running_by_then
):
    memory = {"nvidia0": {NO_SUCH_PID + 99: 1, os.getpid(): 1}}
    monkeypatch.setattr(GpuMemory, "read", mock.AsyncMock(return_value=memory))
    monkeypatch.setattr(holders, "foreign_holders", lambda *_: [])
    monkeypatch.setattr(holders, "sees_host_pids", lambda: is_host)
    with simulated(tmp_path, (ServiceSpec("a", "a", ("polite",)),)) as world:
        world.wait(1)
        world.engine.observers.add(Accelerators(world.engine))
        world.engine.state.devices["a"] = Held(1, 500, ("nvidia0",))
        world.run(world.operations.restart(["a"], StopRequest("test"), False, 1))
        world.wait(3)
        assert world.running() == running_by_then
        del memory["nvidia0"][NO_SUCH_PID + 99]
        world.wait(1)
        assert world.running() == ["a@2"]


def test_in_a_container_one_unknown_pid_discredits_all_figures():
    holders = [Holder(7, 0, ["nvidia0"]), Holder(8, 0, ["nvidia1"])]
    ours = {"nvidia0": {7: 100}, "nvidia1": {}}
    assert accelerators_rules.believable(ours, holders, is_host=False) == ours
    for hosts in ({"nvidia0": {7: 100, 4121: 5}}, {"nvidia0": {8: 100}}):
        assert accelerators_rules.believable(hosts, holders, is_host=False) == {}
        assert accelerators_rules.believable(hosts, holders, is_host=True) == hosts


def test_a_restart_waits_neither_for_an_old_neighbour_nor_for_another_device():
    known = Held(1, began=500).plus([Holder(7, 600, ["nvidia0"])])
    others = [Holder(3, 499, ["nvidia0"]), Holder(9, 700, ["nvidia1"])]
    assert (
        accelerators_rules.unreleased(known, others, {"nvidia0": {3: 100}, "nvidia1": {7: 1}}) == []
    )


def test_a_restart_waits_only_up_to_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(
        holders, "foreign_holders", lambda *_: [Holder(9, 700, ["neuron0"], "squatter")]
    )
    with simulated(tmp_path, (ServiceSpec("a", "a", ("polite",)),)) as world:
        world.wait(1)
        world.engine.observers.add(Accelerators(world.engine))
        world.engine.state.devices["a"] = Held(1, 500, ("neuron0",))
        world.run(world.operations.restart(["a"], StopRequest("test"), False, None))
        world.wait(RELEASE_WITHIN / 2)
        world.kill_daemon()
        world.start_daemon(Accelerators)
        world.wait(RELEASE_WITHIN / 2 - 1)
        assert world.running() == []
        world.wait(2)
        assert world.running() == ["a@2"]
        [warning] = [event.message for event in world.events() if event.kind == "warning"]
        assert warning == "starts after 10s although neuron0 is held by pid 9 (squatter)"


@pytest.mark.slow
def test_holders_are_shown_and_waited_for_and_a_hung_driver_blocks_nothing(node):
    node.start(model=shell("exec sleep 300 3</dev/nvidia0 4</dev/nvidia1"), plain=SLEEP)
    pid = node.service("model")["pid"]
    driver_says(node, f"1 {pid} {1 << 30}", f"1 {pid} {1 << 29}", f"0 {pid} {(1 << 64) - 1}")
    wait_for(lambda: held_by(node, "model") == {"nvidia0": None, "nvidia1": 3 << 29})
    assert "nvidia1 1.5 GiB, nvidia0" in node("ps").stdout
    assert held_by(node, "plain") == {}
    screen = top._body(node.status(), node.client.processes(), room=20, narrow=False)
    assert ["nvidia1 1.5 GiB" in line for line in screen] == [False, True, True, False, False]

    wait_for(lambda: json.loads((node.state / "node.json").read_text())["devices"])
    with running("sh", "-c", "exec sleep 300 </dev/nvidia0") as child:
        wait_for(lambda: "/dev/nvidia0" in procfs.open_paths(child.pid))
        named = f"nvidia0: held by pid {child.pid}, sleep 300, not of this node"
        why, doctor = node.spawn("why"), node.spawn("doctor")
        assert named in why.communicate()[0]
        assert named in doctor.communicate()[0]
        kill(pid)
        wait_for(lambda: f"nvidia0 is held by pid {child.pid}" in node.service("model")["detail"])
        assert is_alive(child.pid)
    wait_for(lambda: f"not freed the memory of pid {pid}" in node.service("model")["detail"])
    driver_says(node, "hang")
    node.wait("model", restarts=1, ready=True)
    assert not node.events("warning")

    with taking(at_most=8):
        assert held_by(node, "model") == {"nvidia0": None, "nvidia1": None}
        assert not node.status()["degraded"]
        assert "no process is left" in node("stop").stdout


@pytest.mark.slow
def test_a_call_that_is_stuck_in_the_driver_is_named_by_stop_and_hinders_no_start(node):
    node.start(model=shell("exec sleep 300 </dev/nvidia0"))
    driver_says(node, "hang")
    assert held_by(node, "model") == {"nvidia0": None}
    [pid] = wait_for(lambda: [p for p, argv in strangers().items() if NVML in argv])
    with held("exit", pid):
        said = node("stop", code=4)
        assert f"every service is gone, but nodectl's own pid {pid} (" in said.stdout + said.stderr
        assert "sweeping" not in node("start").stderr
        assert node.status()["ready"]
    assert "no process is left" in node("stop").stdout
