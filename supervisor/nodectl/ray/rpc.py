"""Calls to the GCS and to a raylet. Each has a timeout, and fails with `CallError`."""

import asyncio
import functools
import time
from typing import Any

import grpc

from nodectl.core import text
from nodectl.core.answers import Cluster
from nodectl.core.records import StoreUsage
from nodectl.engine.grpc import (
    GRPC_OPTIONS,
    HEALTH_CHECK,
    HealthReply,
    HealthRequest,
    HealthStatus,
    classes,
    keep_running,
)
from nodectl.linux.fs import OutOfResourcesError
from nodectl.ray import messages
from nodectl.ray.messages import Actor, Job, NodeInfo, Work, Worker, WorkerEntry
from nodectl.ray.settings import Credentials, Settings

_CLASSES = classes(messages.SCHEMA)
_REFUSALS = (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED)
_PASSIVE = "passive (read-only) mode"
_WORKER_ID_SIZE = 28
_NO_ACTOR = b"\xff" * 16
_LAST_RESULT_INDEX = 100_000_000
"""An object id ends with an index: up to this for a task's results, above it for `ray.put`."""


class CallError(Exception):
    def __init__(
        self, why: str, *, silent: bool = False, refused: bool = False, unknown: bool = False
    ) -> None:
        super().__init__(why)
        self.silent = silent
        """The call timed out. No other failure is evidence that the peer hangs."""
        self.refused = refused
        """Our credentials were refused, so trying again will not help."""
        self.unknown = unknown
        """This release of Ray has no such call."""


class Login:
    """The credentials for calls to Ray. They are read for every call until the token is fixed."""

    def __init__(self, settings: Settings, token: str | None = None) -> None:
        self.settings = settings
        self._token = token
        self._kept: Credentials | None = None

    def keep(self, token: str) -> None:
        self._token = token

    async def get(self) -> Credentials:
        if self._kept:
            return self._kept
        found = await self.settings.credentials(self._token)
        self._kept = found if found.token == self._token else None
        return found


class Peer:
    def __init__(self, address: str, login: "Login") -> None:
        self.address = address
        self._login = login
        self._channel: grpc.aio.Channel | None = None

    def _open(self, tls: tuple[bytes, bytes, bytes] | None) -> grpc.aio.Channel:
        if self._channel is None:
            keep_running()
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
        try:
            token, tls = await self._login.get()
            channel = self._open(tls)
        except OutOfResourcesError as error:
            raise CallError(str(error)) from None
        except ValueError as error:
            raise CallError(str(error), refused=True) from None
        if not (token.isascii() and token.isprintable()):
            source = self._login.settings.token_source
            raise CallError(f"the token in {source} is not one line of ASCII", refused=True)
        method = channel.unary_unary(path, type(request).SerializeToString, reply.FromString)
        metadata = (("authorization", f"Bearer {token}"),) if token else ()
        try:
            return await method(request, timeout=timeout, metadata=metadata)
        except grpc.aio.AioRpcError as error:
            self.disconnect()
            raise self._explain(error, timeout, token) from None

    def _explain(self, error: grpc.aio.AioRpcError, timeout: float, token: str) -> CallError:
        if error.code() in _REFUSALS:
            source = self._login.settings.token_source
            why = f"it refuses the token in {source}" if token else f"it wants a token in {source}"
            return CallError(f"{why} (use the head's)", refused=True)
        if error.code() is grpc.StatusCode.DEADLINE_EXCEEDED:
            return CallError(f"no answer in {text.duration(timeout)}", silent=True)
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
        request = _CLASSES["Empty"]() if request is None else request
        answer = await self._call(f"/ray.rpc.{method}", request, _CLASSES[reply], timeout)
        if (status := getattr(answer, "status", None)) and status.code:
            raise CallError(text.printable(status.message))
        return answer


