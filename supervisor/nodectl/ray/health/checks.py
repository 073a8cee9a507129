"""Runs the health checks of Ray's components, and carries out what the rules decide."""

import asyncio
import contextlib
import math
import os
import re
import socket
import time
from collections.abc import Mapping

from msgspec.structs import replace

from nodectl.config import ray_command
from nodectl.core import events as e
from nodectl.core import text
from nodectl.core.exits import Exit
from nodectl.core.records import VITAL_CHECKS, RayState
from nodectl.core.reports import ProcessEvidence
from nodectl.engine import blocking, probes
from nodectl.host.loop import until_tick
from nodectl.linux import procfs
from nodectl.linux.fs import check_error
from nodectl.ray import exits, roles
from nodectl.ray.health import heal_rules, kill_rules, rules
from nodectl.ray.health.rules import Failure, Setup, Thread
from nodectl.ray.messages import NodeInfo
from nodectl.ray.rpc import CallError
from nodectl.ray.run import CALL_TIMEOUT, RayRun
from nodectl.ray.session import logs


def setup_of(ray: RayRun) -> Setup:
    spec, settings = ray.spec, ray.settings
    return Setup(spec.address, settings.uses_redis, spec.watch, ray.uses_rocksdb, spec.watch_is_set)


def note_drop(ray: RayRun, entry: NodeInfo | None) -> None:
    """Record whether a worker node's GCS entry shows that the head cannot reach its raylet."""
    began = ray.state.components["raylet"].began
    if entry and not ray.is_head and (entry.state != "dead" or ray.context.last_pause() < began):
        ray.save(rules.after_drop(ray.state, entry, time.monotonic() - began))


def report_readiness(ray: RayRun) -> None:
    context, setup, now = ray.context, setup_of(ray), time.monotonic()
    if why := rules.why_not_ready(ray.state, setup, now):
        context.post(e.BecameUnready(context.run, why, outside=ray.state.standby))
    elif rules.is_ready(ray.state, setup, now):
        # A cluster keeps the name of its session for as long as it keeps its state.
        context.post(e.BecameReady(context.run, os.path.basename(ray.state.session or "")))


async def enforce(ray: RayRun, role: str, exited: Exit | None = None) -> Exit | None:
    """Carry out `kill_rules.decide` for a component. Return the run's exit, if this ends it."""
    context, spec = ray.context, ray.context.service.spec

    def decide(alone: bool = False) -> kill_rules.Verdict | None:
        return kill_rules.decide(
            ray.state, setup_of(ray), spec, role, exited, alone, time.monotonic()
        )

    # Do every await first, so that the state cannot change between the decision and the action.
    alone, quote, evidence = False, tuple[str, ...](), list[ProcessEvidence]()
    if decide() != decide(alone=True):
        with contextlib.suppress(CallError):
            alone = not await ray.other_nodes(CALL_TIMEOUT)
    if ((verdict := decide(alone)) and verdict.reason.failed) or exited:
        quote = await logs.quote(ray.state, role)
        subject = ray.state.components[role].identity[:1] if role in ray.state.components else ()
        evidence = [] if exited else await context.evidence(subject)
    if not context.service.serving:
        return exited if role in exits.VITAL else None
    match decide(alone):
        case "end ray", reason:
            context.save(replace(context.state, quote=quote))
            ended = kill_rules.explain_end(role, reason, quote, setup_of(ray))
            if exited:
                return ended
            context.give_up(ended)
        case "replace", reason:
            context.record_part(role, exits.titled(role, reason, quote), quote, evidence)
            ray.save(heal_rules.begun(ray.state, role, reason, spec, time.monotonic()))
        case "leave down", reason:
            context.record_part(role, exits.titled(role, reason, quote), quote, evidence)
            ray.save(heal_rules.after_exit(heal_rules.end(ray.state, role), role, reason.cause))
            if reason.failed:
                context.record("warning", heal_rules.why_left_down(ray.state, role))
    if exited and role not in ray.state.lost:
        ray.save(heal_rules.after_exit(ray.state, role, ray.state.healing[role].exit.cause))
    if role in exits.VITAL:
        report_readiness(ray)
    if role == "raylet":
        await enforce(ray, "autoscaler")
    return None


