"""Disturb a working cluster under plain Ray and under nodectl, and fail if nodectl loses more.

Plain Ray's half writes its results to plain-ray.json, and nodectl's half is judged by that file.
"""

import argparse
import contextlib
import json
import os
import random
import signal
import sys
import time
import traceback

import rays
from compare import disturbances, stops
from compare.cluster import HERE
from compare.trial import Trial, say
from compare.work import FATES, KEPT, LOST, Fate
from harness import TOOLS, is_real_root, kill, wait_for

RECORD = HERE / "plain-ray.json"
GROUPS = {"disturbances": disturbances.WINDOWS, "stops": stops.WINDOWS}
LONGEST_CHAOS = 45


def select(names):
    """The windows, each with only the disturbances that are named, or whose group is."""
    windows = [
        [disturbance for disturbance in window if {group, disturbance.name} & set(names)]
        for group, all_windows in GROUPS.items()
        for window in all_windows
    ]
    return list(filter(None, windows))


def run_half(half, windows):
    """Yields each window, with what was not kept in it."""
    stopping = [window for window in windows if window in stops.WINDOWS]
    others = [window for window in windows if window not in stopping]
    for for_stops, chosen in ((False, others), (True, stopping)):
        with contextlib.closing(Trial(half, for_stops)) as trial:
            for window in chosen:
                fates = trial.disturb(window)
                yield window, {name: fate.kind for name, fate in sorted(fates.items())}


def write_record(record):
    """One line for each disturbance."""

    def lines(results):
        return ",\n".join(f'    "{name}": {json.dumps(results[name])}' for name in sorted(results))

    releases = (f'  "{release}": {{\n{lines(record[release])}\n  }}' for release in sorted(record))
    RECORD.write_text("{\n" + ",\n".join(releases) + "\n}\n")


def describe(fates):
    names = {kind: [name for name in fates if fates[name] == kind] for kind in FATES[::-1]}
    return "; ".join(f"{kind} {', '.join(names[kind])}" for kind in names if names[kind]) or "kept"


def worse(ours, plain, window):
    """The pieces of work that fared worse under nodectl, though nobody had asked for that."""
    asked_for = {name for disturbance in window for name in disturbance.costs}
    return [
        name
        for name, kind in ours.items()
        if FATES.index(kind) > FATES.index(plain.get(name, KEPT)) and name not in asked_for
    ]


def compare(windows, only):
    release = ".".join(map(str, rays.version()))
    record = json.loads(RECORD.read_text())
    plain = record.setdefault(release, {})
    if only != "nodectl":
        for window, fates in run_half("plain", windows):
            plain |= {disturbance.name: fates for disturbance in window}
            write_record(record)
    if missing := [d.name for window in windows for d in window if d.name not in plain]:
        sys.exit(
            f"Ray {release} has no record for {' '.join(missing)}: run these with --only=plain"
        )
    results = (
        [(w, None) for w in windows] if only == "plain" else list(run_half("nodectl", windows))
    )

    rows, failures = [("Disturbance", f"Plain Ray {release}", "nodectl", "")], 0
    for window, ours in results:
        theirs = {name: kind for d in window for name, kind in plain[d.name].items()}
        harmed = worse(ours or {}, theirs, window)
        failures += bool(harmed)
        said = "not run" if ours is None else describe(ours)
        rows.append((window[0].name, describe(theirs), said, harmed and ", ".join(harmed)))
        rows += [(f"+ {disturbance.name}", "", "", "") for disturbance in window[1:]]
    widths = [max(len(row[column]) for row in rows) for column in (0, 1)]
    print()
    for name, theirs, ours, harmed in rows:
        verdict = f"WORSE: {harmed}" if harmed else ""
        print(f"{name:{widths[0]}}  {theirs:{widths[1]}}  {ours}  {verdict}".rstrip())
    return f"nodectl did worse than plain Ray in {failures} of {len(results)}" if failures else 0


def chaos(windows, half, minutes, seed):
    """Each round is a random part of a random window, for random times, and then a rest."""
    windows = list(filter(None, ([d for d in window if d.chaos] for window in windows)))
    if not windows:
        return "none of these disturbances is fit for a chaos run"
    dice, rounds, losses, until = random.Random(seed), 0, [], None
    with contextlib.closing(Trial(half)) as trial:
        while until is None or time.monotonic() < until:
            window = dice.choice(windows)
            chosen = [
                d._replace(seconds=min(d.seconds, LONGEST_CHAOS) * min(1, dice.uniform(0.1, 1.5)))
                for d in dice.sample(window, dice.randint(1, len(window)))
            ]
            try:
                fates = trial.disturb(chosen)
            except Exception:
                traceback.print_exc()
                fates = {"the round, to an error": Fate(LOST)}
            until = until or time.monotonic() + 60 * minutes
            rounds += 1
            if fates:
                losses.append((rounds, chosen, {name: fate.kind for name, fate in fates.items()}))
            time.sleep(dice.uniform(3, 10))  # The GCS forgets a raylet's failed checks meanwhile.
    say(f"{half}, seed {seed}: {rounds} rounds, of which {len(losses)} cost something")
    for number, chosen, fates in losses:
        print(f"round {number}, {' + '.join(d.name for d in chosen)}: {describe(fates)}")
    return "work was lost" if any(set(fates) - {"requests"} for *_, fates in losses) else 0


def kill_gcs(kills, seed):
    """Kill a durable head's GCS at random moments, also while the last one is being replaced."""
    dice, done, losses = random.Random(seed), 0, []

    def kill_some(cluster):
        for _ in range(count):
            time.sleep(dice.choice([0.05, 0.3, 1, 4]) * dice.uniform(0, 2))
            kill(*disturbances.found(cluster.head, "gcs"))

    with contextlib.closing(Trial("nodectl", durable=True)) as trial:
        while count := min(kills - done, 5):
            done += count
            name = f"kill the GCS, {done} of {kills}"
            losses += trial.disturb([disturbances.Disturbance(name, 0, kill_some)])
        head = trial.cluster.head.node
        wait_for(lambda: head.status()["ready"], 60)
        restarts = head.status()["ray"]["restarts"]
    say(f"seed {seed}: {len(losses)} losses; started again: {restarts}")
    return "work was lost" if losses or restarts["gcs"] < kills or restarts["raylet"] else 0


def main():
    names = [*GROUPS, *(d.name for window in select(GROUPS) for d in window)]
    parser = argparse.ArgumentParser("compare", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of: {' '.join(names)}")
    parser.add_argument("--only", choices=["plain", "nodectl"], help="run one half")
    parser.add_argument("--chaos", type=float, metavar="MINUTES", help="disturb at random")
    parser.add_argument("--kill-gcs", type=int, metavar="TIMES", help="of a durable head")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    if unknown := set(options.names) - set(names):
        parser.error(f"unknown: {' '.join(unknown)}. --help lists the names")
    if not is_real_root():
        parser.error("only root can mount and freeze the nodes' disks")
    if not os.environ.get("ISOLATED"):
        os.execv(TOOLS / "isolate", [TOOLS / "isolate", *sys.orig_argv])
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # A frozen disk must be thawed.
    if options.kill_gcs:
        return kill_gcs(options.kill_gcs, options.seed)
    windows = select(options.names or ["disturbances"])
    if options.chaos is not None:
        return chaos(windows, options.only or "nodectl", options.chaos, options.seed)
    return compare(windows, options.only)


if __name__ == "__main__":
    sys.exit(main())
