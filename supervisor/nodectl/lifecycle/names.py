"""Matches the names that a user types, such as `api` or `api.1`, to a node's instances."""

from collections.abc import Collection, Iterable

from nodectl.core import text
from nodectl.host.folder import Folder
from nodectl.lifecycle.errors import NodectlError


def with_groups(instances: Iterable[str]) -> set[str]:
    """Every name that selects one of these instances: `api.1` gives `api.1` and `api`."""
    return {name for instance in instances for name in (instance, instance.partition(".")[0])}


def is_named(instance: str, words: Collection[str]) -> bool:
    """Whether `words` has the instance's own name, or that of its service."""
    return instance in words or instance.partition(".")[0] in words


def choose(words: Collection[str], instances: list[str], others: Iterable[str] = ()) -> list[str]:
    """The instances that these names stand for, or all with no names.

    An unknown name raises. The message may suggest one of `others`, which the command also takes.
    """
    known = with_groups(instances)
    for word in words:
        if word not in known:
            raise NodectlError(text.no_such_service(word, [*known, *others]), 2)
    return [name for name in instances if not words or is_named(name, words)]


def stored(folder: Folder) -> list[str]:
    """The instances in the node's stored state. A node that stopped cleanly has none."""
    from nodectl.store import state

    found = state.read(folder)
    return list(found.node.services) if found else []