class Checks:
    def __init__(self, ray: RayRun) -> None:
        self._ray = ray
        self._listed_at = -math.inf
        self._asked_thread = {"plasma": _STORE_THREAD}
        """By check, the name of the thread that was last asked, unless that is the main one."""
        self._store_thread = 0
        self._asked_jobs = False
        """Whether the dashboard's last check got as far as the process of the Jobs API."""
        self._counted_at: dict[str, float] = {}

    async def repeat(self, name: str) -> None:
        ray, role = self._ray, "raylet" if name == "plasma" else name
        while True:
            began, timeout, failure = time.monotonic(), setup_of(ray).timing.timeout, None
            try:
                await self._ask(name, timeout)
            except CallError as error:
                blocking.raise_if_daemon_at_fault(began + 2 * timeout)  # Two calls may time out.
                failure = Failure(str(error), await self._threads(name) if error.silent else ())
            ray.context.mark_skipped(name, None)
            if name in exits.VITAL and name in ray.state.components:
                self._count_descriptors(name, at_once=failure is not None)
            ray.save(rules.after_check(ray.state, name, failure, began))
            if name in VITAL_CHECKS:
                report_readiness(ray)
            if failure:
                await enforce(ray, role)
            gap = rules.interval(ray.state, name, setup_of(ray), f"{ray.node_id} {began}")
            await asyncio.sleep(began + gap - time.monotonic() if failure else until_tick(gap))

    def _count_descriptors(self, role: str, at_once: bool) -> None:
        ray, now = self._ray, time.monotonic()
        if at_once or now > self._counted_at.get(role, -math.inf) + _COUNT_EVERY:
            self._counted_at[role] = now
            counts = procfs.descriptors(ray.state.components[role].identity[0])
            ray.save(rules.after_count(ray.state, role, *counts))

    async def _threads(self, name: str) -> list[Thread]:
        """Return the threads of the process that did not answer, if it is on this node."""
        component = self._ray.state.components.get("raylet" if name == "plasma" else name)
        pid = component.identity[0] if component else None
        if name == "dashboard" and self._asked_jobs:
            members = await self._ray.members()
            pid = next((p.pid for p in members if p.argv[0].startswith(_JOBS_TITLE)), pid)
        elif not component and name in heal_rules.OF_RAYLET:
            members = await self._ray.members()
            pid = next((p.pid for p in members if roles.agent(p.argv) == name), None)
        return _threads_of(pid, self._asked_thread.get(name)) if pid else []

    async def _ask(self, name: str, timeout: float) -> None:
        """Make one check. Raises `CallError` if it fails."""
        ray = self._ray
        if name == "raylet":
            config = await ray.raylet.check(timeout)
            if ray.state.ray_timeout is None:
                ray.save(replace(ray.state, ray_timeout=ray.settings.ray_timeout(config)))
                await ray.keep_token()  # An adopted run may have no stored token.
        elif name == "plasma":
            await self._ask_plasma(timeout)
        elif name == "gcs":
            await self._ask_gcs(timeout)
        elif name == "redis":
            leads = await ray.gcs.check_tables(timeout)
            ray.save(replace(ray.state, standby=not leads))
        elif name == "dashboard":
            self._asked_jobs = False
            await ask_component(ray.state, name, timeout)
            self._asked_jobs, token = True, ray.state.token or ""
            headers = {"Authorization": f"Bearer {token}"} if re.fullmatch("[!-~]+", token) else {}
            await _ask_http(ray.state, name, _JOBS_PATH, headers, timeout, "its Jobs API gave ")
        else:
            await ask_component(ray.state, name, timeout)

    async def _ask_gcs(self, timeout: float) -> None:
        ray = self._ray
        self._asked_thread.pop("gcs", None)
        ray.save(replace(ray.state, keeps_state=ray.is_head and ray.keeps_state))
        await (ray.gcs.check_main_thread if ray.is_head else ray.gcs.check)(timeout)
        if rules.needs_listing(ray.state, setup_of(ray), time.monotonic() - self._listed_at):
            if (gcs := ray.state.components.get("gcs")) and gcs.generation:
                with contextlib.suppress(CallError):  # A standby GCS refuses the lookup.
                    forgot = not await ray.gcs.values(b"session", [b"session_name"], timeout)
                    ray.save(replace(ray.state, forgot=forgot))
                    await enforce(ray, "gcs")
            if ray.state.joined:
                self._asked_thread["gcs"] = "node_manager_io"
                ours = await ray.gcs.node(ray.state.joined.node_id, timeout)
                state, drained = (ours.state, ours.was_drained) if ours else (None, False)
                note_drop(ray, ours)
                stopping = not ray.context.service.serving
                ray.save(rules.after_listing(ray.state, state, drained, stopping))
            self._listed_at = time.monotonic()
            report_readiness(ray)
            await enforce(ray, "raylet")

    async def _ask_plasma(self, timeout: float) -> None:
        ray, flags, session = self._ray, self._ray.state.raylet, self._ray.state.session
        assert flags
        needed = [flags.socket, flags.store_socket, *([f"{session}/logs"] if session else [])]
        try:
            gone = await blocking.call(_SOCKETS, lambda: tuple(filter(_is_gone, needed)), timeout)
            ray.save(replace(ray.state, gone_files=gone))
            # The store logs a warning for each of our connections, so connect only when in doubt.
            if gone or not self._is_store_idle():
                await _connect_to_store(flags.store_socket, timeout)
        except TimeoutError:
            why = f"the disk of {flags.store_socket} gave no answer in {text.duration(timeout)}"
            raise CallError(why) from None
        with contextlib.suppress(CallError):
            usage = await ray.raylet.store_usage(min(timeout, 1.0))
            ray.save(replace(ray.state, store=usage))

    def _is_store_idle(self) -> bool:
        """Return whether the store's thread waits for requests, and so is not stuck."""
        pid = self._ray.state.components["raylet"].identity[0]

        def is_store(tid: int) -> bool:
            thread = procfs.read(pid, f"task/{tid}/stat")
            return thread is not None and thread.name == _STORE_THREAD

        if not is_store(self._store_thread):  # Take the oldest: other threads inherit this name.
            self._store_thread = next(filter(is_store, procfs.thread_ids(pid)), 0)
        return procfs.wait_channel(self._store_thread) in _EPOLL


