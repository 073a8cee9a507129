"""Worker deaths, Ray's own logs and the orphans of jobs, on one real head."""

import asyncio
import os
import signal
import subprocess
import sys
import textwrap

import pytest

import rays
from harness import SLEEP, is_alive, kill, running, wait_for
from nodectl.cli.ray_logs import Tail
from nodectl.core.records import Death, DeathTally, Owner
from nodectl.host.folder import Folder
from nodectl.linux import procfs
from nodectl.ray.messages import WorkerEntry
from nodectl.ray.session import files
from nodectl.ray.session import rules as session
from nodectl.ray.workers import deaths, owners
from nodectl.ray.workers import rules as workers

# Ray's monitor is the real one, but it reads this, so that no other load can set it off.
MEMINFO = "MemTotal: 4000000 kB\nMemFree: {0:8} kB\nMemAvailable: {0:8} kB\n" + "".join(
    f"{name}: 0 kB\n" for name in ("Buffers", "Cached", "Shmem", "Active", "Inactive")
)
ROOMY, FULL = MEMINFO.format(3500000), MEMINFO.format(1000)
WITH_MEMINFO = ["unshare", "-m", "sh", "-c", 'mount --bind meminfo /proc/meminfo && exec "$@"', "-"]

PRELUDE = """
import ctypes, os, pathlib, subprocess, sys, time, ray
folder = pathlib.Path({folder!r})
def mark(name, pid=None):
    (folder / f"{{name}}.tmp").write_text(str(pid or os.getpid()))
    (folder / f"{{name}}.tmp").rename(folder / name)
def until(name):
    while not (folder / name).exists():
        time.sleep(0.02)
def daemonize(name):
    script = "setsid sleep 300 & echo $! >$0.tmp; mv $0.tmp $0"
    subprocess.run(["sh", "-c", script, folder / name])
"""

HOG = """
    @ray.remote(max_retries=0)
    def hog():
        mark("hog")
        until("never")
    ray.wait([hog.remote()])
"""

CRASHES = """
    ray.init()
    @ray.remote(max_retries=0)
    def segfault():
        mark("segfault")
        print("reading with token=hunter2 \\x1b[2J")
        ctypes.string_at(0)
    @ray.remote
    class Engine:
        def leak(self):
            mark("engine")
            daemonize("of-actor")
    @ray.remote
    def leak():
        daemonize("of-task")
    @ray.remote(num_cpus=0)
    def unfinished():  # The raylet ends it with the job, which is no unexpected death.
        mark("unfinished")
        until("never")
    ray.wait([segfault.remote()])
    pending = unfinished.remote()
    until("unfinished")
    engine = Engine.remote()
    ray.get([engine.leak.remote(), leak.remote()])
    unmarked = dict(env={}, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    bare = subprocess.Popen(["/bin/sleep", "300"], start_new_session=True, **unmarked)
    mark("bare", bare.pid)
    until("finish")
    os._exit(0)
"""

RUNS_ON = """
    daemonize("wanted")
    print("under way", flush=True)
    mark("driver")
    until("never")
"""


def submit(node, name, code):
    script = node.folder / f"{name}.py"
    script.write_text(PRELUDE.format(folder=str(node.folder)) + textwrap.dedent(code))
    address = f"http://{node.status()['ray']['dashboard']}"
    argv = [rays.RAY_BIN / "ray", "job", "submit", "--no-wait", f"--address={address}"]
    argv += [f"--submission-id={name}", "--", rays.RAY_BIN / "python", script]
    # The node's agent, which takes the job, may not be listening yet.
    wait_for(lambda: subprocess.call(argv, env=node.env, stdout=subprocess.DEVNULL) == 0, 60)


def set_memory(node, content):
    with open(node.folder / "meminfo", "r+") as file:  # In place, and never seen half written.
        file.write(content)


def row(node, pid):
    return next(process for process in node.client.processes() if process["pid"] == pid)


def death_of(node, pid):
    return wait_for(lambda: [e for e in node.events("worker") if e["pid"] == pid], 30)[0]


