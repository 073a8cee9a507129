"""Decides which of this node's work holds a drain, which means that the drain waits for it.

A drained raylet exits once it has no actor, task, placement group or object left. Ray's own
helper actors never leave, so nodectl ends the drain itself when only they, or what the config
says to ignore, remain. In case of doubt, a worker counts as working.

Serve handles a drained worker node well. Its replicas serve until others have taken over, or until
just enough time is left for their requests, and its proxy fails its health check for a while.
Serve has no plan for a head, whose proxy it never drains, so requests hang once the replicas are
gone. There, nodectl closes the proxy to new requests and waits for those in flight.
"""

from collections.abc import Mapping, Sequence

from nodectl.core import text
from nodectl.core.records import ServeStop
from nodectl.core.run import Member
from nodectl.core.spec import Stop
from nodectl.ray import roles
from nodectl.ray.messages import Actor, Work, Worker

_HELPERS = {
    "ray.data.": {
        "ActorLocationTracker",
        "AutoscalingRequester",
        "_AutoscalingCoordinatorActor",
        "_BlockPretcher",
        "_MemActor",
        "_StatsActor",
        "_StatsSummaryActor",
        "_UsageCollectionActor",
    },
    "ray.serve.": {"ServeControllerAvatar"},
    "ray.train.": {"PlacementGroupCleaner", "PreemptionWatcher", "TrainStateActor"},
}
"""Ray's own actors that hold no user state, by package: a user's class may have the same name."""
_NOTICE = 2.0
"""How long Serve's controller gets to begin stopping the replicas whose deadline has come."""


def holds(worker: Worker, stop: Stop, serve: ServeStop, now: float) -> bool:
    """Return whether the drain must wait for this worker."""
    actor = worker.actor
    if actor is None:
        return worker.busy
    if actor.cls in stop.ignore_actors or actor.is_controller:
        return False  # The controller always has calls open. Its replicas hold the drain for it.
    if actor.is_proxy:
        return not serve.closed
    if actor.is_replica:
        # A replica that Serve is stopping is busy. Ray 2.9 has no drain deadline, and stops none.
        return worker.busy or serve.released_at is None or now < serve.released_at + _NOTICE
    return worker.busy or not _is_helper(actor)


def _is_helper(actor: Actor) -> bool:
    if actor.is_rays("ray.data.", "MapWorker(", "_MapWorker"):
        return actor.restarts  # Ray Data then restarts it elsewhere, and retries its calls.
    return any(actor.is_rays(package) and actor.cls in names for package, names in _HELPERS.items())


def holders(work: Work, stop: Stop, serve: ServeStop, now: float) -> list[Worker]:
    return [worker for worker in work.workers if holds(worker, stop, serve, now)]


def is_done(earlier: Work | None, work: Work, stop: Stop, serve: ServeStop, now: float) -> bool:
    """Return whether the drain may end although the raylet would not exit.

    A worker between two tasks looks idle, so the `earlier` snapshot must agree. With no ignored
    actor or object, leave it to the raylet: it exits, or waits for something that we cannot see.
    """

    def is_quiet(look: Work) -> bool:
        kept = look.objects > 0 and stop.wait_for_objects
        return look.complete and not kept and not holders(look, stop, serve, now)

    if earlier is None or not (is_quiet(earlier) and is_quiet(work)):
        return False
    return bool(work.actors or work.objects) and _tasks_run(work) <= _tasks_run(earlier)


def is_active(earlier: Work | None, work: Work, holding: Sequence[Worker]) -> bool:
    """Return whether the work here may be about to start another task."""
    if earlier is None:
        return (
            bool(holding)
            or not work.complete
            or any(w.awaits_tasks and not w.actor for w in work.workers)
        )
    return bool(holding) or not _tasks_run(work) <= _tasks_run(earlier) or not work.complete


def has_train_run(work: Work) -> bool:
    """Return whether Ray Train is running here. It saves a checkpoint when it sees a drain."""
    return any(actor.is_rays("ray.train.") and not _is_helper(actor) for actor in work.actors)


def _tasks_run(look: Work) -> set[tuple[int, int]]:
    return {(w.pid, w.executed) for w in look.workers if not w.actor}


def describe(
    work: Work,
    holding: Sequence[Worker],
    members: Sequence[Member],
    role: Mapping[int, str],
    stop: Stop,
) -> str:
    """Return what holds the drain, in words."""
    words = roles.describe(members, role, {w.pid: "actor" if w.actor else "task" for w in holding})
    if work.objects > 0 and stop.wait_for_objects:
        words.append(f"objects ({text.size(work.object_bytes)})")
    return ", ".join(words)


def controller_with_objects(work: Work) -> int | None:
    """Return the PID of Serve's controller, if the objects that are left here may be its own.

    It keeps the arguments of each replica that has no node yet, which would hold the drain for
    ever. Separating them from a user's objects is costly, so it is done once the replicas are gone.
    """
    if not work.objects or any(actor.is_replica for actor in work.actors):
        return None
    return next((w.pid for w in work.workers if w.actor and w.actor.is_controller), None)


def plan_serve_stop(work: Work, ends_cluster: bool, is_last: bool) -> ServeStop:
    """Return what a head does about Serve. `is_last` says that no other node could take work."""
    if not any(actor.is_proxy or actor.is_controller or actor.is_replica for actor in work.actors):
        return ServeStop()
    return ServeStop(close="all" if ends_cluster else "here", release=is_last)


def may_release(serve: ServeStop, work: Work, holding: Sequence[Worker]) -> bool:
    """Return whether to move the drain's deadline to now, which makes Serve stop its replicas.

    Other work must be gone first: it has the same deadline, and may be calling the replicas.
    """
    only_replicas = all(worker.actor and worker.actor.is_replica for worker in holding)
    due = serve.release and serve.closed and serve.released_at is None
    return due and work.complete and bool(holding) and only_replicas
