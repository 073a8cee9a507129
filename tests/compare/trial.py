"""Applies disturbances to one cluster, and mends as little as it must between them."""

import contextlib
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from compare.cluster import Cluster
from compare.work import LOST, Work
from harness import ROOT

EVIDENCE = ROOT / "build" / "compare"
_BEGAN = time.monotonic()


def say(text):
    minutes, seconds = divmod(int(time.monotonic() - _BEGAN), 60)
    print(f"{minutes:3}:{seconds:02} {text}", flush=True)


class Trial:
    def __init__(self, half, for_stops=False, durable=False):
        self.half, self.for_stops, self.durable = half, for_stops, durable
        self.cluster = self.work = None
        self.lost, self.is_spoiled = [], False

    def disturb(self, window):
        """Return the fate of each piece of work that was not kept."""
        try:
            self._mend()
            self._apply(window)
        except Exception:
            self.is_spoiled = True
            self._save_evidence("error")
            raise
        fates = self.work.fates(max(disturbance.recovery for disturbance in window))
        self.lost = [name for name, fate in fates.items() if fate.kind == LOST]
        self.is_spoiled = any(disturbance.spoils for disturbance in window)
        names = " + ".join(f"{d.name} {d.seconds:.0f}s".removesuffix(" 0s") for d in window)
        say(f"{self.half}: {names}: {'' if fates else 'all kept'}")
        for name, fate in fates.items():
            say(f"    {name} {fate.kind}: {fate.reason}".removesuffix(": "))
        if fates:
            self._save_evidence(window[0].name)
        return fates

    def _apply(self, window):
        interrupted = threading.Event()

        def apply(disturbance):
            with disturbance.apply(self.cluster) or contextlib.nullcontext():
                interrupted.wait(disturbance.seconds)

        with ThreadPoolExecutor(len(window)) as pool:
            try:
                list(pool.map(apply, window))
            finally:
                interrupted.set()

    def _mend(self):
        if self.cluster and not self.is_spoiled and self.cluster.is_whole():
            try:
                return self.work.start(self.lost) if self.lost else None
            except AssertionError as error:
                say(f"{self.half}: {error}")
        self.close()
        self.cluster = Cluster(self.half == "nodectl", self.for_stops, self.durable)
        self.work = Work(self.cluster)
        self.cluster.start()
        say(f"{self.half}: a new cluster is up")
        self.work.start(self.work.pieces)
        return say(f"{self.half}: its work is under way")

    def _save_evidence(self, name):
        folder = EVIDENCE / f"{time.strftime('%m%d-%H%M%S')}-{self.half}-{name}"
        folder.mkdir(parents=True, exist_ok=True)
        logs = [(log, log.name) for log in self.cluster.folder.glob("work/*.log")]
        for node in self.cluster.nodes:
            (folder / f"{node.name}-{node.ip}-events.txt").write_text(node.events())
            for pattern in ("raylet*.out", "raylet*.err", "gcs_server.out", "monitor.log"):
                found = node.temp.glob(f"session_2*/logs/{pattern}")
                logs += [(log, f"{node.name}-{node.ip}-{log.name}") for log in found]
        for log, saved_name in logs:
            shutil.copy(log, folder / saved_name)
        say(f"    events and logs: {folder.relative_to(ROOT)}")

    def close(self):
        if self.cluster:
            self.work.stop()
            self.cluster.close()
        self.cluster = None
