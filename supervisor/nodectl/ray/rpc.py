"""Calls to the GCS and to a raylet. Each has a timeout, and fails with `CallError`."""

import functools
import time
from collections.abc import Sequence
from typing import Any, Literal

import grpc
from msgspec import Struct

from nodectl.core import text
from nodectl.core.ray import output
from nodectl.core.ray.deaths import WorkerEntry
from nodectl.core.ray.work import Actor, Work, Worker
from nodectl.core.ray_state import StoreUsage
from nodectl.engine.grpc_probe import GRPC_OPTIONS, keep_running
from nodectl.engine.protobuf import HEALTH_CHECK, HealthReply, HealthRequest, HealthStatus
from nodectl.engine.shortage import HinderedError
from nodectl.ray import messages
from nodectl.ray.messages import CLASSES
from nodectl.ray.settings import Settings

_REFUSALS = (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED)
_PASSIVE = "passive (read-only) mode"
_WORKER_ID_SIZE = 28
_LAST_RESULT_INDEX = 100_000_000
"""An object's id ends with an index. A task's results are numbered first, then what it puts."""


class CallError(Exception):
    def __init__(self, why: str, *, refused: bool = False, unknown: bool = False) -> None:
        super().__init__(why)
        self.refused = refused
        """Our credentials were refused, so trying again will not help."""
        self.unknown = unknown
        """This release of Ray has no such call."""


class NodeInfo(Struct, frozen=True):
    """One entry of the GCS's list of nodes."""

    id: str
    state: Literal["alive", "draining", "dead"]
    address: str = ""
    hostname: str = ""
    port: int = 0
    raylet_socket: str = ""
    started_ms: int = 0
    is_head: bool = False
    totals: dict[str, float] = {}
    death_reason: int = 0
    death_text: str = ""
    agent_ports: dict[str, int] = {}

    @classmethod
    def of(cls, node: Any) -> "NodeInfo":
        draining = node.snapshot.state == messages.SNAPSHOT_DRAINING
        agents = {
            "dashboard-agent": node.dashboard_agent_port,
            "runtime-env-agent": node.runtime_env_agent_port,
        }
        return cls(
            id=node.id.hex(),
            state="dead"
            if node.state == messages.NODE_DEAD
            else "draining"
            if draining
            else "alive",
            address=node.address,
            hostname=node.hostname,
            port=node.port,
            raylet_socket=node.raylet_socket,
            started_ms=node.started_ms,
            is_head=node.is_head,
            totals={amount.name: amount.value for amount in node.totals},
            death_reason=node.death.reason,
            death_text=node.death.text,
            agent_ports={name: port for name, port in agents.items() if port > 0},
        )

    @property
    def was_drained(self) -> bool:
        return self.death_reason in messages.DEATH_DRAINED or output.REMOVED in self.death_text


class Job(Struct, frozen=True):
    ended: bool
    submission: str | None


class Peer:
    def __init__(self, address: str, settings: Settings) -> None:
        self.address = address
        self._settings = settings
        self._channel: grpc.aio.Channel | None = None

    def _open(self) -> grpc.aio.Channel:
        if self._channel is None:
            try:
                keep_running()
                tls = self._settings.tls()
            except HinderedError as error:
                raise CallError(str(error)) from None
            except ValueError as error:
                raise CallError(str(error), refused=True) from None
            self._channel = (
                grpc.aio.secure_channel(
                    self.address, grpc.ssl_channel_credentials(*tls), GRPC_OPTIONS
                )
                if tls
                else grpc.aio.insecure_channel(self.address, GRPC_OPTIONS)
            )
        return self._channel

    def disconnect(self) -> None:
        """Drop the channel, so that the next call resolves the name again and skips any backoff."""
        self._channel = None

    async def _call(self, path: str, request: Any, reply: Any, timeout: float) -> Any:
        token = self._settings.token()
        if not (token.isascii() and token.isprintable()):
            source = self._settings.token_source
            raise CallError(f"the token in {source} is not one line of ASCII", refused=True)
        channel = self._open()
        method = channel.unary_unary(path, type(request).SerializeToString, reply.FromString)
        metadata = (("authorization", f"Bearer {token}"),) if token else ()
        try:
            return await method(request, timeout=timeout, metadata=metadata)
        except grpc.aio.AioRpcError as error:
            self.disconnect()
            raise self._explain(error, timeout, token) from None

    def _explain(self, error: grpc.aio.AioRpcError, timeout: float, token: str) -> CallError:
        source = self._settings.token_source
        if error.code() in _REFUSALS:
            why = f"it refuses the token in {source}" if token else f"it wants a token in {source}"
            return CallError(f"{why} (use the head's)", refused=True)
        if error.code() is grpc.StatusCode.DEADLINE_EXCEEDED:
            return CallError(f"no answer in {text.duration(timeout)}")
        if error.code() is grpc.StatusCode.UNIMPLEMENTED:
            return CallError("it has no such call", unknown=True)
        details = error.details() or error.code().name
        if "SSL_ERROR_SSL" in details or "CERTIFICATE_VERIFY_FAILED" in details:
            reason = text.shorten(text.printable(details.rpartition("routines:")[2]), 100)
            advice = "RAY_USE_TLS and the certificates must match the head's"
            return CallError(f"TLS failed: {reason.strip(':')} ({advice})", refused=True)
        if "Connection refused" in details:
            details = "connection refused"
        elif "resolving" in details or "DNS" in details:
            details = "its name does not resolve"
        details = details.rpartition("last error: ")[2]
        return CallError(text.shorten(text.printable(details.replace(token or "\0", "***")), 200))

    async def _ray(self, method: str, reply: str, timeout: float, request: Any = None) -> Any:
        request = CLASSES["Empty"]() if request is None else request
        answer = await self._call(f"/ray.rpc.{method}", request, CLASSES[reply], timeout)
        if (status := getattr(answer, "status", None)) and status.code:
            raise CallError(text.printable(status.message))
        return answer


