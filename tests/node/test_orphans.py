"""Orphans of plain services, with real processes, and the rules for Ray's."""

import json

import pytest

from harness import SLEEP, held, is_alive, kill, no_descriptors, running, shell, wait_for
from nodectl.core.records import Component, Lineage, Owner, Traced
from nodectl.core.run import Member
from nodectl.observers.orphans import rules as orphans
from nodectl.ray import roles
from nodectl.ray.workers import rules as owner_rules
from nodectl.ray.workers.rules import Marks

LEAK = "(setsid sleep 301 &); sleep 302 & exec sleep 300"
STUBBORN = (
    "(setsid sh -c \"trap '' TERM; touch deaf; while :; do sleep 0.2; done\" &); exec sleep 300"
)


def orphan_of(node, service):
    return wait_for(lambda: node.pids(service, "orphan"))[0]


@pytest.mark.slow
def test_an_orphan_is_reported_once_and_only_sweep_or_the_config_stops_it(node):
    node.start(
        warned=shell(LEAK),
        kept=shell(LEAK) | {"orphans": "keep"},
        stopped=shell(LEAK) | {"orphans": "stop", "orphan_grace": 0.5},
        forking=shell("(setsid sleep 303 &); (setsid sleep 304 &)") | {"type": "forking"},
    )
    warned, kept = orphan_of(node, "warned"), orphan_of(node, "kept")
    [event] = wait_for(lambda: node.events("orphan", "warned"))
    assert event["message"] == f"pid {warned} (sleep 301) has outlived its parent"
    [sent] = wait_for(lambda: node.events("signal"))
    assert (sent["service"], sent["processes"][0]["command"]) == ("stopped", "sleep 301")
    assert 'nodectl_service_orphans{service="warned"} 1' in node.http("/metrics")[1]

    kill(node.status()["pids"]["daemon"])
    others = set(node.pids()) - {warned}
    assert node("sweep", "--dry-run").stdout.splitlines() == [
        f"warned  would stop  pid {warned}, sleep 301",
        "would sweep 1 orphan",
    ]
    assert is_alive(warned)
    [swept] = node.json("sweep")["orphans"]
    assert (swept["pid"], swept["outcome"]) == (warned, "terminated")
    assert set(node.pids()) == others
    assert 'nodectl_service_orphans{service="warned"} 0' in node.http("/metrics")[1]
    assert sorted(event["service"] for event in node.events("orphan")) == ["stopped", "warned"]

    assert node("sweep", "forking").stdout == "nothing to sweep\n"
    assert [one["pid"] for one in node.json("sweep", "kept")["orphans"]] == [kept]
    assert 'no service is named "kpt"' in node("sweep", "kpt", code=2).stderr


@pytest.mark.slow
def test_a_sweep_that_loses_its_descriptors_and_its_daemon_still_ends_with_sigkill(node):
    node.start(one=shell(STUBBORN))
    wait_for((node.folder / "deaf").exists)
    deaf, leader = orphan_of(node, "one"), node.service("one")["pid"]
    daemon, sweep = node.status()["pids"]["daemon"], node.spawn("sweep", "-g", "2")
    stored = node.state / "node.json"
    wait_for(lambda: "kill_at" in json.dumps(json.loads(stored.read_text())["runs"]))
    with no_descriptors(daemon):
        assert "could not be read" in sweep.communicate()[1]
    kill(daemon)
    wait_for(lambda: node.pids("one", "orphan") + node.pids("one", "child") == [])
    assert not is_alive(deaf)
    assert is_alive(leader)
    assert node.events("signal")[-1]["signal"] == "SIGKILL"


