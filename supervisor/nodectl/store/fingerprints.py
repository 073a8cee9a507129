"""Recognises the values of a node's variables in its logs, without keeping those values.

A stop removes `node.json`, and with it the node's environment. The logs stay, and `report` must
still hide what services have printed of it.
"""

import contextlib
import hashlib
import os
import re
from collections.abc import Callable, Iterable, Mapping

from msgspec import Struct

from nodectl.core import text
from nodectl.core.spec import ServiceSpec
from nodectl.host.folder import Folder, UnreadableError
from nodectl.store import files
from nodectl.store.state import State

_SHORTEST = 6
"""A shorter value, such as "1" or "true", is too common a word to hide."""
_MOST = 5000


class Fingerprint(Struct, frozen=True, array_like=True):
    """A hash of one line of a variable's value, with enough to find that line in a text."""

    name: str
    start: str
    """The first two characters, by which it is searched for."""
    length: int
    digest: str


class _Stored(Struct):
    values: list[Fingerprint]


def _digest(name: str, value: str) -> str:
    return hashlib.sha256(os.fsencode(f"{name}={value}")).hexdigest()[:32]


def of_variables(env: Mapping[str, str], keep: str = text.OF_A_SESSION) -> list[Fingerprint]:
    """Fingerprint the values, except where the name matches `keep` and does not look secret."""
    hidden = (name for name in env if not re.fullmatch(keep, name) or text.is_secret(name))
    lines = ((name, line) for name in hidden for line in env[name].splitlines())
    long = ((name, line) for name, line in lines if len(line.strip()) >= _SHORTEST)
    return [Fingerprint(name, line[:2], len(line), _digest(name, line)) for name, line in long]


def of_services(specs: Iterable[ServiceSpec]) -> list[Fingerprint]:
    pairs = {pair for spec in specs for pair in spec.env.items() if "NODECTL_" not in pair[0]}
    return [one for pair in pairs for one in of_variables(dict([pair]), keep="HOME|USER|LOGNAME")]


def of_node(folder: Folder, state: State | None) -> list[Fingerprint] | None:
    """Return the stored fingerprints of the node's earlier starts, and then those of `state`."""
    stored = None
    with contextlib.suppress(UnreadableError):
        stored = files.read(folder.fingerprints, _Stored)
    if not (stored or state):
        return None
    found = stored.values if stored else []
    if state:
        found += of_variables(state.launch.invocation.env)
        services = state.node.services.values()
        found += of_services(spec for s in services for spec in (s.spec, s.successor) if spec)
        tokens = (run.ray.token or "" for run in state.runs.values() if run.ray)
        found += of_variables({"RAY_AUTH_TOKEN": "\n".join(tokens)})
    return found


def save(folder: Folder, state: State) -> None:
    newest_first = [*dict.fromkeys(reversed(of_node(folder, state) or []))]
    files.save(folder.fingerprints, _Stored(newest_first[:_MOST][::-1]))


def hide(content: str, known: Iterable[Fingerprint], spare: Callable[[str], bool]) -> str:
    """Replace each known value by `${NAME}`, unless `spare(value)` is true."""
    for one in sorted(set(known), key=lambda one: -one.length):
        places = (match.start() for match in re.finditer(f"(?={re.escape(one.start)})", content))
        for value in {content[place : place + one.length] for place in places}:
            if _digest(one.name, value) == one.digest and not spare(value):
                content = content.replace(value, f"${{{one.name}}}")
    return content
