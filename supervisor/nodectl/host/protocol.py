"""The specification of what the launcher, the warden and the daemon say to each other.

Each message is one line of JSON with a "type". A new daemon must adopt old keepers, so a message
keeps its meaning for good. Each side ignores the types and fields that it does not know, and a
field that was added later is `NotRequired`. Any other change needs a new `PROTOCOL`.

Times are CLOCK_MONOTONIC, which all processes of a boot share. A "run" is the text of a `RunId`.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Literal, NotRequired, TypedDict

PROTOCOL = 2
"""In protocol 1, each keeper spoke for itself on a socket in the state folder, and the launcher
took `Spawn`. The messages about a run are the same in both, so such keepers are still adopted."""

CANNOT_START = "cannot start a process"
"""How the error begins if a launch failed for lack of something that nodectl needs."""

Identity = Sequence[int]
"""A PID and its start time in clock ticks. Within one boot, that names one process for good.

For a process that `hidepid` hides, the second number is minus its parent's PID.
"""


def encode(message: Mapping[str, object]) -> bytes:
    return json.dumps(message, separators=(",", ":")).encode() + b"\n"


# From the daemon, about one run. `ToKeeper` and `FromKeeper` are named for protocol 1: today the
# warden takes and sends these messages.


class Wave(TypedDict):
    """Processes that get the stop signal together. The next wave waits until they are gone."""

    members: list[Identity] | None
    """None stands for every process that no later wave names."""
    roots: NotRequired[bool]
    """Whether, of those, a process is left out for as long as its parent is one of them."""
    until: float
    """When the next wave begins at the latest."""
    within: NotRequired[float]
    """The most seconds that this wave may take."""
    pause: NotRequired[bool]
    """Whether it takes all of its time even without members, so that the daemon can act."""
    kill: bool
    """Whether members that are left when its time is up get SIGKILL."""


class Deadlines(TypedDict):
    """When a run is to be stopped. Repeating them can only bring them forward."""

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

    It gets what the leader got, except for these fields. The warden ignores a repeated message,
    and one that comes during a stop.
    """

    type: Literal["start"]
    label: str
    generation: int
    """Higher than in any earlier message with this label."""
    argv: Sequence[str]
    env: dict[str, str]
    streams: Sequence[str | None]
    """The files to append its standard output and error to. None stands for the run's log."""


class Follow(TypedDict):
    """Send `Output` whenever the log has grown."""

    type: Literal["follow"]


class Taken(TypedDict):
    """The journal was read to its end. A keeper of protocol 1 may be waiting for this."""

    type: Literal["taken"]


ToKeeper = Stop | Watch | Start | Follow | Taken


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


class Remains(TypedDict):
    """What is known of a run whose keeper was killed."""

    leader: Identity | None
    reaper: Identity | None
    """The launcher, if every orphan that it inherits is known to be ours."""
    proved: bool
    """Whether the new keeper is sure to find all processes of the run."""
    in_job: NotRequired[bool]
    """Whether the run may share its session with processes that are not ours."""


class Spawn(TypedDict):
    """Fork a keeper, which starts `argv` as the leader of a run."""

    type: Literal["spawn"]
    run: str
    marker: str
    """The value of NODECTL_RUN, by which the run's processes are known without their keeper."""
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
    notify: bool
    """Whether the leader gets a NOTIFY_SOCKET."""
    stop: Deadlines | None
    remains: Remains | None
    """If set, start nothing, and hold what a killed keeper left."""


class Order(Spawn):
    """A process for a keeper to start, as the warden writes it in the ledger."""

    offset: NotRequired[int]
    """Where the run's output begins in the service's log."""
    label: NotRequired[str]
    generation: NotRequired[int]
    streams: NotRequired[Sequence[str | None]]
    """These three are from `Start`."""