@pytest.mark.slow
def test_a_sweep_names_a_survivor_and_ends_although_a_service_leaks_on(node):
    endless = "for i in $(seq 1500); do (sleep 1 &); sleep 0.02; done; exec sleep 300"
    node.start(one=shell(LEAK), leaky=shell(endless))
    stuck = orphan_of(node, "one")
    with held("exit", stuck):
        result = node.client.sweep(grace_period=0.1)
    assert (result["code"], result["message"]) == (4, "1 orphan outlasted SIGKILL")
    assert [one["pid"] for one in result["orphans"] if one["outcome"] == "survived"] == [stuck]
    assert "leaky" in {one["service"] for one in result["orphans"]}


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"orphans": "kill"}, "services.one.orphans: "),
        ({"orphan_grace": "soon"}, "services.one.orphan_grace: "),
        ({"orphans": "stop", "type": "forking"}, "a forking service has none"),
    ],
)
def test_a_bad_policy_is_named(node, table, message):
    node.configure(one={"command": SLEEP, **table})
    [line] = node("check", code=2).stderr.splitlines()
    assert message in line


def test_a_grace_time_that_nothing_uses_is_warned_of(node):
    node.configure(one={"command": SLEEP, "orphan_grace": 5})
    assert 'orphan_grace: has no effect without orphans = "stop"' in node("check").stdout


def test_ps_shows_age_and_logs_takes_a_pid_of_ours_alone(node):
    node.start(one=shell("echo hello; exec sleep 300"))
    [process] = node.json("ps")
    assert 0 < process["seconds"] <= node.status()["seconds"]
    assert node("ps").stdout.split()[8:10] == ["AGE", "COMMAND"]
    assert node("logs", "--pid", process["pid"]).stdout == "hello\n"
    with running(*SLEEP) as stranger:
        refused = node("logs", "--pid", stranger.pid, code=2)
    assert f"pid {stranger.pid} is no process of default" in refused.stderr
    refused = node("logs", "--pid", node.status()["pids"]["daemon"], code=2)
    assert f"is nodectl's daemon: see {node.state}/nodectl.log" in refused.stderr


# Ray's rules. Each PID is also the process's start time, and the keeper is PID 1.

RAYLET, WORKER = 10, 20
TASK = Owner("train", "02000000", task="load", worker=WORKER)
ACTOR = Owner("train", "02000000", actor="Engine", worker=WORKER)
COMMAND = Owner("train")


def process(pid, ppid=1, argv="sleep", pgid=None):
    return Member(pid, pid, ppid, [argv], pgid or pid)


def judged(*members, marks=(), known=(), ended=()):
    members = [process(RAYLET, argv="raylet", pgid=5), *members]
    marks = {pid: Marks(owner, True) for pid, owner in dict(marks).items()}
    components = {"raylet": Component((RAYLET, RAYLET), pgid=5)}
    owned = owner_rules.owners(members, marks, {(pid, pid): o for pid, o in dict(known).items()})
    orphaned = owner_rules.orphans(members, owned, marks, components)
    role = roles.assign(members, {"raylet": (RAYLET, RAYLET)})
    return owner_rules.lineages(members, role, owned, orphaned, ended)


@pytest.mark.parametrize(
    ("owner", "worker_lives", "job_ended", "abandoned"),
    [
        (TASK, True, True, False),
        (TASK, False, False, False),
        (TASK, False, True, True),
        (ACTOR, True, True, False),
        (ACTOR, False, False, True),
    ],
)
def test_an_orphan_is_abandoned_with_its_actor_or_its_job(
    owner, worker_lives, job_ended, abandoned
):
    worker = [process(WORKER, RAYLET, "ray::IDLE")] * worker_lives
    fork = process(30, argv="ray::load")  # A fork keeps the title of its worker.
    ended = [owner.job_id] * job_ended
    found = judged(*worker, fork, process(31, 30), marks={WORKER: owner, 30: owner}, ended=ended)
    assert found[30] == found[31] == Lineage("orphan", owner, abandoned, not abandoned)


