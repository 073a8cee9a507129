"""How a run ended, and what follows from that."""

import enum
import zlib

from msgspec import Struct

from nodectl.core import text
from nodectl.core.spec import Backoff, RestartPolicy
from nodectl.host.protocol import CANNOT_START, Reaped


class Kind(enum.StrEnum):
    ASKED = "stopped"
    FINISHED = "finished"
    DRAINED = "drained"
    """Taken out of service from outside."""
    CRASHED = "crashed"
    SIGNALLED = "signalled"
    OUT_OF_MEMORY = "out_of_memory"
    UNRESPONSIVE = "unresponsive"
    NOT_LAUNCHED = "not_launched"
    REJECTED = "rejected"
    """Refused for a reason, such as a wrong token, that a quick retry will not change."""
    LOST = "keeper_lost"

    @property
    def failed(self) -> bool:
        return self not in (Kind.ASKED, Kind.FINISHED, Kind.DRAINED)


class Exit(Struct, frozen=True):
    """How a run ended. With neither code nor signal its status is unknown, which is never 0."""

    kind: Kind
    cause: str
    code: int | None = None
    signal: int | None = None
    hindered: bool = False
    """nodectl's own trouble kept the program from running, so this says nothing of the program."""

    @property
    def failed(self) -> bool:
        return self.kind.failed

    @property
    def status(self) -> int:
        """The exit status as a shell would report it."""
        if self.signal is not None:
            return 128 + self.signal
        return 1 if self.code is None or (self.failed and not self.code) else self.code


def of_entry(entry: Reaped) -> Exit:
    """Return the exit that an entry of a run's journal describes."""
    return of_process(entry["code"], entry["signal"], ours=entry["ours"], oom=entry["oom"])


def of_refusal(error: str, has_keeper: bool) -> Exit:
    """Return the exit of a run or a helper whose program was never started."""
    hindered = not has_keeper or error.startswith(CANNOT_START)
    return Exit(Kind.NOT_LAUNCHED, text.printable(error), hindered=hindered)


def of_process(code: int | None, signal: int | None, *, ours: bool, oom: bool) -> Exit:
    if signal is None:
        kind = Kind.FINISHED if code == 0 else Kind.CRASHED
        cause = f"exited with code {code}"
    else:
        kind = Kind.SIGNALLED
        cause = f"killed by {text.signal_name(signal)}, {'' if ours else 'not '}sent by nodectl"
    if oom and not ours:
        kind = Kind.OUT_OF_MEMORY
        cause = (
            "out of memory: killed by the kernel"
            if signal == 9
            else f"out of memory: the kernel killed one of its processes, and it then {cause}"
        )
    return Exit(kind, cause, code, signal)


def restarts(policy: RestartPolicy, ended: Exit) -> bool:
    if ended.kind is Kind.DRAINED or policy == "never":
        return False
    return policy == "always" or ended.failed


def delay(backoff: Backoff, ended: Exit, streak: int, seed: str) -> float:
    """Return the wait after `streak` short runs in a row. Jitter takes up to a quarter off it."""
    if ended.kind is Kind.REJECTED:
        full = backoff.max
    elif streak == 0:
        return 0.0
    else:
        full = min(backoff.first * 2.0 ** min(streak - 1, 64), backoff.max)
    return full * (1 - zlib.crc32(seed.encode()) / 2**34)
