"""An observer that fails is reported and restarted, and harms nothing else."""

import pytest

from nodectl.core.spec import ServiceSpec
from nodectl.engine.observer import Metric, Observer
from simulation import simulated


class Witness(Observer):
    name = "the witness"
    section = "witness"

    def __init__(self, breaks=None):
        self.breaks = breaks
        self.starts = 0
        self.kinds = []

    def called(self, method):
        if method == self.breaks:
            raise OSError("no luck")

    async def run(self):
        self.starts += 1
        self.called("run")

    def on_event(self, event):
        self.called("on_event")
        self.kinds.append(event.kind)

    def status(self):
        self.called("status")
        return "well"

    def warnings(self):
        self.called("warnings")
        return []

    def metrics(self):
        self.called("metrics")
        return [Metric("seen", "", {(): 1})]


@pytest.mark.parametrize("method", ["run", "on_event", "status", "warnings", "metrics"])
def test_a_failure_in_any_method_harms_neither_the_node_nor_another_observer(tmp_path, method):
    with simulated(tmp_path, (ServiceSpec("a", "a", ("polite",)),)) as world:
        observers, views = world.engine.observers, world.operations.views
        broken, sound = Witness(breaks=method), Witness()
        sound.section = "sound"

        async def begin():
            observers.add(broken)
            observers.add(sound)
            observers.start()

        async def look():
            observers.sections(), observers.metrics(), views.health()
            return observers.sections(), observers.metrics(), views.health()

        world.run(begin())
        world.wait(0.5)
        sections, metrics, health = world.run(look())
        assert (sections, len(metrics)) == ({"witness": None, "sound": "well"}, 1)
        fault = "the witness has failed, and will be restarted (OSError: no luck)"
        assert (health.ready, health.warnings) == (True, [fault])
        assert [event.message for event in world.events() if event.kind == "warning"] == [fault]
        assert {"ready", "warning"} <= set(sound.kinds)

        broken.breaks = None
        world.wait(2)
        sections, _, health = world.run(look())
        assert (sections["witness"], health.warnings) == ("well", [])
        assert (broken.starts, sound.starts) == (2, 1)


def test_an_observer_that_keeps_failing_is_restarted_less_and_less_often(tmp_path):
    with simulated(tmp_path, ()) as world:

        async def begin():
            world.engine.observers.add(broken)
            world.engine.observers.start()

        broken = Witness(breaks="run")
        world.run(begin())
        world.wait(600)
        assert 10 < broken.starts < 20
