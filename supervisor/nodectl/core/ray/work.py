"""What is at work on this node, and which of it holds a drain.

A drained raylet exits once it has no actor, task, placement group or object left. Ray's own
helper actors never leave, so nodectl ends the drain itself when only they, or what the config
lets go, remain. Whatever cannot be told for certain counts as work.
"""

from collections.abc import Mapping, Sequence

from msgspec import Struct

from nodectl.core import text
from nodectl.core.ray import roles
from nodectl.core.ray_state import ServeStop
from nodectl.core.run import Member
from nodectl.core.spec import Stop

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
"""The classes that keep nothing of a user's, by package. A user's class may have the same name."""
_NOTICE = 2.0
"""How long Serve's controller gets to begin stopping the replicas whose deadline has come."""


class Actor(Struct, frozen=True):
    """An actor's entry in the GCS. All fields are empty if that could not be read."""

    module: str = ""
    cls: str = ""
    restarts: bool = False
    in_group: bool = False
    """It is in a placement group."""
    needs: Mapping[str, float] = {}

    def is_rays(self, package: str, *classes: str) -> bool:
        return self.module.startswith(package) and self.cls.startswith(classes or "")

    @property
    def is_proxy(self) -> bool:
        return self.is_rays("ray.serve.", "ProxyActor", "HAProxyManager", "HTTPProxyActor")

    @property
    def is_controller(self) -> bool:
        return self.is_rays("ray.serve.") and self.cls == "ServeController"

    @property
    def is_replica(self) -> bool:
        return self.is_rays("ray.serve.", "ServeReplica")


class Worker(Struct, frozen=True):
    pid: int
    busy: bool = False
    """A task, or a call to its actor, is running or queued."""
    executed: int = 0
    actor: Actor | None = None


class Work(Struct, frozen=True):
    """One look at the node."""

    workers: tuple[Worker, ...] = ()
    complete: bool = True
    """Every worker gave an answer that could be read."""
    objects: int = 0
    """How many objects have their primary copy here, in memory or spilled."""
    object_bytes: int = 0

    @property
    def actors(self) -> list[Actor]:
        return [worker.actor for worker in self.workers if worker.actor]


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
        # One that Serve is stopping is busy with that. Ray 2.9 knows no deadline, and stops none.
        return worker.busy or serve.released_at is None or now < serve.released_at + _NOTICE
    return worker.busy or not _is_helper(actor)


def _is_helper(actor: Actor) -> bool:
    if actor.is_rays("ray.data.", "MapWorker(", "_MapWorker"):
        return actor.restarts  # Data then starts it again elsewhere, and repeats its calls.
    return any(actor.is_rays(package) and actor.cls in names for package, names in _HELPERS.items())


def holders(work: Work, stop: Stop, serve: ServeStop, now: float) -> list[Worker]:
    return [worker for worker in work.workers if holds(worker, stop, serve, now)]


def is_done(earlier: Work | None, work: Work, stop: Stop, serve: ServeStop, now: float) -> bool:
    """Return whether the drain may end although the raylet would not exit.

    A worker between two tasks looks idle, so an `earlier` look must show the same. If nothing is
    let go, the raylet knows best: it exits by itself, or it waits for something unseen here.
    """

    def is_quiet(look: Work) -> bool:
        kept = look.objects > 0 and stop.wait_for_objects
        return look.complete and not kept and not holders(look, stop, serve, now)

    def tasks_run(look: Work) -> set[tuple[int, int]]:
        return {(worker.pid, worker.executed) for worker in look.workers if not worker.actor}

    if earlier is None or not (is_quiet(earlier) and is_quiet(work)):
        return False
    return bool(work.actors or work.objects) and tasks_run(work) <= tasks_run(earlier)


def describe(
    work: Work,
    holding: Sequence[Worker],
    members: Sequence[Member],
    role: Mapping[int, str],
    stop: Stop,
) -> str:
    """Return what holds the drain, in words."""
    let_go = {worker.pid for worker in work.workers} - {worker.pid for worker in holding}
    actors = {worker.pid for worker in holding if worker.actor}
    words = roles.work([member for member in members if member.pid not in let_go], role, actors)
    if work.objects > 0 and stop.wait_for_objects:
        words.append(f"objects ({text.size(work.object_bytes)})")
    return ", ".join(words)
