"""Each supervisor, in its best configuration, driven through its own commands."""

import contextlib
import json
import socket
import textwrap
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from shutil import which
from typing import Any

import psutil

from sandbox import Command, TrialError, is_alive, wait_for


@dataclass(frozen=True)
class Work:
    """Replicas of one shell script. Every supervisor calls the service `work`."""

    script: str
    replicas: int = 1
    logged: bool = False
    """Its output goes to one file, not rotated. Otherwise the peers keep no log."""
    crashes: bool = False
    """It is to be restarted as soon as the supervisor can."""
    unruly: bool = False
    """It is to be stopped as thoroughly as the supervisor can, with SIGKILL after 1 s."""
    probe: Path | None = None
    """A program that nodectl runs as its liveness probe, 50 times a second at most."""


class Supervisor(ABC):
    name: str

    def __init__(self, parent: Path, work: Work) -> None:
        self.folder = parent / f"{self.name}-{work.replicas}"
        self.folder.mkdir()
        self.work = work
        self.program = self._write_script("work", work.script)
        self._configure()

    @abstractmethod
    def _configure(self) -> None: ...

    @abstractmethod
    def launch(self) -> None:
        """Begin from cold, and do not wait for the services."""

    def launched(self) -> None:  # noqa: B027 - most have no command to wait for
        """Wait for the command that `launch` began, if it is one that returns."""

    @abstractmethod
    def status(self) -> None: ...

    @abstractmethod
    def stop_services(self) -> None: ...

    @abstractmethod
    def shut_down(self) -> None:
        """Stop the services and the supervisor, and wait until it has exited."""

    @abstractmethod
    def own_pids(self) -> list[int]: ...

    @abstractmethod
    def log(self) -> Path: ...

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self.launch()
        self.launched()
        yield
        self.shut_down()

    def _begin(self, *words: object) -> Command:
        return Command(*words, cwd=self.folder)

    def _write(self, name: str, text: str) -> Path:
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def _write_script(self, name: str, script: str) -> Path:
        path = self._write(name, f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)
        return path


class Node:
    """The `nodectl` command, for the node whose state and config are in one folder."""

    def __init__(self, folder: Path, **env: str) -> None:
        self._folder = folder
        self._env = {"NODECTL_STATE_DIR": str(folder), **env}

    def begin(self, *words: str) -> Command:
        return Command("nodectl", *words, cwd=self._folder, **self._env)

    def __call__(self, *words: str) -> str:
        return self.begin(*words).wait()

    def json(self, *words: str) -> Any:
        return json.loads(self(*words, "--json"))

    def own_pids(self, keepers: bool = True) -> list[int]:
        own = ("launcher", "daemon", "warden", *(["keeper"] if keepers else []))
        return [found["pid"] for found in self.json("ps", "--all") if found["role"] in own]

    def http_address(self) -> str:
        return str(self.json("status")["endpoints"]["http"])


class Nodectl(Supervisor):
    name = "nodectl"
    containment = "auto"

    def _configure(self) -> None:
        self.node = Node(self.folder, NODECTL_CONTAINMENT=self.containment)
        work = self.work
        probe = f'exec = ["{work.probe}"], interval = "20ms", timeout = "10m"'
        self._write(
            "nodectl.toml",
            f"""
            [services.work]
            command = ["{self.program}"]
            replicas = {work.replicas}
            {'log = { size = "1GiB" }' if work.logged else ""}
            {'backoff = { first = "1ms", max = "1ms", reset = "1s" }' if work.crashes else ""}
            {'stop = { timeout = "1s" }' if work.unruly else ""}
            {f"live = {{ {probe} }}" if work.probe else ""}
            """,
        )

    def launch(self) -> None:
        self._start = self.node.begin("start")

    def launched(self) -> None:
        self._start.wait()

    def status(self) -> None:
        self.node("status")

    def stop_services(self) -> None:
        self.node("stop", "work")

    def shut_down(self) -> None:
        self.node("stop")

    def own_pids(self) -> list[int]:
        return self.node.own_pids()

    def log(self) -> Path:
        return self.folder / "default/logs/work.0.log"


class NodectlKeeper(Nodectl):
    name = "nodectl-keeper"
    containment = "keeper"


class NodectlCgroup(Nodectl):
    name = "nodectl-cgroup"
    containment = "cgroup"


class Peer(Supervisor):
    """Runs in the foreground, as under systemd, which spares it the time to daemonize."""

    def _serve(self, *words: object) -> None:
        self._server = psutil.Process(self._begin(*words).pid)

    def _await_exit(self) -> None:
        wait_for(lambda: not is_alive(self._server), f"{self.name} to exit")

    def own_pids(self) -> list[int]:
        return [self._server.pid]

    def log(self) -> Path:
        return self.folder / "work.log"