class Gcs(Peer):
    _entry: NodeInfo | None = None
    """Our last entry from a GCS that cannot be asked for one node."""

    async def check(self, timeout: float) -> None:
        answer = await self._call(HEALTH_CHECK, HealthRequest(), HealthReply, timeout)
        if answer.status != HealthStatus.SERVING:
            raise CallError("it is not serving")

    async def check_tables(self, timeout: float) -> bool:
        """Have the GCS look up a key. Return False if it is a standby, which refuses to."""
        # The list of nodes comes from memory. A key is looked up where the tables are stored.
        key = CLASSES["Key"](key=b"nodectl")
        try:
            await self._ray("InternalKVGcsService/InternalKVExists", "Outcome", timeout, key)
        except CallError as error:
            if _PASSIVE not in str(error):
                raise
            return False
        return True

    async def nodes(self, timeout: float) -> list[NodeInfo]:
        """Return every entry. This grows with the cluster, so it must not be repeated."""
        answer = await self._ray("NodeInfoGcsService/GetAllNodeInfo", "Nodes", timeout)
        return [NodeInfo.of(node) for node in answer.nodes]

    async def node(self, node_id: str, timeout: float) -> NodeInfo | None:
        """Return one node's entry, or None if there is none. The cost is that of one entry."""
        if (entry := self._entry) and entry.id == node_id and await self._is_alive(entry, timeout):
            return entry
        wanted = CLASSES["NodeId"](id=bytes.fromhex(node_id))
        query = CLASSES["NodeQuery"](ids=[wanted], old_id=wanted)
        answer = await self._ray("NodeInfoGcsService/GetAllNodeInfo", "Nodes", timeout, query)
        found = next((NodeInfo.of(node) for node in answer.nodes if node.id == wanted.id), None)
        self._entry = found if len(answer.nodes) > 1 else None
        return found

    async def _is_alive(self, node: NodeInfo, timeout: float) -> bool:
        request = CLASSES["Addresses"](addresses=[f"{node.address}:{node.port}"])
        answer = await self._ray("NodeInfoGcsService/CheckAlive", "Liveness", timeout, request)
        return any(answer.alive)

    async def has_nodes(self, timeout: float) -> bool:
        query = CLASSES["NodeQuery"](limit=1)
        answer = await self._ray("NodeInfoGcsService/GetAllNodeInfo", "Nodes", timeout, query)
        return bool(answer.nodes)

    async def available(self, timeout: float) -> dict[str, dict[str, float]]:
        method = "NodeResourceInfoGcsService/GetAllAvailableResources"
        answer = await self._ray(method, "AllAvailable", timeout)
        return {node.id.hex(): {a.name: a.value for a in node.amounts} for node in answer.nodes}

    async def actor(self, actor_id: bytes, timeout: float) -> Actor:
        method, request = "ActorInfoGcsService/GetActorInfo", CLASSES["Id"](id=actor_id)
        actor = (await self._ray(method, "ActorReply", timeout, request)).actor
        return Actor(
            module=actor.descriptor.python.module,
            cls=actor.cls,
            restarts=actor.max_restarts != 0,
            in_group=_is_id(actor.group),
            needs={amount.name: amount.value for amount in actor.needs},
        )

    async def job(self, job_id: str, timeout: float) -> Job | None:
        query = CLASSES["JobQuery"](id=job_id, skip_submission=True, skip_tasks=True)
        answer = await self._ray("JobInfoGcsService/GetAllJobInfo", "Jobs", timeout, query)
        for job in answer.jobs:
            if job.id.hex() == job_id:
                metadata = {entry.name: entry.value for entry in job.config.metadata}
                return Job(job.ended, metadata.get("job_submission_id"))
        return None

    async def dashboard(self, timeout: float) -> str | None:
        """Return the address of the cluster's dashboard, as the head has published it."""
        key = CLASSES["Key"](key=b"webui:url", namespace=b"dashboard")
        answer = await self._ray("InternalKVGcsService/InternalKVGet", "Value", timeout, key)
        return text.printable(answer.value.decode(errors="replace")) or None

    async def worker(self, worker_id: str, timeout: float) -> WorkerEntry | None:
        request = CLASSES["Id"](id=bytes.fromhex(worker_id))
        method = "WorkerInfoGcsService/GetWorkerInfo"
        answer = await self._ray(method, "WorkerReply", timeout, request)
        if not answer.HasField("worker"):
            return None
        entry = answer.worker
        return WorkerEntry(entry.address.node_id.hex(), entry.alive, entry.exit, entry.detail)

    async def has_used(self, libraries: Sequence[str], timeout: float) -> bool:
        """Return whether one of these libraries has left its mark, as each does on first use."""
        method = "InternalKVGcsService/InternalKVExists"
        for library in libraries:
            key = CLASSES["Key"](key=f"library_usage_{library}".encode(), namespace=b"usage_stats")
            if (await self._ray(method, "Exists", timeout, key)).exists:
                return True
        return False

    async def drain(self, node_id: str, reason: str, deadline: float, timeout: float) -> None:
        request = CLASSES["DrainRequest"](
            id=bytes.fromhex(node_id),
            reason=messages.DRAIN_PREEMPTION,
            text=reason,
            deadline_ms=int((time.time() + deadline - time.monotonic()) * 1000),
        )
        method = "autoscaler.AutoscalerStateService/DrainNode"
        answer = await self._ray(method, "DrainReply", timeout, request)
        if not answer.accepted:
            raise CallError(text.printable(answer.text) or "it was turned down")

    async def unregister(self, node_id: str, reason: int, why: str, timeout: float) -> None:
        death = CLASSES["Death"](reason=reason, text=why)
        request = CLASSES["UnregisterRequest"](id=bytes.fromhex(node_id), death=death)
        await self._ray("NodeInfoGcsService/UnregisterNode", "Empty", timeout, request)


