"""The specification of what the launcher, the warden and the daemon say to each other.

Each message is one line of JSON with a "type". A new daemon must adopt old keepers, so a message
keeps its meaning for good. Each side ignores the types and fields that it does not know, and a
field that was added later is `NotRequired`. Any other change needs a new `PROTOCOL`.

Times are CLOCK_MONOTONIC, which all processes of a boot share. A "run" is the text of a `RunId`.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Literal, NotRequired, TypedDict

from nodectl.linux import Identity

PROTOCOL = 2


def encode(message: Mapping[str, object]) -> bytes:
    return json.dumps(message, separators=(",", ":")).encode() + b"\n"


# From the daemon, about one run.


class Wave(TypedDict):
    """Processes that get the stop signal together. The next wave waits until they are gone."""

    members: list[Identity] | None
    """None stands for every process that no later wave names."""
    roots: NotRequired[bool]
    """Whether to leave out each process whose parent is in this wave too."""
    relay: NotRequired[bool]
    """Whether the signal spreads down from the members, or else the leader: see `relay.py`."""
    family: NotRequired[bool]
    """Whether the relay reaches only the members and their descendants. If not, it reaches the
    whole run, so this is the only wave and lasts until SIGKILL."""
    told: NotRequired[Sequence[int]]
    """The PIDs that have had the signal from the daemon, and do not get it from the relay again."""
    signal: NotRequired[int]
    """The signal to send in place of the stop signal."""
    until: float
    """When the next wave begins at the latest."""
    within: NotRequired[float]
    """The most seconds that this wave may take."""
    pause: NotRequired[bool]
    """Whether the wave lasts its full time even without members, so that the daemon can act."""
    kill: bool
    """Whether members that are left when its time is up get SIGKILL."""


class Deadlines(TypedDict):
    """When a run gets its stop signal and SIGKILL. A later message can only make them earlier."""

    signal: int
    term_at: float
    kill_at: float
    waves: list[Wave] | None
    """None keeps the earlier waves. Without any, the leader goes first and then the rest."""


class Stop(Deadlines):
    type: Literal["stop"]


class Watch(TypedDict):
    """Journal the exits of these children of the keeper, each under its label."""

    type: Literal["watch"]
    processes: list[tuple[int, str]]


class Start(TypedDict):
    """Start one more process in the run, and watch it. Answered by `Started`.

    It is launched like the leader, except for the fields below. The warden ignores a repeated
    message, and one that comes during a stop.
    """

    type: Literal["start"]
    label: str
    generation: int
    """Higher than in any earlier message with this label."""
    argv: Sequence[str]
    env: dict[str, str]
    streams: Sequence[str | None]
    """The files to append its standard output and error to. None stands for the run's log."""
    directory: str


class Follow(TypedDict):
    """Send `Output` whenever the log has grown."""

    type: Literal["follow"]


class Cap(TypedDict):
    """Use these limits for the run's log from now on: bytes per segment, and bytes in all."""

    type: Literal["cap"]
    size: int
    total: int


class Listen(TypedDict):
    """Pass on each WATCHDOG=1 that the run has sent, and then answer with `Heard`.

    No answer comes while the keeper may have unread ones, or while the output waits for the disk.
    """

    type: Literal["listen"]


RunRequest = Stop | Watch | Start | Follow | Cap | Listen


# From the daemon to the warden


class Account(TypedDict):
    name: str
    uid: int
    gid: int
    groups: Sequence[int]


class LogSettings(TypedDict):
    folder: str
    size: int
    total: int


class Leftovers(TypedDict):
    """What is known of a run whose keeper was killed."""

    leader: Identity | None
    reaper: Identity | None
    """The launcher, if every orphan that it inherits is known to be ours."""
    proved: bool
    """Whether the new keeper is sure to find all processes of the run."""
    in_job: NotRequired[bool]
    """Whether the run is `Spawn.in_job`, and so may share a session with other programs."""


class Spawn(TypedDict):
    """Fork a keeper, which starts `argv` as the leader of a run."""

    type: Literal["spawn"]
    run: str
    marker: str
    """The value of NODECTL_RUN, which identifies the run's processes if its keeper dies."""
    argv: Sequence[str]
    env: dict[str, str]
    directory: str
    user: Account | None
    umask: int
    inherited_limits: Sequence[tuple[int, int, int]]
    """The number, soft value and hard value of each rlimit of the node. -1 is no limit."""
    limits: Mapping[str, int | None]
    """The service's own rlimits, by name. None stands for the hard limit."""
    cgroup: str | None
    cgroup_limits: Mapping[str, str]
    log: LogSettings | None
    """Without a log, the end of the output comes back in `Ended`."""
    attached: bool
    """Whether the leader shares the launcher's standard streams."""
    in_job: NotRequired[bool]
    """Set by the warden for an attached run at a terminal. Keeper and leader then stay in the
    launcher's process group, which is the job that the shell and the terminal control."""
    discard_stdout: bool
    keep_oom_score: NotRequired[bool]
    """Whether the leader inherits nodectl's negative `oom_score_adj`, as under `ray start`."""
    notify: bool
    """Whether the leader gets a NOTIFY_SOCKET."""
    stop: Deadlines | None
    """A helper's timeout. Unlike a `Stop`, it is extended by any time that the node was frozen."""
    remains: Leftovers | None
    """If set, start nothing, and take over the processes that a killed keeper left."""


