"""Asks a cloud's metadata service whether this machine is about to end.

The calls go straight to the configured address: through no proxy, and after no redirect.
"""

import math
import time
import urllib.parse
from collections.abc import Mapping
from typing import NamedTuple

import h11

from nodectl.core import notices, units
from nodectl.core.notices import Notice
from nodectl.core.spec import Preemption, Provider
from nodectl.engine.network_probes import connection

_LARGEST_ANSWER = 1 << 20


class Answer(NamedTuple):
    status: int
    body: bytes
    headers: Mapping[bytes, bytes]

    @property
    def content(self) -> bytes:
        if self.status != 200:
            raise ValueError(f"HTTP status {self.status}")
        return self.body

    @property
    def now(self) -> float:
        """The cloud's own time, if it gave that. A notice's time is by its clock, not by ours."""
        date = self.headers.get(b"date")
        return notices.http_date(date.decode()).timestamp() if date else time.time()


class Cloud:
    interval = 1.0
    """Seconds from an answer to the next question."""
    hold = 0
    """Seconds for which the service may hold back its next answer, if it has no news."""

    def __init__(self, config: Preemption) -> None:
        self.config = config

    async def notice(self) -> Notice | None:
        """Ask once. Raises `ProbeError` if there is no answer, and ValueError for a bad one."""
        raise NotImplementedError

    async def _call(self, method: str, target: str, headers: Mapping[str, str]) -> Answer:
        address, peer = self.config.endpoint, h11.Connection(h11.CLIENT)
        fields = {"Host": address.removesuffix(":80"), "Connection": "close", **headers}
        status, body, theirs, received = 0, b"", {}, 0
        async with connection(*units.address(address)) as (reader, writer):
            request = h11.Request(method=method, target=target, headers=list(fields.items()))
            writer.write(peer.send(request))
            while not isinstance(event := peer.next_event(), h11.EndOfMessage):
                if isinstance(event, h11.Response):
                    status, theirs = event.status_code, dict(event.headers)
                elif isinstance(event, h11.Data):
                    body += event.data
                elif event is h11.NEED_DATA:
                    data = await reader.read(1 << 16)
                    if not (received := received + len(data)):
                        raise ValueError("the connection was closed without an answer")
                    if received > _LARGEST_ANSWER:
                        raise ValueError("the answer is larger than 1 MiB")
                    peer.receive_data(data)
        return Answer(status, body, theirs)


class Aws(Cloud):
    interval = 5.0  # As AWS advises. Its notice comes two minutes ahead, and has the time in it.
    _token = ""

    async def notice(self) -> Notice | None:
        if not self._token or (answer := await self._ask()).status == 401:  # It has expired.
            headers = {"X-aws-ec2-metadata-token-ttl-seconds": "21600", "Content-Length": "0"}
            token = (await self._call("PUT", "/latest/api/token", headers)).content.strip()
            if not (token and token.isascii() and token.decode().isprintable()):
                raise ValueError("the token is not text")
            self._token = token.decode()
            answer = await self._ask()
        return None if answer.status == 404 else notices.from_aws(answer.content, answer.now)

    async def _ask(self) -> Answer:
        headers = {"X-aws-ec2-metadata-token": self._token}
        return await self._call("GET", "/latest/meta-data/spot/instance-action", headers)


class Gcp(Cloud):
    _etag = b""
    _clear_at = -math.inf
    """When it last told this daemon that there was no notice. The last may have hung for long."""

    async def notice(self) -> Notice | None:
        target, asked = "/computeMetadata/v1/instance/preempted", time.monotonic()
        if self.hold:  # With the tag, a change since the last answer is not waited for again.
            wait = {"wait_for_change": "true", "last_etag": self._etag, "timeout_sec": self.hold}
            target += f"?{urllib.parse.urlencode(wait)}"
        self.hold = 0  # After a failure, the next question is a plain one.
        answer = await self._call("GET", target, {"Metadata-Flavor": "Google"})
        unwatched = asked - self._clear_at
        if not (found := notices.from_gcp(answer.content, self.config.notice, unwatched)):
            self._etag, self._clear_at = answer.headers.get(b"etag", b""), time.monotonic()
            self.hold = 5 if self._etag else 0
        return found


class Azure(Cloud):
    interval = 2.0  # Every second would double an idle node's CPU time. A notice has its time.

    async def notice(self) -> Notice | None:
        answer = await self._get("scheduledevents?api-version=2020-07-01")
        if not (found := notices.from_azure(answer.content, answer.now)):
            return None
        own = await self._get("instance/compute/name?api-version=2021-02-01&format=text")
        name = own.content.decode().strip().lower()
        return next((one for one in found if name in map(str.lower, one.machines)), None)

    async def _get(self, target: str) -> Answer:
        return await self._call("GET", f"/metadata/{target}", {"Metadata": "true"})


BY_PROVIDER: dict[Provider, type[Cloud]] = {"aws": Aws, "gcp": Gcp, "azure": Azure}