class Attach(TypedDict):
    """Send all that is known of this run, and from then on all that happens to it."""

    type: Literal["attach"]
    run: str
    spawn: Spawn | None
    """What to launch first, unless that has been done."""


class ToRun(TypedDict):
    type: Literal["to"]
    run: str
    message: ToKeeper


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
    """This many SIGHUPs have been acted on, and need not be repeated to a new daemon."""

    type: Literal["reloaded"]
    hangups: int


class Exit(TypedDict):
    """Exit with this code once the daemon has exited."""

    type: Literal["exit"]
    code: int


class Upgrade(TypedDict):
    """Once the daemon has exited, become the launcher of this interpreter."""

    type: Literal["upgrade"]
    python: str
    back: NotRequired[bool]
    """Set by the launcher itself, when there is no working interpreter to fall back on."""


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
    """How many of the descriptors are its own: one to `Hold`, and then its ledger."""


class Fork(TypedDict):
    """Fork up to `MOST_FORKS` keepers. Those of one message share the most memory."""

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
    """How many SIGHUPs no daemon has acted on."""
    kill_at: float | None
    replaced: str | None
    """How the last daemon ended, if it failed."""


class Signal(TypedDict):
    type: Literal["signal"]
    name: str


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
    protocol: int
    boot: str
    keeper: Identity
    offset: int
    """Where the run's output begins in the service's log."""
    cgroup: str | None
    marker: str
    remains: Remains | None
    in_job: NotRequired[bool]
    leader: NotRequired[Identity]
    """Added once the leader is forked."""
    starts: NotRequired[bool]
    """Whether `Start` works for this run."""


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
    """It begins with `CANNOT_START` if the trouble is nodectl's own, as when no process is free."""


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
    """Whether the warden had sent that signal, or in protocol 1 the keeper."""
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
    """The time for SIGKILL has come."""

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


FromKeeper = Entry | Replayed | Output | Watchdog


# From the warden to the daemon


class Runs(TypedDict):
    """The first message: the runs that have been launched and not forgotten."""

    type: Literal["runs"]
    runs: list[str]
    pid: int


class Lost(TypedDict):
    """Nothing more will be said of this run: it has no keeper, and its journal has no end."""

    type: Literal["lost"]
    unknown: NotRequired[bool]
    """Whether nothing at all was said. The state folder may have its keeper or its journal."""


class OfRun(TypedDict):
    type: Literal["of"]
    run: str
    message: FromKeeper | Lost


class Forgotten(TypedDict):
    type: Literal["forgotten"]
    run: str


FromWarden = Runs | OfRun | Forgotten


# In the environment of a launcher or a daemon that is being started


class Handover(TypedDict):
    """What a launcher is given, and passes on to its daemons and to its successor."""

    folder: str
    fds: dict[str, int]
    """The descriptors "lock", "launch" (a file of what to run), "control" or "spare" or both, and
    perhaps "http".

    A daemon also gets "launcher" and "warden". Through the latter it sends each warden one end of
    a new connection."""
    cgroup: str | None
    foreground: bool
    sole_reaper: bool | None
    """Whether every orphan that the launcher inherits is a keeper's. None until it has looked."""
    inherited: list[str]
    """The runs that an earlier launcher began, whose orphans do not come to this one."""
    keepers: list[int]
    adopted: NotRequired[list[Identity]]
    """The keepers of earlier launchers."""
    wardens: NotRequired[list[Identity]]
    """Earlier wardens, which must be dead before the next one logs anything."""
    job_keeper: NotRequired[int]
    """The keeper of the run that is `in_job`."""
    fifos: dict[str, int]
    asked: list[str]
    """The stop signals so far, kept for a daemon that has not heard of them."""
    hangups: NotRequired[int]
    upgraded: bool
    fallback: str | None
    """The interpreter from before an upgrade, until a daemon of the new one has come up."""
    stop: Mapping[str, object] | None
    """A `StopRequest`, if this launcher is only to stop what an earlier one left."""
