"""Tells which files of the config have changed, without waiting long for a disk that hangs."""

import asyncio
import time

from nodectl.engine import shortage
from nodectl.store.state import State

_PATIENCE = 1.0


class ConfigWatch:
    """Looks only when asked. One look runs at a time, or a hung disk would take every thread.

    Not a `Sideline`: `status` must work when no thread can be started, and must not wait anew for
    a disk that is known to hang.
    """

    def __init__(self, state: State) -> None:
        self._state = state
        self._look: asyncio.Future[list[str]] | None = None
        self._deadline = 0.0

    async def changed_files(self) -> list[str]:
        """Return the files that differ from what the node has read, or none if that is unknown."""
        from nodectl.config import sources  # Imported late, so that launches come first.

        config, then = self._state.launch.invocation.config, self._state.sources
        if not (config and then):
            return []
        if not self._look or self._look.done():
            loop = asyncio.get_running_loop()
            self._look = loop.run_in_executor(None, sources.changed, config, then)
            self._deadline = time.monotonic() + _PATIENCE
        look = self._look
        await asyncio.wait([look], timeout=max(self._deadline - time.monotonic(), 0))
        changed = look.result() if look.done() and self._state.sources is then else []
        # A file that we had no descriptor to open has not changed for that.
        return [] if changed and shortage.current() else changed