class Raylet(Peer):
    async def check(self, timeout: float) -> None:
        # Its gRPC health service answers from another thread. This call needs the main one.
        await self._ray("NodeManagerService/GetSystemConfig", "Empty", timeout)

    async def store_usage(self, timeout: float) -> StoreUsage:
        store = (await self._ray("NodeManagerService/GetNodeStats", "Stats", timeout)).store
        return StoreUsage(store.used, store.capacity)

    async def work(self, timeout: float, owner: int | None) -> tuple[Work, dict[int, bytes]]:
        """Return the work here without its actors, and their ids by PID.

        The objects leave out those that Ray made of the large arguments of `owner`'s calls.
        """
        request = CLASSES["StatsRequest"](with_references=owner is not None)
        answer = await self._ray("NodeManagerService/GetNodeStats", "Work", timeout, request)
        stats = [found for found in map(_worker_stats, answer.workers) if found]
        objects = answer.objects
        references = (r for w in stats if w.pid == owner for r in w.references)
        arguments = [reference.size for reference in references if _is_argument(reference)]
        work = Work(
            workers=tuple(Worker(w.pid, w.running + w.queued > 0, w.executed) for w in stats),
            complete=len(stats) == len(answer.workers),
            objects=(objects.old_count if objects.old_mark else objects.count) - len(arguments),
            object_bytes=max(objects.size - sum(arguments), 0),
        )
        return work, {w.pid: w.actor_id for w in stats if _is_id(w.actor_id)}


def _worker_stats(encoded: bytes) -> Any | None:
    """Decode one worker's entry by the numbers that give it an id and a PID, if any do."""
    for layout in ("Worker", "OldWorker"):
        stats = CLASSES[layout].FromString(encoded)
        if len(stats.id) == _WORKER_ID_SIZE and stats.pid:
            return stats
    return None


def _is_argument(reference: Any) -> bool:
    """Return whether a worker put this object, and so has it on its node, only to pass it on."""
    was_put = int.from_bytes(reference.id[-4:], "little") > _LAST_RESULT_INDEX
    return bool(was_put and reference.size > 0 and reference.tasks and not reference.variables)


def _is_id(value: bytes) -> bool:
    """Return whether an id is set. Ray writes one that is not as all ones, or leaves it out."""
    return bool(value.strip(b"\xff"))


class Peers:
    """Keeps one connection for each address."""

    def __init__(self, settings: Settings) -> None:
        self.gcs = functools.lru_cache(1)(lambda address: Gcs(address, settings))
        self.raylet = functools.lru_cache(1)(lambda address: Raylet(address, settings))
