"""Real servers: nginx, gunicorn and Celery."""

import os
import shutil
import signal
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from harness import free_port, is_alive, kill, python, wait_for

pytestmark = pytest.mark.slow

NGINX = """
pid nginx.pid;
error_log stderr;
worker_processes 2;
events {}
http {
    access_log off;
    client_body_temp_path temp; proxy_temp_path temp; fastcgi_temp_path temp;
    uwsgi_temp_path temp; scgi_temp_path temp;
    server { listen 127.0.0.1:%d; return 200 "%s"; }
}
"""
APP = """
import os, time

def app(environ, respond):
    if environ["PATH_INFO"] == "/slow":
        open("begun", "w").close()
        while not os.path.exists("go"):
            time.sleep(0.02)
    respond("200 OK", [])
    return [b"hello"]
"""
TASKS = """
import celery, os, time

app = celery.Celery(broker=os.environ["BROKER"])

@app.task(name="work")
def work():
    open("begun", "w").close()
    while not os.path.exists("go"):
        time.sleep(0.02)
    open("finished", "w").close()
"""


def program(name):
    return shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin") or pytest.skip(
        f"{name} is not installed"
    )


def get(port, path="/"):
    with urllib.request.urlopen(f"http://127.0.0.1:{port}{path}", timeout=30) as answer:
        return answer.read().decode()


def signalled(node, service):
    return [event["message"] for event in node.events("signal", service)]


def other_pid(path, than):
    """Wait until a pid file names another process."""

    def read():
        try:
            return (pid := int(path.read_text())) != than and pid
        except (OSError, ValueError):
            return None

    return wait_for(read)


@pytest.mark.parametrize("keys", [{}, {"pid_file": "nginx.pid"}], ids=["guessed", "named"])
def test_nginx_as_a_daemon_through_a_reload_a_new_binary_and_a_crash(node, keys):
    port, config, pid_file = free_port(), node.folder / "nginx.conf", node.folder / "nginx.pid"
    # Only a real root has another user to give the workers to.
    config.write_text("user root;" + NGINX % (port, "first"))
    command = [program("nginx"), "-p", node.folder, "-c", config, "-e", "stderr"]
    node.start(web={"command": command, "type": "forking", "ready": {"tcp": port}, **keys})
    first = other_pid(pid_file, None)
    assert (get(port), node.service("web")["pid"]) == ("first", first)

    config.write_text("user root;" + NGINX % (port, "second"))
    node("signal", "HUP", "web")
    wait_for(lambda: get(port) == "second")
    assert node.service("web")["pid"] == first

    node("signal", "USR2", "web")
    second = other_pid(pid_file, first)
    os.kill(first, signal.SIGQUIT)
    wait_for(lambda: not is_alive(first))
    node.wait("web", pid=second, ready=True, restarts=0)

    wait_for(lambda: len(psutil.Process(second).children()) == 2)
    workers = node.pids("web", "child")
    kill(second)  # Its workers would serve on for ever.
    service = node.wait("web", restarts=1, ready=True)
    assert service["last_exit"]["cause"].startswith("its master killed by SIGKILL")
    assert not any(map(is_alive, workers))
    assert (get(port), service["pid"]) == ("second", third := other_pid(pid_file, second))

    [report] = node.json("stop")["services"]
    assert (report["exit"]["code"], report["killed_count"]) == (0, 0)
    assert signalled(node, "web")[-1] == f"SIGTERM to {third}"


def test_gunicorn_as_a_daemon_hands_over_is_restarted_and_finishes_a_request(node):
    port, pid_file = free_port(), node.folder / "web.pid"
    (node.folder / "app.py").write_text(APP)
    node.start(
        web={
            "command": f"gunicorn --daemon --pid web.pid -w 2 -b 127.0.0.1:{port} app:app",
            "type": "forking",
            "pid_file": "web.pid",
            "ready": {"http": f"http://127.0.0.1:{port}/"},
            "stop": {"timeout": 30},
        }
    )
    first = node.service("web")["pid"]
    assert first == other_pid(pid_file, None)

    node("signal", "USR2", "web")
    second = other_pid(node.folder / "web.pid.2", None)
    os.kill(first, signal.SIGTERM)  # Only then does the new master take the pid file.
    node.wait("web", pid=second, ready=True, restarts=0)

    kill(second)
    assert node.wait("web", restarts=1, ready=True)["last_exit"]["signal"] == "SIGKILL"

    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(get, port, "/slow")
        wait_for((node.folder / "begun").exists)
        stop = node.spawn("stop")
        node.wait("web", state="terminating")
        (node.folder / "go").touch()
        assert (answer.result(), stop.wait()) == ("hello", 0)


@pytest.mark.parametrize("script", ["exec {}", "trap exit TERM; {}; true"])
def test_celery_finishes_a_task_in_the_second_half_of_its_stop_timeout(node, script):
    port, timeout = free_port(), 12
    env = {"BROKER": f"redis://127.0.0.1:{port}", "C_FORCE_ROOT": 1}
    (node.folder / "tasks.py").write_text(TASKS)
    redis = [program("redis-server"), "--port", port, "--bind", "127.0.0.1", "--save", ""]
    celery = "celery -A tasks worker -c 1 --without-mingle --without-gossip"
    send = python("import tasks; tasks.work.delay()")
    node.start(
        redis={"command": redis, "ready": {"tcp": port}},
        send={"command": send, "type": "oneshot", "env": env, "after": "redis"},
        worker={
            "command": ["sh", "-c", script.format(celery)],
            "env": env,
            "after": "redis",
            "stop": {"timeout": timeout},
        },
    )
    wait_for((node.folder / "begun").exists, 60, lambda: node.log("worker"))
    _keeper, *parents, _pool_worker = node.pids("worker")
    stop = node.spawn("stop")
    node.wait("worker", state="terminating")
    wait_for(lambda: node.service("worker")["seconds_left"] < timeout / 2 - 0.7)
    (node.folder / "go").touch()
    assert stop.wait() == 0
    assert (node.folder / "finished").exists(), node.log("worker")
    assert signalled(node, "worker") == [f"SIGTERM to {pid}" for pid in parents]