class Order(Spawn):
    """A process for a keeper to start, as the warden writes it in the ledger."""

    offset: NotRequired[int]
    """Where the run's output begins in the service's log."""
    label: NotRequired[str]
    generation: NotRequired[int]
    streams: NotRequired[Sequence[str | None]]
    """These three are from `Start`."""


class Attach(TypedDict):
    """Subscribe to a run: send its journal so far, and then each update."""

    type: Literal["attach"]
    run: str
    spawn: Spawn | None
    """The run to launch first, unless it has been launched already."""


class ToRun(TypedDict):
    type: Literal["to"]
    run: str
    message: RunRequest


class Forget(TypedDict):
    """Remove all that is kept of a run that has ended. Answered by `Forgotten`."""

    type: Literal["forget"]
    run: str


ToWarden = Attach | ToRun | Forget


# From the daemon to the launcher


class Alive(TypedDict):
    """A heartbeat."""

    type: Literal["alive"]


class Notify(TypedDict):
    """Pass this on to systemd, which listens only to the main process."""

    type: Literal["notify"]
    text: str


class Budget(TypedDict):
    """The longest stop that the config allows."""

    type: Literal["budget"]
    seconds: float


class Stopping(TypedDict):
    """The node is stopping. Kill what is left after `kill_at`."""

    type: Literal["stopping"]
    kill_at: float


class Reloaded(TypedDict):
    """This many SIGHUPs have been handled, and need not be repeated to a new daemon."""

    type: Literal["reloaded"]
    hangups: int


class Exit(TypedDict):
    """Exit with this code once the daemon has exited."""

    type: Literal["exit"]
    code: int


class Upgrade(TypedDict):
    """Once the daemon has exited, exec a new launcher with this interpreter."""

    type: Literal["upgrade"]
    python: str
    back: NotRequired[bool]
    """Set by the launcher when the interpreter that it leaves is broken, and so is no fallback."""


ToLauncher = Alive | Notify | Budget | Stopping | Reloaded | Exit | Upgrade


# From the warden to the launcher, with descriptors


class Hold(TypedDict):
    """Keep this pipe open until the run is forgotten, and give it to each new warden."""

    type: Literal["hold"]
    run: str


class NewKeeper(TypedDict):
    run: str
    attached: bool
    in_job: bool
    order_end: int
    """Where the leader's order ends in the ledger, or 0 if there is to be no leader."""
    count: int
    """How many of the message's descriptors are for this keeper: the run's pipe, then a ledger."""


class Fork(TypedDict):
    """Fork up to `MOST_FORKS` keepers. Keepers forked in one batch share the most memory."""

    type: Literal["fork"]
    keepers: list[NewKeeper]


MOST_FORKS = 32

WardenRequest = Alive | Hold | Fork | Forget


# From the launcher to the daemon


class Hello(TypedDict):
    """The first message, with all that the launcher remembers from earlier daemons."""

    type: Literal["hello"]
    protocol: int
    signals: list[str]
    """The stop signals that the launcher has received."""
    hangups: NotRequired[int]
    """How many SIGHUPs still wait for a reload."""
    kill_at: float | None
    replaced: str | None
    """How the last daemon ended, if it failed."""


class Signal(TypedDict):
    type: Literal["signal"]
    name: str
    grace: NotRequired[float | None]
    """The grace period of a `stop` that could reach only the launcher."""


class PassOn(TypedDict):
    """The launcher has received a signal that is meant for the COMMAND of `run`."""

    type: Literal["pass_on"]
    signal: int


class NewWarden(TypedDict):
    """The warden has been replaced, so connect again."""

    type: Literal["warden"]
    replaced: str
    """How the last one ended."""


FromLauncher = Hello | Signal | PassOn | NewWarden


# To the daemon, about one run: the entries of its journal. A daemon that attaches gets all of them
# from the start, then `Replayed`, then each new entry. The journal is also stored when it ends.


