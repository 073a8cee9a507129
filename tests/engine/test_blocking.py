"""The one way to make a call that may never return."""

import asyncio
import concurrent.futures
import gc
import os
import re
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

import nodectl
from harness import no_descriptors, wait_for
from nodectl.engine import blocking, probes
from nodectl.linux import syscalls
from nodectl.linux.fs import OutOfResourcesError


def test_a_call_that_hangs_takes_one_thread_and_delays_no_other():
    async def scenario():
        for _ in range(3):
            with pytest.raises(TimeoutError, match="no answer from hung"):
                await blocking.call("hung", lambda: (calls.append(1), released.wait(20)), 0.05)
        assert await blocking.call("sound", lambda: "answer", 20) == "answer"
        released.set()
        assert await blocking.call("hung", lambda: len(calls), 20) == 1

    calls, released = [], threading.Event()
    asyncio.run(scenario())


def test_a_line_of_healthy_calls_is_served_in_order_and_is_no_timeout():
    async def scenario():
        def work(number):
            return lambda: (time.sleep(0.05), made.append(number))

        await asyncio.gather(*(blocking.call("slow", work(number), 1) for number in range(30)))

    made = []
    asyncio.run(scenario())
    assert made == [*range(30)]


def test_abandoned_calls_log_nothing_and_leave_no_thread(caplog):
    async def scenario():
        def fail():
            released.wait(20)
            raise ValueError

        calls = [blocking.call(f"disk {number}", fail, 0.05) for number in range(20)]
        ends = await asyncio.gather(*calls, return_exceptions=True)
        assert {type(end) for end in ends} == {TimeoutError}
        with pytest.raises(TimeoutError):  # Cancelled while it waits in line.
            await asyncio.wait_for(blocking.call("disk 0", lambda: late.append(1), 20), 0.05)

    late, released, before = [], threading.Event(), threading.active_count()
    asyncio.run(scenario())
    released.set()
    wait_for(lambda: threading.active_count() <= before)
    gc.collect()
    assert (late, caplog.records) == ([], [])


def test_a_lack_of_descriptors_is_told_from_other_errors(tmp_path):
    async def scenario():
        with pytest.raises(FileNotFoundError):
            await blocking.call("disk", (tmp_path / "none").read_text, 20)
        with no_descriptors(0), pytest.raises(OutOfResourcesError, match="no free file descriptor"):
            await blocking.call("disk", (tmp_path / "none").read_text, 20)

    asyncio.run(scenario())


def test_a_name_whose_lookup_hangs_delays_no_probe_of_another(monkeypatch):
    def look_up(host, *_, **__):
        if host != "localhost":
            released.wait(20)
        return [(0, 0, 0, "", (address, 0)) for address in ("127.0.0.2", "127.0.0.1")]

    async def scenario(port):
        dead = [asyncio.create_task(probes.tcp(f"dead{n}:{port}")) for n in range(50)]
        await asyncio.sleep(0)
        await asyncio.wait_for(probes.tcp(f"localhost:{port}"), 10)
        assert not any(task.done() for task in dead)

    released = threading.Event()
    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    with socket.create_server(("127.0.0.1", 0)) as server:
        asyncio.run(scenario(server.getsockname()[1]))
    released.set()


WITHOUT_PROCESSES = """
import asyncio, os, resource, sys, threading
from nodectl.engine import blocking, probes
from nodectl.store import threads

async def main():
    threads.keep_idle(1)
    os.setuid(int(sys.argv[1]))
    resource.setrlimit(resource.RLIMIT_NPROC, (1, 1))
    for resource_name, work in ("a", str), ("b", threading.Event().wait), ("c", str):
        try:
            print(repr(await blocking.call(resource_name, work, 1)))
        except Exception as error:
            print(type(error).__name__)

asyncio.run(main())
"""


def test_with_no_free_process_idle_threads_serve_and_a_stuck_one_delays_no_exit(nobody):
    argv = [sys.executable, "-c", WITHOUT_PROCESSES, str(nobody)]
    said = subprocess.run(argv, capture_output=True, text=True, timeout=60, check=True)
    assert (said.stdout.split(), said.stderr) == (["''", "TimeoutError", "OutOfResourcesError"], "")


def test_the_source_has_no_other_way():
    """The linter can ban `asyncio.to_thread`, but not a method of the loop."""
    other_ways = re.compile(r"to_thread|run_in_executor|ThreadPoolExecutor|loop\S*\.getaddrinfo")
    files = list(Path(nodectl.__file__).parent.rglob("*.py"))
    assert Path(blocking.__file__) in files
    assert [path.name for path in files if other_ways.search(path.read_text())] == []


def test_one_thread_can_make_files_as_another_user(folder, nobody):
    with concurrent.futures.ThreadPoolExecutor(1) as other:
        other.submit(os.getpid).result()  # A thread that began within the block would inherit it.
        with syscalls.files_as(nobody, nobody):
            (folder / "theirs").mkdir()
            other.submit((folder / "meanwhile").mkdir).result()
        (folder / "after").mkdir()
    owners = [(folder / name).stat().st_uid for name in ("theirs", "meanwhile", "after")]
    assert owners == [nobody, 0, 0]
