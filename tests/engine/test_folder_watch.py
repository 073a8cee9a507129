"""The watch on a folder of Ray's session, which anybody may remove."""

import asyncio
import shutil

from nodectl.linux import syscalls
from nodectl.ray.session.access import watching


def test_a_watch_follows_a_folder_that_is_made_again_and_tells_of_each_gap(folder):
    logs, taken, watches = folder / "logs", [], set()

    async def await_event(name):
        (logs / name).touch()
        async with asyncio.timeout(20):
            while f"{logs}/{name}" not in taken:
                await asyncio.sleep(0.01)

    async def watch():
        async with watching(str(logs), syscalls.IN_CREATE, taken.append, watches) as renew:
            assert watches == {renew}
            await renew()
            logs.mkdir()
            await renew()
            with open(logs / "held", "w"):  # While it is open, the kernel keeps the old watch.
                await await_event("first")
                shutil.rmtree(logs)
                logs.mkdir()
                (logs / "perhaps an old one, copied back").touch()
                await renew()
                await renew()
                await await_event("last")

    asyncio.run(watch())
    names = [path and path.removeprefix(f"{logs}/") for path in taken]
    assert (names, watches) == ([None, None, "held", "first", None, "last"], set())