class Gcs(Peer):
    _entry: NodeInfo | None = None
    """The cached result of `node`, if the GCS is too old to filter its list of nodes by id."""

    async def check(self, timeout: float) -> None:
        answer = await self._call(HEALTH_CHECK, HealthRequest(), HealthReply, timeout)
        if answer.status != HealthStatus.SERVING:
            raise CallError("it is not serving")

    async def check_main_thread(self, timeout: float) -> None:
        """Check the main thread by asking for a missing actor. Another thread lists the nodes."""
        try:
            await self.actor(_NO_ACTOR, timeout)
        except CallError as error:
            if _PASSIVE not in str(error):
                raise

    async def check_tables(self, timeout: float) -> bool:
        """Check the GCS's storage by looking up a key. Return False if the GCS is a standby."""
        # Listing the nodes would not do: that is answered from memory, not from the storage.
        key = _CLASSES["Key"](key=b"nodectl")
        try:
            await self._ray("InternalKVGcsService/InternalKVExists", "Outcome", timeout, key)
        except CallError as error:
            if _PASSIVE not in str(error):
                raise
            return False
        return True

    async def nodes(self, timeout: float) -> list[NodeInfo]:
        """Return every node's entry. The cost grows with the cluster, so do not poll this."""
        answer = await self._ray("NodeInfoGcsService/GetAllNodeInfo", "Nodes", timeout)
        return [NodeInfo.of(node) for node in answer.nodes]

    async def node(self, node_id: str, timeout: float) -> NodeInfo | None:
        """Return one node's entry, or None if there is none. The cost is that of one entry."""
        if (entry := self._entry) and entry.id == node_id and await self._is_alive(entry, timeout):
            return entry
        wanted = _CLASSES["NodeId"](id=bytes.fromhex(node_id))
        query = _CLASSES["NodeQuery"](ids=[wanted], old_id=wanted)
        answer = await self._ray("NodeInfoGcsService/GetAllNodeInfo", "Nodes", timeout, query)
        found = next((NodeInfo.of(node) for node in answer.nodes if node.id == wanted.id), None)
        self._entry = found if len(answer.nodes) > 1 else None
        return found

    async def _is_alive(self, node: NodeInfo, timeout: float) -> bool:
        request = _CLASSES["Addresses"](addresses=[f"{node.address}:{node.port}"])
        answer = await self._ray("NodeInfoGcsService/CheckAlive", "Liveness", timeout, request)
        return any(answer.alive)

    async def has_nodes(self, timeout: float) -> bool:
        query = _CLASSES["NodeQuery"](limit=1)
        answer = await self._ray("NodeInfoGcsService/GetAllNodeInfo", "Nodes", timeout, query)
        return bool(answer.nodes)

    async def cluster(self, own_id: str | None, timeout: float) -> Cluster:
        """Return every node with its resources."""
        method = "NodeResourceInfoGcsService/GetAllAvailableResources"
        nodes, answer = await asyncio.gather(
            self.nodes(timeout), self._ray(method, "AllAvailable", timeout)
        )
        free = {node.id.hex(): {a.name: a.value for a in node.amounts} for node in answer.nodes}
        return messages.cluster(nodes, free, own_id)

    async def actor(self, actor_id: bytes, timeout: float) -> Actor:
        method, request = "ActorInfoGcsService/GetActorInfo", _CLASSES["Id"](id=actor_id)
        actor = (await self._ray(method, "ActorReply", timeout, request)).actor
        return Actor(
            module=actor.descriptor.python.module,
            cls=actor.cls,
            restarts=actor.max_restarts != 0,
        )

    async def workers_of_starting_actors(self, timeout: float) -> set[str]:
        found: set[str] = set()
        for state in messages.ACTOR_STARTING:
            query = _CLASSES["ActorQuery"](filter={"state": state})
            reply = await self._ray("ActorInfoGcsService/GetAllActorInfo", "Actors", timeout, query)
            found |= {actor.address.worker_id.hex() for actor in reply.actors}
        return found

    async def job(self, job_id: str, timeout: float) -> Job | None:
        query = _CLASSES["JobQuery"](id=job_id, skip_submission=True, skip_tasks=True)
        answer = await self._ray("JobInfoGcsService/GetAllJobInfo", "Jobs", timeout, query)
        for job in answer.jobs:
            if job.id.hex() == job_id:
                metadata = {entry.name: entry.value for entry in job.config.metadata}
                return Job(job.ended, metadata.get("job_submission_id"))
        return None

    async def dashboard(self, timeout: float) -> str | None:
        """Return the address of the cluster's dashboard, as the head has published it."""
        found = await self.values(b"dashboard", [b"webui:url"], timeout)
        return text.printable(b"".join(found.values()).decode(errors="replace")) or None

    async def keys(self, space: bytes, prefix: bytes, timeout: float) -> list[bytes]:
        request = _CLASSES["Key"](key=prefix, namespace=space)
        answer = await self._ray("InternalKVGcsService/InternalKVKeys", "Keys", timeout, request)
        return list(answer.keys)

    async def values(self, space: bytes, keys: list[bytes], timeout: float) -> dict[bytes, bytes]:
        request = _CLASSES["ManyKeys"](keys=keys, namespace=space)
        method = "InternalKVGcsService/InternalKVMultiGet"
        answer = await self._ray(method, "Pairs", timeout, request)
        return {pair.key: pair.value for pair in answer.pairs}

    async def put(self, space: bytes, key: bytes, value: bytes, timeout: float) -> None:
        request = _CLASSES["Put"](key=key, value=value, overwrite=True, namespace=space)
        await self._ray("InternalKVGcsService/InternalKVPut", "Outcome", timeout, request)

    async def worker(self, worker_id: str, timeout: float) -> WorkerEntry | None:
        request = _CLASSES["Id"](id=bytes.fromhex(worker_id))
        method = "WorkerInfoGcsService/GetWorkerInfo"
        answer = await self._ray(method, "WorkerReply", timeout, request)
        if not answer.HasField("worker"):
            return None
        entry = answer.worker
        return WorkerEntry(entry.address.node_id.hex(), entry.alive, entry.exit, entry.detail)

    async def drain(self, node_id: str, reason: str, deadline: float, timeout: float) -> None:
        request = _CLASSES["DrainRequest"](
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
        death = _CLASSES["Death"](reason=reason, text=why)
        request = _CLASSES["UnregisterRequest"](id=bytes.fromhex(node_id), death=death)
        await self._ray("NodeInfoGcsService/UnregisterNode", "Empty", timeout, request)


class Raylet(Peer):
    async def check(self, timeout: float) -> str:
        """Return the cluster's config. Unlike gRPC's health check, this tests the main thread."""
        return str((await self._ray("NodeManagerService/GetSystemConfig", "Config", timeout)).json)

    async def store_usage(self, timeout: float) -> StoreUsage:
        store = (await self._ray("NodeManagerService/GetNodeStats", "Stats", timeout)).store
        return StoreUsage(store.used, store.capacity)

    async def work(self, timeout: float, owner: int | None) -> tuple[Work, dict[int, bytes]]:
        """Return the node's work with `Worker.actor` unset, and the actor ids by PID.

        The object counts omit the large call arguments of the worker whose PID is `owner`.
        """
        request = _CLASSES["StatsRequest"](with_references=owner is not None)
        answer = await self._ray("NodeManagerService/GetNodeStats", "Work", timeout, request)
        stats = [found for found in map(_worker_stats, answer.workers) if found]
        objects = answer.objects
        references = (r for w in stats if w.pid == owner for r in w.references)
        arguments = [reference.size for reference in references if _is_argument(reference)]
        work = Work(
            workers=tuple(
                Worker(w.pid, w.running + w.queued > 0, w.executed, None, w.pending > 0)
                for w in stats
            ),
            complete=len(stats) == len(answer.workers),
            objects=(objects.old_count if objects.old_mark else objects.count) - len(arguments),
            object_bytes=max(objects.size - sum(arguments), 0),
        )
        return work, {w.pid: w.actor_id for w in stats if _is_id(w.actor_id)}


def _worker_stats(encoded: bytes) -> Any | None:
    """Decode a worker's entry with whichever layout yields an id and a PID, or return None."""
    for layout in ("Worker", "OldWorker"):
        stats = _CLASSES[layout].FromString(encoded)
        if len(stats.id) == _WORKER_ID_SIZE and stats.pid:
            return stats
    return None


def _is_argument(reference: Any) -> bool:
    """Return whether a worker put this object in its node's store only as a call's argument."""
    was_put = int.from_bytes(reference.id[-4:], "little") > _LAST_RESULT_INDEX
    return bool(was_put and reference.size > 0 and reference.tasks and not reference.variables)


def _is_id(value: bytes) -> bool:
    """Return whether an id is set. Ray sends an unset id as all 0xff bytes, or omits it."""
    return bool(value.strip(b"\xff"))


class Peers:
    """Caches the connections to the GCS and to the raylet, until their addresses change."""

    def __init__(self, login: Login) -> None:
        self.login = login
        self.gcs = functools.lru_cache(1)(lambda address: Gcs(address, login))
        self.raylet = functools.lru_cache(1)(lambda address: Raylet(address, login))
