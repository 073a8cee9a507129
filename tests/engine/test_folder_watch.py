"""The watch on a folder of Ray's session, which anybody may remove."""

import asyncio
import shutil

from nodectl.linux import syscalls
from nodectl.ray.session.access import watching


def test_no_file_is_missed_or_taken_twice_when_the_folder_is_made_again(folder):
    (logs := folder / "logs").mkdir()
    (logs / "older than the watch").touch()
    taken = []

    async def await_event(name):
        (logs / name).touch()
        async with asyncio.timeout(20):
            while f"{logs}/{name}" not in taken:
                await asyncio.sleep(0.01)

    async def watch():
        async with watching(str(logs), syscalls.IN_CREATE, taken.append) as renew:
            await renew()
            with open(logs / "held", "w"):  # While it is open, the kernel keeps the old watch.
                await await_event("first")
                shutil.rmtree(logs)
                await renew()
                logs.mkdir()
                (logs / "unwatched").touch()
                await renew()
                await renew()
                await await_event("last")

    asyncio.run(watch())
    names = [path and path.removeprefix(f"{logs}/") for path in taken]
    assert names == [None, "held", "first", None, "unwatched", "last"]
