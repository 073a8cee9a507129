"""When a stop must take Ray Serve down itself.

Serve handles a drained worker well: it moves the replicas, and fails the proxy's health check
for a while before it removes the proxy. It has no plan for a head, whose proxy it never drains,
or for replicas that fit on no other node. Requests then hang once the replicas are gone. There,
nodectl closes the proxies to new requests, waits for those in flight, and releases the replicas.
"""

import re
from collections.abc import Mapping, Sequence

from nodectl.core.ray.work import Work, Worker
from nodectl.core.ray_state import ServeStop
from nodectl.core.run import Member

_GROUP = re.compile(r"_group_(\d+_)?[0-9a-f]+$")
"""What Ray adds to the name of a resource in a placement group."""
_IMPLICIT = "node:__internal_implicit_resource_"
"""Every node has one of each of these, and lists none."""


def may_be_here(members: Sequence[Member]) -> bool:
    """Return whether any process has a title like those of Serve's actors."""
    return any(member.argv[0].startswith(("ray::Serve", "ray::ProxyActor")) for member in members)


def is_here(work: Work) -> bool:
    return any(actor.is_proxy or actor.is_controller or actor.is_replica for actor in work.actors)


def is_stranded(work: Work, others: Sequence[Mapping[str, float]]) -> bool:
    """Return whether there are replicas here, and none of them fits on another node.

    `others` has the total resources of each node that is alive and not draining.
    """

    def fits(needs: Mapping[str, float], totals: Mapping[str, float]) -> bool:
        plain = {_GROUP.sub("", name): amount for name, amount in needs.items()}
        return all(
            amount <= totals.get(name, 0.0)
            for name, amount in plain.items()
            if name != "bundle" and not name.startswith(_IMPLICIT)
        )

    replicas = [actor for actor in work.actors if actor.is_replica]
    return bool(replicas) and not any(fits(r.needs, totals) for r in replicas for totals in others)


def controller_with_objects(work: Work) -> int | None:
    """Return the PID of Serve's controller, if the objects that are left here may be its own.

    It keeps the arguments of each replica that has no node yet, which would hold the drain for
    ever. Telling them from a user's objects is costly, so that waits until the replicas are gone.
    """
    if not work.objects or any(actor.is_replica for actor in work.actors):
        return None
    return next((w.pid for w in work.workers if w.actor and w.actor.is_controller), None)


def plan(work: Work, ends_cluster: bool, stranded: bool) -> ServeStop:
    """Return what to do about Serve, which is on this node."""
    if ends_cluster:
        return ServeStop(close="all", release=True)
    # The proxy beside the controller is the one that Serve never drains.
    if stranded or any(actor.is_controller for actor in work.actors):
        return ServeStop(close="here", release=stranded)
    return ServeStop()


def may_release(serve: ServeStop, work: Work, holding: Sequence[Worker]) -> bool:
    """Return whether to tell Ray that the deadline is now, on which Serve stops its replicas.

    Other work goes by that deadline too, and may be calling the replicas, so it must be gone.
    """
    only_replicas = all(worker.actor and worker.actor.is_replica for worker in holding)
    due = serve.release and serve.closed and serve.released_at is None
    return due and work.complete and bool(holding) and only_replicas