async def _connect_to_store(path: str, timeout: float) -> None:
    """Check that the store closes a connection. The kernel accepts one even for a frozen store."""
    connected = False
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as store:
            await blocking.call(_SOCKETS, lambda: store.connect(path), timeout)
            connected = True
            store.shutdown(socket.SHUT_WR)
            async with asyncio.timeout(timeout):
                await asyncio.get_running_loop().sock_recv(store, 1)
    except TimeoutError:
        if not connected:
            raise
        raise CallError(f"no answer in {text.duration(timeout)}", silent=True) from None
    except ConnectionResetError:
        pass
    except OSError as error:
        check_error(error)
        # EAGAIN: the listen backlog is full, because the store has stopped accepting.
        is_full = isinstance(error, BlockingIOError)
        raise CallError(f"{path}: {error.strerror or error}", silent=is_full) from None


def _is_gone(path: str) -> bool:
    try:
        os.stat(path)
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False


_PATH = "/api/healthz"
"""Needs no token. Any HTTP status passes: it shows that the server's event loop is running."""
_JOBS_PATH = "/api/version"
"""The cheapest request that the process of the Jobs API answers. It needs the token."""
_JOBS_TITLE = "ray-dashboard-JobHead"
_COUNT_EVERY = 9.0
_SOCKETS = "Ray's sockets"
_STORE_THREAD = "store.io"
_EPOLL = ("ep_poll", "do_epoll_wait")


async def ask_component(ray: RayState, name: str, timeout: float) -> None:
    """Check a component or an agent. Raises `CallError`."""
    component = ray.components.get(name)
    if component and (process := procfs.find(component.identity)) and process.state in "Tt":
        raise CallError("it is stopped by a signal or a debugger", silent=True)
    await _ask_http(ray, name, _PATH, {}, timeout)


async def _ask_http(
    ray: RayState, name: str, path: str, headers: Mapping[str, str], timeout: float, who: str = ""
) -> None:
    if address := _address(ray, name):
        try:
            async with asyncio.timeout(timeout):
                await probes.request(f"http://{address}{path}", headers=headers)
        except probes.ProbeError as error:
            raise CallError(str(error)) from None
        except TimeoutError:
            raise CallError(f"{who}no answer in {text.duration(timeout)}", silent=True) from None


def _address(ray: RayState, name: str) -> str | None:
    """Return the HTTP address of an agent or the dashboard, or None if it has none."""
    if ray.joined and ray.raylet and name in ray.joined.agent_ports:
        return text.join_address(ray.raylet.node_ip, ray.joined.agent_ports[name])
    argv = ray.components[name].argv if name == "dashboard" else ()
    port, host = ray_command.value(argv, "--port") or "", ray_command.value(argv, "--host") or ""
    if not port.isdecimal() or not int(port) or {"--disable-frontend", "--minimal"} & {*argv}:
        return None
    return text.join_address({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), int(port))


def _threads_of(pid: int, name: str | None) -> list[Thread]:
    """Return a process's threads, marking the oldest called `name`, or with None the main one.

    Only the oldest answers the check: the threads that it starts inherit its name.
    """
    found = list[Thread]()
    for tid in procfs.thread_ids(pid):
        if status := procfs.status(tid):
            runs = sum(int(n) for key, n in status.items() if key.endswith("ctxt_switches"))
            matches = status["Name"] == name if name else tid == pid
            answers = matches and not any(thread.answers for thread in found)
            found.append(Thread(answers, status["State"][0], procfs.wait_channel(tid), runs))
    return found