@pytest.mark.ray
@pytest.mark.release
def test_deaths_are_explained_and_a_finished_jobs_orphans_are_swept(node):
    (node.folder / "meminfo").write_text(ROOMY)
    rays.private(node, args=[*rays.SMALL, "--num-cpus=2"], stop={"timeout": 3})
    node("start", under=WITH_MEMINFO)
    ray = node.status()["ray"]
    assert f"session:    {ray['session_dir']}\n" in node("status").stdout
    assert f"dashboard:  http://{ray['dashboard']}\n" in node("status").stdout

    with rays.driver(node, HOG) as job:
        hog = rays.marked(node, "hog")
        set_memory(node, FULL)
        wait_for(lambda: not is_alive(hog))
        set_memory(node, ROOMY)
        rays.output(job)
    death = death_of(node, hog)
    assert (death["cause"], death["owner"]["task"]) == ("memory_monitor", "hog")

    submit(node, "crashes", CRASHES)
    crashed = rays.marked(node, "segfault")
    death = death_of(node, crashed)
    assert (death["cause"], death["signal"]) == ("signal", "SIGSEGV")
    why = node("why").stdout
    assert f"ray: worker {crashed} (task segfault of job crashes) died of SIGSEGV\n" in why
    assert "  | reading with token=*** \n" in why
    assert "in segfault" in why

    submit(node, "runs-on", RUNS_ON)
    leaked = {name: rays.marked(node, name) for name in ("of-actor", "of-task", "bare")}
    wanted, driver = rays.marked(node, "wanted"), rays.marked(node, "driver")
    assert row(node, leaked["bare"])["owner"]["job"] == "crashes"
    assert row(node, rays.marked(node, "engine"))["owner"]["actor"] == "Engine"
    assert {one["outcome"] for one in node.json("sweep")["orphans"]} == {"spared"}

    kill(node.status()["pids"]["daemon"])
    (node.folder / "finish").touch()

    def reported():
        return {one["pid"]: one["owner"] for e in node.events("orphan") for one in e["orphans"]}

    wait_for(lambda: len(reported()) == 3, 60, lambda: node("ps").stdout)
    assert {pid: (o["job"], o["actor"], o["task"]) for pid, o in reported().items()} == {
        leaked["of-actor"]: ("crashes", "Engine", None),
        leaked["of-task"]: ("crashes", None, "leak"),
        leaked["bare"]: ("crashes", None, None),
    }
    assert "task leak of job crashes (ended)" in node("ps").stdout
    assert all(map(is_alive, leaked.values()))
    swept = {one["pid"]: one["outcome"] for one in node.json("sweep")["orphans"]}
    assert swept == dict.fromkeys(leaked.values(), "terminated") | {wanted: "spared"}
    assert not any(map(is_alive, leaked.values()))
    assert all(map(is_alive, [wanted, driver]))
    assert node.status()["ready"]
    # Beside the hog, the monitor may have taken an idle worker. Nothing else died unexpectedly.
    others = [event for event in node.events("worker") if event["cause"] != "memory_monitor"]
    assert [event["pid"] for event in others] == [crashed], node("events").stdout
    metrics = node.http("/metrics")[1]
    assert 'nodectl_ray_worker_deaths_total{cause="signal"} 1' in metrics
    assert "under way\n" in node("logs", "--pid", driver).stdout
    assert "`nodectl stop`" in node("logs", "ray").stderr

    node("stop", "--no-drain", "--reason", "maintenance")
    assert "nodectl's stop ended the running job runs-on" in node("why").stdout
    assert "reading with token=*** \n" in node("logs", "--pid", crashed).stdout
    assert "(raylet)" in node("logs", "ray.raylet").stdout
    assert '(did you mean "ray.raylet"?)' in node("logs", "raylet", code=2).stderr
    assert node("logs", "ray.gcs", "-n", "0").stdout == ""
    for role in ("gcs", "dashboard", "autoscaler", "agent"):
        assert node("logs", f"ray.{role}").stdout


