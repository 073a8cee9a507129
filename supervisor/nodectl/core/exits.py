"""How a run ended, whether it is restarted, and after what delay."""

import enum

from msgspec import Struct, field

from nodectl.core import pacing, text
from nodectl.core.spec import Backoff, RestartPolicy
from nodectl.host.protocol import Reaped, Refused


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
    skipped: bool = field(name="hindered", default=False)
    """nodectl itself failed to run the program, as in a shortage, so the program is not blamed."""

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


def of_refusal(entry: Refused, has_keeper: bool) -> Exit:
    """Return the exit of a run or a helper whose program was never started."""
    skipped = not has_keeper or entry.get("shortage", False)
    return Exit(Kind.NOT_LAUNCHED, text.printable(entry["error"]), skipped=skipped)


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
        return pacing.backoff(backoff.max, backoff.max, 0, seed, jitter=0.25)
    return streak and pacing.backoff(backoff.first, backoff.max, streak - 1, seed, jitter=0.25)