class Supervisord(Peer):
    name = "supervisord"

    def _configure(self) -> None:
        # One group, because it stops groups one after another.
        self._write(
            "supervisord.conf",
            f"""
            [supervisord]
            nodaemon = true
            silent = true
            loglevel = warn
            [unix_http_server]
            file = {self.folder}/control.sock
            [rpcinterface:supervisor]
            supervisor.rpcinterface_factory = supervisor.rpcinterface:make_main_rpcinterface
            [supervisorctl]
            serverurl = unix://{self.folder}/control.sock
            [program:work]
            command = {self.program}
            numprocs = {self.work.replicas}
            process_name = %(process_num)d
            startsecs = 0
            autorestart = true
            stopasgroup = true
            killasgroup = true
            stopwaitsecs = {1 if self.work.unruly else 10}
            redirect_stderr = true
            stdout_logfile = {self.log() if self.work.logged else "NONE"}
            stdout_logfile_maxbytes = 0
            """,
        )

    def _control(self, *words: str) -> Command:
        return self._begin("supervisorctl", "-c", "supervisord.conf", *words)

    def launch(self) -> None:
        self._serve("supervisord", "-c", "supervisord.conf")
        # Left alone, it sleeps for a second before it starts anything. Any request wakes it.
        wait_for((self.folder / "supervisord.pid").exists, "supervisord to listen")
        with socket.socket(socket.AF_UNIX) as knock:
            knock.connect(str(self.folder / "control.sock"))

    def status(self) -> None:
        self._control("status").wait()

    def stop_services(self) -> None:
        self._control("stop", "all").wait()

    def shut_down(self) -> None:
        self._control("shutdown").wait()
        self._await_exit()


class Circus(Peer):
    name = "circus"

    def _configure(self) -> None:
        stream = f"""
            stdout_stream.class = FileStream
            stdout_stream.filename = {self.log()}
            """
        self._write(
            "circus.ini",
            f"""
            [circus]
            endpoint = ipc://{self.folder}/control.sock
            pubsub_endpoint = ipc://{self.folder}/events.sock
            check_delay = {0.01 if self.work.crashes else 5}
            loglevel = warning
            [watcher:work]
            cmd = {self.program}
            numprocesses = {self.work.replicas}
            copy_env = true
            stop_children = {self.work.unruly}
            graceful_timeout = {1 if self.work.unruly else 10}
            {stream if self.work.logged else ""}
            """,
        )

    def _control(self, *words: str) -> None:
        endpoint = f"ipc://{self.folder}/control.sock"
        said = self._begin("circusctl", "--endpoint", endpoint, "--timeout", 30, *words).wait()
        if said.startswith("error"):  # It exits 0 all the same.
            raise TrialError(f"circusctl {words[0]}: {said}")

    def launch(self) -> None:
        self._serve("circusd", "circus.ini")

    def status(self) -> None:
        self._control("list", "work")

    def stop_services(self) -> None:
        self._control("stop", "--waiting", "work")

    def shut_down(self) -> None:
        self._control("quit")
        self._await_exit()


class S6(Peer):
    name = "s6"

    def _configure(self) -> None:
        for replica in range(self.work.replicas):
            service = f"scan/{replica}"
            script = self.work.script
            if self.work.unruly:  # It signals the leader alone, and leaves the group to `finish`.
                script = f"echo $$ >group\n{script}"
                self._write_script(f"{service}/finish", "kill -KILL -$(cat group)")
                self._write(f"{service}/timeout-kill", "1000")
            if self.work.crashes:  # It waits a second, unless the service has said it was ready.
                script = f"echo >&3\n{script}"
                self._write(f"{service}/notification-fd", "3")
            self._write_script(f"{service}/run", script)
            if self.work.logged:
                self._write_script(f"{service}/log/run", "exec s6-log -b s268435455 ./out")

    def _shell(self, script: str) -> None:
        self._begin("sh", "-ec", script).wait()

    def launch(self) -> None:
        self._serve("s6-svscan", "scan")

    def status(self) -> None:
        self._shell("for service in scan/*; do s6-svstat $service; done")

    def stop_services(self) -> None:
        self._shell("for service in scan/*; do s6-svc -d $service; done; s6-svwait -D scan/*")

    def shut_down(self) -> None:
        self._begin("s6-svscanctl", "-t", "scan").wait()
        self._await_exit()

    def own_pids(self) -> list[int]:
        return [self._server.pid, *(child.pid for child in self._server.children())]

    def log(self) -> Path:
        return self.folder / "scan/0/log/out/current"


def peers() -> list[type[Supervisor]]:
    return [Supervisord, Circus, *([S6] if which("s6-svscan") else [])]