class Began(TypedDict):
    type: Literal["began"]
    at: float
    boot: str
    keeper: Identity
    offset: int
    """Where the run's output begins in the service's log."""
    cgroup: str | None
    marker: str
    remains: Leftovers | None
    in_job: NotRequired[bool]
    leader: NotRequired[Identity]
    """Added once the leader is forked."""
    protocol: int
    starts: NotRequired[bool]
    """Only a daemon of release 0.2, after a failed upgrade, reads `protocol` and `starts`."""


class Launched(TypedDict):
    """The leader's program is running."""

    type: Literal["launched"]
    at: float
    leader: Identity


class Refused(TypedDict):
    """The leader's program could not be started."""

    type: Literal["refused"]
    at: float
    error: str
    shortage: NotRequired[bool]
    """Whether nodectl itself lacked a resource, such as a free process or descriptor."""


def refusal_in_shortage(why: object, at: float) -> Refused:
    error = f"cannot start a process: {why}"
    return {"type": "refused", "at": at, "error": error, "shortage": True}


class Started(TypedDict):
    """A process was forked for `Start`. If its program cannot be run, it exits with 127."""

    type: Literal["started"]
    at: float
    label: str
    process: Identity


class Notified(TypedDict):
    """The run has sent READY=1."""

    type: Literal["notified"]
    at: float


class Reaped(TypedDict):
    type: Literal["exited"]
    at: float
    pid: int
    code: int | None
    signal: int | None
    ours: bool
    """Whether the warden had sent that signal."""
    oom: bool


class Exited(Reaped):
    """The leader or a watched process has exited."""

    label: str


class Signalled(TypedDict):
    type: Literal["signalled"]
    at: float
    signal: int
    count: int
    named: list[tuple[int, list[str]]]
    """The PID and the arguments of each process, up to a limit for the whole run."""


class Killing(TypedDict):
    """The deadline has passed, and the warden begins to send SIGKILL."""

    type: Literal["killing"]
    at: float


class Ended(TypedDict):
    """No process of the run is left. This is the last entry."""

    type: Literal["ended"]
    at: float
    last: Reaped | None
    """The last exit of a process that was not watched."""
    dropped: int
    output: str


Entry = Began | Launched | Refused | Started | Notified | Exited | Signalled | Killing | Ended


# To the daemon, about one run but outside the journal. These have no "at".


class Replayed(TypedDict):
    type: Literal["replayed"]
    dropped: int
    """How many bytes of output the disk has refused so far."""


class Output(TypedDict):
    type: Literal["output"]
    dropped: int


class Watchdog(TypedDict):
    """The run has sent WATCHDOG=1."""

    type: Literal["watchdog"]


class Heard(TypedDict):
    """Each WATCHDOG=1 that the run sent before this time has been passed on."""

    type: Literal["heard"]
    until: float


RunUpdate = Entry | Replayed | Output | Watchdog | Heard


# From the warden to the daemon


class Runs(TypedDict):
    """The first message: the runs that have been launched and not forgotten."""

    type: Literal["runs"]
    runs: list[str]
    pid: int


class Lost(TypedDict):
    """The run's keeper is gone and its journal has no `Ended`. No more messages will follow."""

    type: Literal["lost"]
    unknown: NotRequired[bool]
    """Whether the warden has no record of the run. The state folder may still have its journal."""


class OfRun(TypedDict):
    type: Literal["of"]
    run: str
    message: RunUpdate | Lost


class Forgotten(TypedDict):
    type: Literal["forgotten"]
    run: str


FromWarden = Runs | OfRun | Forgotten


# In the environment of a launcher or a daemon that is being started


class Handover(TypedDict):
    """What a launcher is given, and passes on to its daemons and to its successor."""

    folder: str
    fds: dict[str, int]
    """The descriptors "lock", "launch" (a file of what to run), the sockets "control" or "spare"
    or both, and perhaps "http". A daemon also gets "launcher", its connection to the launcher,
    and "warden", through which it sends each warden one end of a new connection."""
    cgroup: str | None
    foreground: bool
    sole_reaper: bool | None
    """Whether every orphan that the launcher inherits is from a keeper. None until checked."""
    inherited: list[str]
    """The runs that an earlier launcher began, whose orphans are not reparented to this one."""
    keepers: list[int]
    adopted: NotRequired[list[Identity]]
    """The keepers of earlier launchers."""
    wardens: NotRequired[list[Identity]]
    """Earlier wardens, which must be dead before the next one logs anything."""
    job_keeper: NotRequired[int]
    """The keeper of the run that is `in_job`."""
    fifos: dict[str, int]
    asked: list[str]
    """The stop signals received so far, to repeat to each new daemon."""
    hangups: NotRequired[int]
    upgraded: bool
    fallback: str | None
    """The interpreter from before an upgrade, until a daemon of the new one has come up."""
    stop: Mapping[str, object] | None
    """A `StopRequest`, if this launcher is only to stop what an earlier one left."""