@pytest.mark.slow
def test_rays_logs_are_followed_with_the_node_down_and_bad_input_is_named(node):
    logs = node.folder / "session_1" / "logs"
    logs.mkdir(parents=True)
    node.state.mkdir(parents=True, mode=0o700)
    assert "has no session of Ray" in node("logs", "ray.raylet", code=1).stderr
    files.record_session(Folder(str(node.state)), str(logs.parent), {})
    (log := logs / "raylet.out").write_bytes(b"one\ntwo --redis-password x \xff\x1b]0;t\x07\n")
    follower = node.spawn("logs", "ray.raylet", "-f", "-n", "1")
    assert follower.stdout.readline() == "two --redis-password *** \ufffd\\x1b]0;t\\x07\n"
    with log.open("a") as old:
        log.rename(logs / "raylet.out.1")
        old.write("three\n")
    log.write_text("four\n")
    assert [follower.stdout.readline(), follower.stdout.readline()] == ["three\n", "four\n"]
    (logs / "old").mkdir()
    (logs / "old" / f"worker-{'a' * 56}-01000000-99999999.out").write_text(":job_id:1\nmoved\n")
    assert node("logs", "--pid", 99999999).stdout == "moved\n"
    for words, code, message in [
        (["ray.raylett"], 2, 'Ray has no role "raylett" (did you mean "raylet"?)'),
        (["ray.plasma"], 2, 'Ray has no role "plasma" (there are raylet, gcs, '),
        (["ray.worker"], 2, "use `logs --pid`"),
        (["ray.gcs"], 1, "ray.gcs has no log on this node"),
        (["ray.raylet", "--since", "1m"], 2, "are for services"),
        (["ray.raylet", "--pid", "1"], 2, "give one of these"),
    ]:
        [line] = node("logs", *words, code=code).stderr.splitlines()
        assert message in line


@pytest.mark.parametrize("ending", ["", "\n"])
@pytest.mark.parametrize("count", [0, 1, 3, 700, 5000])
def test_the_last_lines_of_a_log_leave_out_rays_notes(folder, count, ending):
    lines = [f"{number} " + "x " * (number % 200) for number in range(1000)]
    (folder / "log").write_text("\n".join(f":task_name:f\n{line}" for line in lines) + ending)
    tail = Tail(str(folder / "log"), count)
    assert list(tail.lines(finish=True)) == lines[max(1000 - count, 0) :]
    tail.close()


def test_the_end_of_an_endless_line_is_shown_without_reading_all_of_it(folder):
    (folder / "log").write_bytes(b"1% \r" * (1 << 21) + b"done")
    tail = Tail(str(folder / "log"), 1)
    shown = "".join(tail.lines(finish=True))
    tail.close()
    assert shown.endswith("done")
    assert len(shown) < 1 << 21


TERMINATED = ("signal", "SIGTERM", None)


def ended(exit_type, detail="Worker unexpectedly exits with a connection error code 2."):
    return WorkerEntry("node", False, exit_type, detail)


@pytest.mark.parametrize(
    ("entry", "status", "oom_kill", "errors", "expected"),
    [
        (ended(4), -9, True, "", ("memory_monitor", None, None)),
        (ended(0), -9, True, "", ("kernel_oom", "SIGKILL", None)),
        (ended(0), None, True, "", ("kernel_oom", "SIGKILL", None)),
        (ended(0), -11, True, "", ("signal", "SIGSEGV", None)),
        (ended(0), -9, False, "", ("signal", "SIGKILL", None)),
        (ended(0), None, True, "*** SIGBUS received at time=1", ("signal", "SIGBUS", None)),
        (ended(0), 0, False, "", ("exit", None, 0)),
        (ended(0, "Worker exits with an exit code 3."), -9, False, "", ("exit", None, 3)),
        (ended(0, "exit code 1. The process receives a SIGTERM."), 1, False, "", TERMINATED),
        (ended(0), None, False, "", ("unknown", None, None)),
        (None, -6, False, "", ("signal", "SIGABRT", None)),
        (ended(1), -9, True, "", None),
        (ended(3), 0, False, "", None),
        (None, -9, False, "", None),
        (None, 0, False, "", None),
    ],
)
def test_the_cause_of_a_death(entry, status, oom_kill, errors, expected):
    verdict = workers.judge(entry, status, oom_kill, workers.crash_signal(errors, 7))
    assert (verdict and (verdict.cause, verdict.signal, verdict.code)) == expected


