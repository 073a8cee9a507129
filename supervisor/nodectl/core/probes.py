"""When a service is probed, and what each result means.

Which probes are due depends only on the stored state, so it is the same after a launch and after
an adoption by a new daemon.
"""

from msgspec.structs import replace

from nodectl.core import events as e
from nodectl.core import pacing, text
from nodectl.core.exits import Exit, Kind
from nodectl.core.run import Failures, Run
from nodectl.core.service import UP, Phase, Service
from nodectl.core.spec import ServiceSpec, Timing

READY = "ready"
LIVE = "live"
MASTER = "master"
"""The name of the task that follows a forking service's master. It is scheduled as a probe."""

SETTLE = 0.3
"""A service without `ready` is ready once it has lived this long."""
_FIRST_GAP = 0.05
_GAP_GROWTH = 1.3


def due(service: Service, run: Run) -> set[str]:
    """Return the probes that should be running now."""
    spec = service.spec
    if spec.type != "forking":
        return _checks(service) if run.launched and spec.type != "oneshot" else set()
    if not run.detached or service.phase not in UP | {Phase.DRAINING}:
        return set()
    return {MASTER} | (_checks(service) if run.master else set())


def _checks(service: Service) -> set[str]:
    spec = service.spec
    if not service.serving:
        return set()
    if service.phase is Phase.STARTING:
        return {READY}
    # A reload may have removed the probe that made the service unready.
    repeats = not service.ready or (spec.ready is not None and spec.ready.kind != "notify")
    return {name for name, wanted in ((READY, repeats), (LIVE, spec.live)) if wanted}


def changed(old: ServiceSpec, new: ServiceSpec) -> set[str]:
    """Return the probes that a reload has given other settings, or added or removed."""
    differs = {
        READY: (old.ready, old.ready_after) != (new.ready, new.ready_after),
        LIVE: old.live != new.live,
        MASTER: old.pid_file != new.pid_file,
    }
    return {name for name in differs if differs[name]}


def too_young_for(service: Service, now: float) -> float:
    """Return how much longer a run must live before it can be ready."""
    spec = service.spec
    if service.phase is not Phase.STARTING:
        return 0.0
    if spec.ready_after is None:
        return 0.0 if spec.ready else SETTLE
    return max(service.since + spec.ready_after - now, 0.0)


def pause(timing: Timing, tries: int | None) -> float:
    """Return how long to wait before a probe.

    `tries` is None for a routine probe. For a service that is not ready, it counts the probes so
    far: the first comes at once, and the gaps then grow to the interval.
    """
    if tries is None:
        return timing.interval
    return tries and pacing.backoff(_FIRST_GAP, timing.interval, tries - 1, factor=_GAP_GROWTH)


def with_skipped(run: Run, name: str, why: str | None) -> Run:
    """Return the record with the reason why a probe was skipped. None clears the reason."""
    others = {key: earlier for key, earlier in run.skipped.items() if key != name}
    return replace(run, skipped=others | ({name: text.printable(why)} if why else {}))


def without(run: Run, name: str) -> Run:
    """Return the record without the failures of this probe."""
    return replace(run, failures={key: f for key, f in run.failures.items() if key != name})


def after_probe(
    service: Service, run: Run, name: str, timing: Timing, fault: str | None, at: float
) -> tuple[Run, e.RunEvent | None]:
    """Count the result of a probe that ended at `at`. Return the new record, and any event."""
    cleared = without(run, name)
    if name == READY and not service.ready:
        return cleared, e.BecameUnready(service.run, fault) if fault else e.BecameReady(service.run)
    if not fault:
        return cleared, None
    earlier = run.failures.get(name, Failures())
    if at <= earlier.at:
        return run, None
    if earlier.count + 1 < timing.failures:
        return replace(run, failures={**run.failures, name: Failures(earlier.count + 1, at)}), None
    if name == READY:
        return cleared, e.BecameUnready(service.run, fault)
    cause = f"failed its liveness probe {text.counted(timing.failures, 'time')} in a row ({fault})"
    return run, e.Ended(service.run, Exit(Kind.UNRESPONSIVE, cause))
