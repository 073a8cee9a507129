"""What a reload restarts, what it changes in place, and what has to wait.

The rules:

1. A service is restarted only if its processes would see the change. All else applies in place.
2. No reload ends a head's Ray, since its cluster would end too. Such a change is held: it waits,
   as `Service.successor` or `Service.retired`, until that run of Ray ends for another reason.
"""

from collections.abc import Collection, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import asdict, replace

from nodectl.core import order, text
from nodectl.core.service import Service
from nodectl.core.spec import ServiceSpec

RESTART_FIELDS = ("command", "env", "directory", "user", "umask", "limits", "cgroup_limits", "type")
"""The fields that a run's processes can see. A program may size itself by its cgroup's limits."""
RAY_RESTART_FIELDS = ("args", "address", "private", "durable", "interface")
_KEYS = {"watch": "live"}
"""The config's name for a field of `RaySpec`, where that differs."""
_NOT_KEYS = ("ray", "named_ray", "watch_is_set", "uses_redis", "blocks")
"""The fields that the config has no key for."""


class Difference(Struct, frozen=True):
    added: list[str]
    removed: list[str]
    restarted: dict[str, list[str]]
    """Each service that must be restarted, with the fields that differ."""
    updated: dict[str, list[str]]
    waiting: dict[str, list[str]] = {}
    """Each service whose change is held, with the fields that wait. A removal has none."""
    ignored: list[str] = []
    """The keys that differ, but that only a new start of the node can change."""


def compare(services: Mapping[str, Service], specs: Sequence[ServiceSpec]) -> Difference:
    """Return what a reload to `specs` would change."""
    new = {spec.name: spec for spec in specs}
    old = {name: s for name, s in services.items() if not s.leaving}
    held = _held(old, new)
    found = Difference([name for name in new if name not in old], [], {}, {}, {})
    for name, service in old.items():
        if name in held:
            found.waiting[name] = []
        if not (spec := new.get(name)):
            found.removed.extend([] if name in held else [name])
            continue
        before = service.spec if service.in_effect else service.successor or service.spec
        after = in_place(service, spec, name in held)
        if name in held:
            found.waiting[name] = _differences(after, spec)
        if keys := _differences(before, after):
            (found.restarted if needs_restart(before, after) else found.updated)[name] = keys
    return found


def needs_restart(old: ServiceSpec, new: ServiceSpec) -> bool:
    if _has_found_another_ray(old, new):
        new = replace(new, command=old.command)
    return _seen(old) != _seen(new)


def in_place(service: Service, new: ServiceSpec, held: bool) -> ServiceSpec:
    """Return the spec that applies without a restart. The rest of `new` is for the next run."""
    old = service.spec
    if not held:
        keeps_command = service.serving and _has_found_another_ray(old, new)
        return replace(new, command=old.command) if keeps_command else new
    if not (old.ray and new.ray):
        return old  # Its new probes may fit only its new command.
    ray = replace(new.ray, **{key: getattr(old.ray, key) for key in RAY_RESTART_FIELDS})
    ray = replace(ray, uses_redis=old.ray.uses_redis or new.ray.uses_redis)
    kept = (*RESTART_FIELDS, "named_ray", "after", "restart_with")
    return replace(new, ray=ray, **{key: getattr(old, key) for key in kept})


def is_head(spec: ServiceSpec) -> bool:
    return spec.ray is not None and not spec.ray.address


def is_held(service: Service) -> bool:
    """Return whether a change or the removal of this service waits for a head's Ray to end."""
    changed = service.successor is not None and needs_restart(service.spec, service.successor)
    return (changed or service.retired) and service.in_effect


def released(services: Collection[Service]) -> list[str]:
    """Return the services to restart or remove once a head's Ray has ended.

    These are the held services, and those on a `restart_with` chain from Ray to a held one. If
    such a link were restarted later, that would end Ray's next run.
    """
    held = {s.spec.name: s.spec.group for s in services if is_held(s)}
    leaders = {s.spec.group: s.spec.restart_with for s in services}
    above_ray = order.dependencies_of([s.spec.group for s in services if s.spec.ray], leaders)
    links = {
        g for g in above_ray if order.dependencies_of([g], leaders).intersection(held.values())
    }
    return [
        s.spec.name
        for s in services
        if s.spec.name in held or (s.in_effect and s.spec.group in links)
    ]


def remedy(removes_head: bool) -> str:
    return f"waits for `nodectl {'stop' if removes_head else 'restart'} ray`"


def explain(waiting: Mapping[str, Sequence[str]]) -> str:
    """Return what a reload says of the changes that it holds."""
    return (
        f"not applied, since it would end the cluster: the change of {text.listing([*waiting])}"
        f" {remedy(removes_head=waiting.get('ray') == [])}"
    )


def _held(old: Mapping[str, Service], new: Mapping[str, ServiceSpec]) -> set[str]:
    """Return the services whose restart or removal by this reload would end a head's Ray."""
    pending = [s for s in old.values() if s.serving and is_head(s.spec)]
    reached, held = {s.spec.name for s in pending}, set()
    while pending:
        running = pending.pop().spec
        spec, needs = new.get(running.name), tuple[str, ...]()
        if not spec or needs_restart(running, spec):
            held.add(running.name)
            spec, needs = running, running.after  # Its dependencies must stay too.
        # If the head uses Redis, any of its dependencies may be that Redis.
        uses_redis = any(s and s.ray and s.ray.uses_redis for s in (running, new.get(running.name)))
        for name, other in old.items():
            links = running.after if uses_redis else spec.restart_with if name in new else needs
            if other.spec.group in links and other.in_effect and name not in reached:
                reached.add(name)
                pending.append(other)
    return held


def _seen(spec: ServiceSpec) -> list[object]:
    """Return all that the processes of a run can see of its spec."""
    ray = [getattr(spec.ray, key) for key in RAY_RESTART_FIELDS] if spec.ray else None
    return [*(getattr(spec, key) for key in RESTART_FIELDS), ray, spec.notifies, spec.watchdog]


def _has_found_another_ray(old: ServiceSpec, new: ServiceSpec) -> bool:
    """Return whether `ray` was found elsewhere with the same config, as after an upgrade."""
    found = old.ray and new.ray and not (old.named_ray or new.named_ray)
    return bool(found) and old.command != new.command and old.env == new.env


def _differences(old: ServiceSpec, new: ServiceSpec) -> list[str]:
    def fields(spec: ServiceSpec) -> dict[str, object]:
        ray = {_KEYS.get(key, key): v for key, v in asdict(spec.ray).items()} if spec.ray else {}
        return asdict(spec) | ray | dict.fromkeys(_NOT_KEYS)

    theirs = fields(new)
    return [key for key, value in fields(old).items() if value != theirs.get(key)]
