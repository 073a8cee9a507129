"""Disks that fill up or hang, and the logs of dead workers."""

import contextlib
import json
import os
import subprocess
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

import rays
from harness import SLEEP, running, wait_for
from nodectl.core.spec import RaySpec, ServiceSpec
from nodectl.host.folder import Folder
from nodectl.observers.disks import measure as space
from nodectl.observers.disks import rules as disks
from nodectl.observers.disks.rules import Space
from nodectl.observers.disks.watch import Disks
from nodectl.ray.session import files
from simulation import NO_SUCH_PID, simulated


@pytest.fixture
def tmpfs(folder):
    def mount(options):
        (path := folder / "disk").mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", options, "tmpfs", path], check=True)
        undo.callback(subprocess.run, ["umount", "--lazy", path], check=True)
        return path

    with contextlib.ExitStack() as undo:
        yield mount


def write(path, size=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(bytes(size))
    return path


def complaint(*paths):
    found = space.measure(str(paths[0]))
    return disks.complaint(["temp", "spill.1"], found, space.survey([*map(str, paths)], found, 60))


def gauge(node, name):
    families = text_string_to_metric_families(node.http("/metrics")[1])
    [family] = [family for family in families if family.name == f"nodectl_disk_{name}"]
    return {sample.labels["folder"]: sample.value for sample in family.samples}


def test_the_largest_users_are_named_as_closely_as_explains_their_size(tmpfs):
    disk = tmpfs("size=1m")
    write(disk / "ray/session/logs/\x1b]0;huge", 400 << 10)
    for number in range(20):
        write(disk / f"ray/session/spilled/{number}", 12 << 10)
    write(disk / "theirs", 320 << 10)
    (disk / "ray/link").symlink_to(disk)
    assert complaint(disk / "ray", disk / "ray/session") == (
        "the disk of Ray's temp folder and Ray's spill folder is 94% full, with 64.0 KiB free;"
        f" largest: {disk}/ray/session/logs/\\x1b]0;huge (400 KiB),"
        f" {disk}/ray/session/spilled (240 KiB);"
        " 320 KiB is outside the node's folders"
    )


def test_a_deleted_file_is_named_with_its_holder_and_a_small_one_is_not_blamed(tmpfs):
    disk = tmpfs("size=1m")
    write(disk / "ray/small", 1)
    with open(write(disk / "store", 960 << 10)) as store, running(*SLEEP, stdin=store) as holder:
        store.close()
        assert complaint(disk / "ray").endswith("free; 960 KiB is outside the node's folders")
        (disk / "store").unlink()
        assert complaint(disk / "ray").endswith(
            f"free; largest: {disk}/store (960 KiB, deleted but open in pid {holder.pid}, sleep)"
        )


def test_a_disk_can_be_full_of_inodes(tmpfs):
    disk = tmpfs("size=1m,nr_inodes=100")
    for number in range(96):
        write(disk / f"many/{number}")
    assert complaint(disk).endswith(f"2 inodes free; largest: {disk}/many (97 inodes)")
    assert space.measure(f"{disk}/not/made/yet").share == 0.98


def test_trouble_is_told_once_without_flapping_and_a_hung_disk_hides_no_other(
    tmp_path, monkeypatch
):
    used = {"/spill": 95, "/dev/shm": 1}

    def measure(path):
        if (percent := used.get(path, 1)) is None:
            raise TimeoutError
        return Space(hash(path), percent, 100 - percent, 0, 0)

    def watch(engine):
        return Disks(engine, lambda: {"spill": "/spill"})

    def warnings(**now):
        used.update({"/spill": now.get("spill"), "/dev/shm": now.get("shm", 1)})
        world.wait(6)
        return world.operations.views.health().warnings

    monkeypatch.setattr(space, "measure", measure)
    with simulated(tmp_path, ()) as world:
        for _ in range(2):
            world.kill_daemon()
            world.start_daemon(watch)
            assert "spill folder is 95% full" in warnings(spill=95)[0]
        assert warnings(spill=89)
        hung, full = warnings(spill=92, shm=None)
        assert hung == "the disk of /dev/shm does not answer (/dev/shm)"
        assert "92% full" in full
        assert not warnings(spill=80)
        assert not warnings(spill=89)
        told = [event for event in world.events() if event.kind == "disk"]
        assert [(event.details.folders, event.details.trouble) for event in told] == [
            (["spill"], "full"),
            (["shm"], "silent"),
            (["shm"], None),
            (["spill"], None),
        ]
        assert told[-1].message == "the disk of Ray's spill folder is well again, with 20 B free"


@pytest.mark.slow
def test_a_full_state_disk_degrades_the_node_and_is_alerted(tmpfs, nodes):
    disk = tmpfs("size=1m")
    node = nodes(env={"NODECTL_STATE_DIR": str(disk)})
    node.start(node={"on_event": {"command": ["tee", "alert"], "kinds": ["disk"]}}, one=SLEEP)
    filler = node.state / "filler"
    subprocess.run(["dd", "if=/dev/zero", f"of={filler}"], capture_output=True, check=False)
    alert = node.folder / "alert"
    told = json.loads(wait_for(lambda: alert.exists() and alert.read_text()))["message"]
    assert f"the state folder is 100% full, with 0 B free; largest: {filler} (" in told
    status = node.status()
    assert (status["ready"], status["degraded"]) == (True, True)
    assert gauge(node, "full") == {"state": 1, "shm": 0}
    findings = {finding["check"]: finding["found"] for finding in node.json("doctor", code=1)}
    assert str(filler) in findings["degraded"]
    assert findings["state disk"].endswith("100% of its bytes in use")


def test_doctor_finds_a_spill_disk_that_lacks_inodes_before_a_start(tmpfs, node):
    disk = tmpfs("size=2g,nr_inodes=10")
    for number in range(8):
        write(disk / str(number))
    rays.private(node, args=[f"--object-spilling-directory={disk}/new"])
    [found] = [one for one in node.json("doctor", code=None) if one["check"] == "spill disk"]
    assert found["level"] == "warning"
    assert found["found"] == f"2.0 GiB free for {disk}/new, and 90% of its inodes in use"


def test_every_configured_spill_folder_is_watched(tmp_path):
    config = json.dumps({"type": "filesystem", "params": {"directory_path": ["/a", "b"]}})
    args = ("--temp-dir=/t", "--system-config", json.dumps({"object_spilling_config": config}))
    with simulated(tmp_path, (ServiceSpec("ray", "ray", ("ray",), ray=RaySpec(args)),)) as world:
        assert files.folders_in_use(world.engine.state, world.engine.folder) == {
            "temp": "/t",
            "spill": "/a",
            "spill.1": "/b",
        }


def test_only_the_unused_logs_of_dead_workers_on_this_machine_are_pruned(folder):
    session, state, dead = folder / "session_1", Folder(str(folder / "state")), NO_SUCH_PID
    logs = session / "logs"
    gone = [
        write(logs / name, 10)
        for name in (
            f"worker-ab-01000000-{dead}.out",
            f"worker-ab-01000000-{dead}.err.1",
            f"python-core-worker-ab_{dead}.log",
            f"old/worker-cd-{dead + 1}.out",
        )
    ]
    names = ["raylet.out", f"python-core-driver-ab_{dead}.log", f"worker-ef-{os.getpid()}.out"]
    kept = [write(logs / name, 10) for name in [*names, f"worker-ef-{dead + 2}.out", "../mine"]]
    (logs / f"worker-ff-{dead}.out").symlink_to(kept[-1])
    files.record_session(state, str(session), {})

    def pruned(**options):
        return [p.why or (p.bytes, p.workers) for p in files.prune(state, **options) if p.workers]

    with open(kept[-2]) as inherited, running(*SLEEP, stdin=inherited):
        foreign = write(session / "sockets/raylet.1")
        assert "raylet.1 is another node's" in pruned(dry_run=False)[0]
        foreign.unlink()
        assert pruned(dry_run=False, older_than=3600) == []
        assert pruned(dry_run=True) == [(40, 2)]
        os.utime(gone[0], (0, 0))
        assert pruned(dry_run=False, older_than=3600) == [(10, 1)]
        assert pruned(dry_run=False) == [(30, 2)]
    assert not [path for path in gone if path.exists()]
    assert [path.stat().st_size for path in kept] == [10] * 5


def test_prune_refuses_where_it_cannot_see_the_nodes_processes(node):
    node.start(one=SLEEP)
    log = write(node.folder / f"session_1/logs/worker-ab-{node.service('one')['pid']}.out")
    files.record_session(Folder(str(node.state)), str(log.parent.parent), {})
    sidecar = ["unshare", "--pid", "--fork", "--mount-proc"]
    assert "runs in another container" in node("prune", under=sidecar, code=1).stderr
    assert log.exists()
    assert "removed" in node("prune").stdout


_SPILL = """
    @ray.remote(max_calls=1)
    def chatter():
        sys.stderr.write("x" * 100_000)
        return os.getpid()
    print(ray.get(chatter.remote()))
    kept = [ray.put(bytes(10_000_000)) for _ in range(7)]
    while len(kept) < 20 and not (folder / "enough").exists():
        try:
            kept.append(ray.put(bytes(10_000_000)))
        except Exception:
            break
    until("enough")
"""


@pytest.mark.ray
def test_a_full_spill_disk_degrades_the_node_and_a_live_session_can_be_pruned(tmpfs, node):
    disk = tmpfs("size=40m")
    rays.private(
        node, args=[*rays.SMALL_HEAD, "--num-cpus=1", f"--object-spilling-directory={disk}"]
    )
    node.start()
    assert not node.status()["degraded"]
    with rays.driver(node, _SPILL) as job:
        dead = int(job.stdout.readline())
        [warning] = wait_for(lambda: node.status()["warnings"], 60)
        assert warning.startswith("the disk of Ray's spill folder is ")
        assert f"largest: {disk}/ray_spilled_objects" in warning
        assert gauge(node, "full") == {"state": 0, "shm": 0, "temp": 0, "spill": 1}
        assert gauge(node, "free_bytes")["spill"] < 5 << 20

        logs = Path(node.status()["ray"]["session_dir"], "logs")
        wait_for(lambda: not os.path.exists(f"/proc/{dead}"))
        assert list(logs.rglob(f"worker-*-{dead}.err"))
        [row] = [row for row in node.json("prune") if row["workers"]]
        assert row["removed"]
        assert row["bytes"] > 100_000
        assert not list(logs.rglob(f"*worker*[-_]{dead}.*"))
        assert (logs / "raylet.out").exists()
    for partial in disk.glob("ray_spilled_objects*/*"):  # Ray leaves what it failed to finish.
        partial.unlink(missing_ok=True)
    assert rays.runs_a_task(node)
    wait_for(lambda: not node.status()["degraded"], 60)
    assert len(node.events("disk")) == 2
