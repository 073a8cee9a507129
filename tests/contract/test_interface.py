"""Today's commands, config keys, JSON, routes, metrics and client include each release's.

`interface.py` collects the facts, and says how to record those of a new release.
"""

import pytest

import installs
import interface

MARKS = {interface.running_node: pytest.mark.slow, interface.ray_node: pytest.mark.ray}


@pytest.mark.parametrize(
    "section", [pytest.param(s, marks=MARKS.get(s, ())) for s in interface.SECTIONS]
)
def test_all_that_a_release_offered_is_still_offered(node, section):
    today = interface.with_bare_fields(set(section(node)))
    for version in installs.RELEASES:
        promised = interface.recorded(version, section)
        assert promised
        missing = sorted(promised - today)
        assert not missing, "\n".join(
            [f"these held in release {version}, but not today:", *missing]
        )