@pytest.mark.parametrize("owner", [TASK, Owner("train", "02000000")])
def test_a_job_keeps_its_orphans_while_a_detached_actor_of_it_lives(owner):
    def verdict(job_id):
        marks = {25: Owner("train", job_id, "Replica", worker=25), 30: owner}
        actor = process(25, RAYLET, "ray::Replica")
        return judged(actor, process(30), marks=marks, ended=["02000000", "03000000"])[30]

    assert (verdict("02000000").spared, verdict("03000000").abandoned) == (True, True)


def test_an_orphan_of_a_jobs_command_is_spared_while_that_runs():
    job = [process(WORKER, RAYLET, "ray::JobSupervisor"), process(21, WORKER)]
    marks = {WORKER: Owner("01000000", "01000000", "JobSupervisor", None, WORKER), 21: COMMAND}
    other = Owner("done")
    found = judged(*job, process(30), process(31), marks=marks | {30: COMMAND, 31: other})
    assert (found[21], found[30].spared) == (Lineage("driver", COMMAND), True)
    assert found[31] == Lineage("orphan", other, abandoned=True)


def test_an_owner_is_remembered_or_taken_from_the_group_and_is_not_a_later_holder_of_its_pid():
    later = Member(WORKER, 99, RAYLET, ["ray::IDLE"], WORKER)
    marks = {WORKER: Owner(worker=WORKER)}
    assert judged(later, process(30), known={30: ACTOR}, marks=marks)[30].abandoned
    assert judged(process(30), process(31, pgid=WORKER), known={30: ACTOR})[31].owner == ACTOR


def test_an_orphan_with_no_owner_is_spared_while_older_work_goes_on():
    found = judged(process(15), process(WORKER, RAYLET), process(30), marks={WORKER: TASK})
    assert (found[15].abandoned, found[30].spared) == (True, True)


def test_a_worker_that_shows_nothing_still_keeps_its_orphans():
    silent = process(WORKER, RAYLET, "ray::IDLE")
    assert judged(silent, process(30))[30].spared
    assert judged(silent, process(30), known={30: ACTOR})[30].spared
    # While the supervisor's title cannot be read, its child is not known to be a driver.
    job = [process(WORKER, RAYLET, "[ray::JobSuperv]"), process(21, WORKER)]
    assert judged(*job, process(30), marks={21: COMMAND, 30: COMMAND})[30].spared


def test_a_wait_for_a_disk_does_not_save_an_abandoned_process():
    members = [Member(30, 30, 1, ["[dd]"], 30, False), process(31, 30), process(32)]
    unsure = dict.fromkeys([30, 31, 32], Lineage("orphan", spared=True))
    earlier = [Traced((30, 30), since=1.0), Traced((32, 32), since=1.0)]
    found = orphans.despite_disk_waits(earlier, members, unsure)
    assert [pid for pid in found if found[pid].abandoned] == [30, 31]


def test_rays_own_processes_are_no_orphans():
    found = judged(
        process(7),  # What a wrapper around `ray start` began.
        process(30, pgid=5),  # A component's daemon.
        Member(31, 31, 1, ["/bin/sh", "-c", "while kill -s 0 9; do sleep 1; done"], 31),
        process(32, argv="ssh: /tmp/ray_ssh_63a9f0ea7b/c21f969b5f/5d41402abc [mux]"),
        process(19, argv="conmon"),
        process(WORKER, 19, "ray::Engine"),
        marks={WORKER: ACTOR},
    )
    assert "orphan" not in {lineage.role for lineage in found.values()}
    assert judged(process(30, pgid=5), marks={30: None})[30].abandoned


def test_a_new_child_of_an_abandoned_process_shares_its_event_and_its_deadline():
    doomed = Traced((30, 30), since=1.0, told=True, kill_at=9.0)
    found = dict.fromkeys([30, 31, 32], Lineage("orphan", abandoned=True))
    records = orphans.after_look([doomed], [process(30), process(31, 30), process(32)], found, 5.0)
    assert records == (doomed, Traced((31, 31), None, 1.0, True, 9.0), Traced((32, 32), since=5.0))
