"""Random input for the readers of the protocol, the ledger, the journals and the logs."""

import contextlib
import json
import os
import socket
import tempfile

from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from nodectl.cli import render
from nodectl.core import run as runs
from nodectl.host import ledger, protocol
from nodectl.host import logs as output
from nodectl.host.folder import Folder
from nodectl.host.loop import Channel
from nodectl.linux import procfs
from nodectl.store import journals
from nodectl.store.logs import Log

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", "0"))
fuzzed = settings(
    max_examples=EXAMPLES or 60,
    derandomize=not EXAMPLES,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
WORDS = st.text(st.characters(exclude_categories=["Cs"]) | st.sampled_from("\n\udcff"))
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=4,
)
MESSAGES = st.lists(st.dictionaries(WORDS, VALUES, max_size=3), max_size=5)


@fuzzed
@given(MESSAGES, st.lists(st.integers(0, 400)), st.integers(0, 20))
def test_a_channel_gives_the_whole_messages_however_they_arrive(messages, cuts, torn):
    data = b"".join(map(protocol.encode, messages))
    data = data[: max(len(data) - torn, 0)]
    ours, theirs = socket.socketpair()
    with ours, theirs:
        channel, received, cuts = Channel(ours), [], sorted(cuts)
        for start, end in zip([0, *cuts], [*cuts, None], strict=True):
            theirs.sendall(data[start:end])
            received += channel.receive_all()
    assert received == messages[: data.count(b"\n")]


@fuzzed
@given(MESSAGES, st.integers(0, 400))
def test_a_torn_ledger_keeps_its_whole_frames_and_can_be_added_to(messages, length):
    with contextlib.closing(ledger.Ledger.create("/tmp")) as written:
        ends = [written.append(ledger.NOTE, message) for message in messages]
        notes = written.fd(ledger.NOTES)
        os.ftruncate(notes, length := min(ledger.FRAMES_AT + length, max([0, *ends])))
        recovered = ledger.Ledger(None, {ledger.NOTES: notes})
        recovered.load()
        recovered.append(ledger.NOTE, {"last": True})
        whole = messages[: sum(end <= length for end in ends)]
        assert [frame for _, _, frame in recovered.load()] == [*whole, {"last": True}]


HOW = {"pid": 5, "code": None, "signal": 15, "ours": True, "oom": False}
BEGAN = {"protocol": 2, "boot": procfs.boot(), "keeper": [4, 1], "offset": 0, "marker": "m"}
JOURNAL = [
    {"type": "began", "at": 1.0, "cgroup": None, "remains": None, **BEGAN},
    {"type": "launched", "at": 2.0, "leader": [5, 1]},
    {"type": "signalled", "at": 3.0, "signal": 15, "count": 1, "named": [[5, ["sleep"]]]},
    {"type": "exited", "at": 4.0, "label": "leader", **HOW},
    {"type": "ended", "at": 5.0, "last": None, "dropped": 0, "output": ""},
]
FIELDS = st.sampled_from([(i, key) for i, entry in enumerate(JOURNAL) for key in entry])


@fuzzed
@given(st.dictionaries(FIELDS, VALUES, max_size=2), st.lists(FIELDS, max_size=1))
@example({(0, "type"): "of a later release"}, [(0, "cgroup")])
@example({(0, "type"): "of a later release"}, [(0, "at")])
def test_a_damaged_journal_is_set_aside_or_can_be_acted_on(changed, removed):
    entries = [dict(entry) for entry in JOURNAL]
    for (index, key), value in changed.items():
        entries[index][key] = value
    for index, key in removed:
        del entries[index][key]
    with tempfile.TemporaryDirectory() as path:
        folder, complaints, state = Folder(path), [], runs.Run()
        os.mkdir(folder.runs)
        with open(folder.journal("a@1"), "w") as file:
            json.dump({"format": 1, "entries": entries}, file)
        began = journals.began(folder, "a@1")
        loaded = journals.load(folder, "a@1", complaints.append)
        is_ours = loaded and all(loaded[0].get(key) == JOURNAL[0][key] for key in ("type", "boot"))
        assert began == (loaded[0] if is_ours else None)
        assert (loaded, len(complaints)) in ((entries, 0), ([], 1))
        assert loaded or changed or removed
        for index, key in removed:  # An entry of another type may do without the other fields.
            if key in ("type", "at") or entries[index]["type"] == JOURNAL[index]["type"]:
                assert not loaded
        for entry in loaded:
            state = runs.after_entry(state, entry)
        assert state.heard == len(loaded)


MARKS = st.lists(st.tuples(st.integers(0, 400), st.floats())).map(
    lambda marks: b"".join(output.MARK.pack(*mark) for mark in marks)
)
SEGMENTS = st.dictionaries(
    st.integers(0, 300), st.tuples(st.text("ab\n").map(str.encode), MARKS | st.binary()), max_size=4
)


@fuzzed
@given(SEGMENTS, st.integers(0, 9), st.floats(0, 1e10))
def test_segments_and_indexes_in_any_state_read_as_their_bytes(segments, lines, moment):
    with tempfile.TemporaryDirectory() as logs:
        os.mkdir(folder := f"{logs}/one")
        for start, contents in segments.items():
            for suffix, content in zip(("log", "idx"), contents, strict=True):
                with open(output.segment_path(folder, start, suffix), "wb") as file:
                    file.write(content)
        log, starts = Log(logs, "one"), sorted(segments)
        ends = [*starts[1:], 1 << 30][: len(starts)]
        whole = b"".join(segments[a][0][: b - a] for a, b in zip(starts, ends, strict=True))

        def read_from(offset):
            pieces = list(log.pieces(offset, log.end()))
            assert all(render.clock(written) for written, _, _ in pieces)
            return b"".join(data for _, _, data in pieces)

        assert read_from(0) == whole
        assert whole.endswith(read_from(log.start_of_time(moment)))
        expected = whole.splitlines(keepends=True)[-lines:] if lines else []
        assert read_from(log.start_of_last(lines)) == b"".join(expected)