def crash_report(name, pid, function):
    line = f"*** {name} received at time=1798277138 on cpu 1 ***\n"
    logged = f"[2030-01-31 14:00:03,342 E {pid} 7] logging.cc:496: {line}"
    stack = "".join(f'  File "job.py", line 1 in {word}\n' for word in [function, *["outer"] * 20])
    return f"{line}{logged}Fatal Python error: {name}\n\nStack (most recent call first):\n{stack}"


def test_the_crash_of_a_workers_fork_is_not_the_workers():
    of_fork, own = crash_report("SIGBUS", 8, "load"), crash_report("SIGSEGV", 7, "train")
    assert workers.crash_signal(of_fork, 7) is None
    assert workers.last_output("", f"{of_fork}went on\n", crashed=False)[-1] == "went on"
    for errors in (of_fork + own, own + of_fork, of_fork + own.partition("\n")[0]):
        assert workers.crash_signal(errors, 7) == "SIGSEGV"
    assert '  File "job.py", line 1 in train' in workers.last_output(
        "", of_fork + own, crashed=True
    )


def test_pythons_own_report_names_the_signal_where_rays_handler_is_off():
    assert workers.crash_signal("Fatal Python error: Bus error\n\nStack", 7) == "SIGBUS"
    assert workers.crash_signal("Fatal Python error: init_fs_encoding", 7) is None


def test_a_crash_leaves_room_for_the_workers_own_words():
    frames = "".join(f"    @ {0x53ACBC + n:#18x}  (unknown)  PyObject_Call\n" for n in range(20))
    assert workers.last_output("", f"out of range\n{frames}", crashed=True) == ["out of range"]


def test_a_worker_that_became_an_actor_after_many_tasks_is_known_as_that(folder):
    path = folder / f"worker-{'a' * 56}-ffffffff-7.err"
    path.write_text(":job_id:01000000\n" + ":task_name:load\n" * 5000 + ":actor_name:Engine\n")
    owner = owners.worker_owner(session.output(str(path)))
    assert str(owner) == "actor Engine of job 01000000"


@pytest.mark.parametrize(
    "line",
    [
        "Killing leased worker because its owner died. worker_id=aa owner_worker_id=bb",
        "Killing leased worker because its owner died. owner_worker_id=bb worker_id=aa",
        '"Killing leased worker because its job finished.","worker_id":"aa","job_id":"01"',
        "The leased worker aa is killed because the owner process bb died.",
    ],
)
def test_the_raylets_log_names_the_worker_that_it_dismissed_and_not_the_dead_owner(line):
    assert workers.dismissed(f"{line}\nDisconnecting worker. worker_id=cc\n") == {"aa"}


def test_a_storm_of_deaths_is_counted_whole_and_recorded_sparingly():
    tally, told = DeathTally(), []
    for pid in range(3000):  # Ten a second.
        tally = tally.plus(Death(pid, "signal", "died", None, None, Owner(), [], 0))
        if (now := pid / 10) >= tally.rate_limit.next_at:
            told.append(tally.untold)
            tally = tally.told(now)
    assert len(told) == 10 + 9
    assert sum(1 + death.skipped for death in [*told, tally.untold]) == 3000
    assert (tally.counts, tally.untold.pid) == ({"signal": 3000}, 2999)


def test_the_end_of_a_process_that_is_not_our_child_is_awaited():
    code = f"import subprocess as s; p = s.Popen({SLEEP}); print(p.pid, flush=True); p.wait()"

    async def end(pid):
        waiting = asyncio.create_task(deaths.exit_status(procfs.identify(pid)))
        await asyncio.sleep(0)
        assert not waiting.done()
        os.kill(pid, signal.SIGUSR1)
        return await waiting

    with running(sys.executable, "-c", code, stdout=subprocess.PIPE) as parent:
        status = asyncio.run(end(int(parent.stdout.readline())))
    release = tuple(int(part.partition("-")[0]) for part in os.uname().release.split(".")[:2])
    assert status == -signal.SIGUSR1 or (status is None and release < (6, 15))
