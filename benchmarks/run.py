"""Measure nodectl against its peers, and write the results into docs/contributing/benchmarks.md."""

import argparse
import compileall
import contextlib
import datetime
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import nodectl

import chart
import leaks
import load
import machine
import ray_cases
import ray_nodes
import report
import results
import sandbox
import scale
import services
import throughput
from measure import Sample

ROOT = Path(__file__).resolve().parent.parent
STORED = ROOT / "benchmarks/results.json"
PAGE = ROOT / "docs/contributing/benchmarks.md"

BENCHMARKS: dict[str, Callable[[int], Iterator[Sample]]] = {
    "head": ray_nodes.head,
    "failover": ray_nodes.failover,
    "rejoin": ray_nodes.rejoin,
    "throughput": throughput.throughput,
    "work": ray_cases.work,
    "fleet": services.fleet,
    "crash": services.crash,
    "probe": load.probe,
    "warden": load.warden,
    "busy": load.busy,
    "logs": services.logs,
    "idle": services.idle,
    "scale": scale.scale,
    "metrics": load.metrics,
    "sweep": load.sweep,
    "restarts": scale.restarts,
    "leaks": leaks.leaks,
}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog='example: make bench ARGS="--only fleet crash --rounds 5"'
    )
    parser.add_argument(
        "--only",
        nargs="+",
        choices=BENCHMARKS,
        default=list(BENCHMARKS),
        metavar="NAME",
        help=f"run these, and keep the figures of the others: {', '.join(BENCHMARKS)}",
    )
    parser.add_argument(
        "--without",
        nargs="+",
        choices=BENCHMARKS,
        default=[],
        metavar="NAME",
        help="leave these out",
    )
    parser.add_argument("--rounds", type=int, default=5, help="trials of each contender (5)")
    parser.add_argument("--no-write", action="store_true", help="print, and change no file")
    parser.add_argument(
        "--beside", type=Path, metavar="BIN", help="repeat each with the nodectl in this folder"
    )
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be 1 or more")
    return options


def isolate() -> None:
    """`ray stop` kills by name, and a sandbox kills every new process that it can see."""
    if os.environ.get("ISOLATED") != "1":
        tool = ROOT / "tests/tools/isolate"
        os.execv(tool, [tool, sys.executable, *sys.argv])
    if sandbox.others():
        sys.exit("ISOLATED is set, but other processes are in sight: unset it, and run again")


def level_the_field() -> None:
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    for name in ("NODECTL_CONFIG", "NODECTL_NAME", "NODECTL_CONTAINMENT", "RAY_ADDRESS"):
        os.environ.pop(name, None)
    # pip compiled the peers when it installed them, which it does not for an editable install.
    compileall.compile_dir(nodectl.__path__[0], quiet=1)


def measure(name: str, rounds: int) -> results.Result:
    result = results.Result(machine.describe(), datetime.date.today().isoformat(), rounds)
    for sample in BENCHMARKS[name](rounds):
        result.add(sample)
    return result


def publish(name: str, result: results.Result) -> None:
    merged = results.load(STORED) | {name: result}
    results.save(STORED, merged)
    report.publish(PAGE, merged)
    chart.draw(PAGE.with_suffix(".svg"), merged)


def main() -> int:
    options = parse()
    isolate()
    level_the_field()
    fresh: results.Results = {}
    other: results.Results = {}
    chosen = [name for name in BENCHMARKS if name in {*options.only} - {*options.without}]
    for name in chosen:
        print(f"{name}: ", end="", file=sys.stderr, flush=True)
        began = time.monotonic()
        try:
            fresh[name] = measure(name, options.rounds)
        except sandbox.TrialError as error:
            print(f"failed, so its earlier figures stay: {error}", file=sys.stderr)
            continue
        print(f"took {time.monotonic() - began:.0f}s", file=sys.stderr)
        if not options.no_write:
            publish(name, fresh[name])
        if options.beside:
            path = f"{options.beside.resolve()}:{os.environ['PATH']}"
            with mock.patch.dict(os.environ, PATH=path), contextlib.suppress(sandbox.TrialError):
                other[name] = measure(name, options.rounds)
    print("", *filter(None, report.sections(fresh).values()), sep="\n\n")
    if options.beside:
        print("", report.beside(fresh, other), sep="\n")
    return 0 if len(fresh) == len(chosen) else 1


if __name__ == "__main__":
    sys.exit(main())
