"""Asks a cloud's metadata service whether this machine is about to end, and stops the node in time.

Requests go straight to the configured address: they use no proxy, and follow no redirect.
"""

import asyncio
import math
import time
import urllib.parse
from collections.abc import Mapping

from nodectl.core import text
from nodectl.core.spec import Preemption, Provider
from nodectl.engine.observer import Metric, Observer
from nodectl.engine.operations import Operations
from nodectl.engine.probes import ProbeError, Response, request
from nodectl.linux.fs import OutOfResourcesError
from nodectl.observers.spot import rules
from nodectl.observers.spot.rules import Notice
from nodectl.store.history import Event


def _content(answer: Response) -> bytes:
    if answer.status != 200:
        raise ValueError(f"HTTP status {answer.status}")
    return answer.body


def _time(answer: Response) -> float:
    """Return the time in the Date header, or else ours. A notice's time is by the cloud's clock."""
    date = answer.headers.get(b"date")
    return rules.http_date(date.decode()).timestamp() if date else time.time()


class Cloud:
    interval = 1.0
    """Seconds from a response to the next request."""
    hold = 0
    """Seconds for which the service may hold the next request open, as a long poll."""

    def __init__(self, config: Preemption) -> None:
        self.config = config

    async def notice(self) -> Notice | None:
        """Ask once. Raises `ProbeError` if there is no answer, and ValueError for a bad one."""
        raise NotImplementedError

    async def _call(self, method: str, target: str, headers: Mapping[str, str]) -> Response:
        url = f"http://{self.config.endpoint.removesuffix(':80')}{target}"
        return await request(url, method, headers, read_body=True)


class Aws(Cloud):
    interval = 5.0  # As AWS advises. Its notice comes two minutes ahead, and has the time in it.
    _token = ""

    async def notice(self) -> Notice | None:
        if not self._token or (answer := await self._ask()).status == 401:  # The token has expired.
            headers = {"X-aws-ec2-metadata-token-ttl-seconds": "21600", "Content-Length": "0"}
            token = _content(await self._call("PUT", "/latest/api/token", headers)).strip()
            if not (token and token.isascii() and token.decode().isprintable()):
                raise ValueError("the token is not text")
            self._token = token.decode()
            answer = await self._ask()
        return None if answer.status == 404 else rules.from_aws(_content(answer), _time(answer))

    async def _ask(self) -> Response:
        headers = {"X-aws-ec2-metadata-token": self._token}
        return await self._call("GET", "/latest/meta-data/spot/instance-action", headers)


class Gcp(Cloud):
    _etag = b""
    _clear_at = -math.inf
    """When GCP last told this daemon that there was no notice. An earlier daemon may have hung."""

    async def notice(self) -> Notice | None:
        target, asked = "/computeMetadata/v1/instance/preempted", time.monotonic()
        if self.hold:  # With the ETag, a change since the last response is returned at once.
            wait = {"wait_for_change": "true", "last_etag": self._etag, "timeout_sec": self.hold}
            target += f"?{urllib.parse.urlencode(wait)}"
        self.hold = 0  # After a failure, the next request is not a long poll.
        answer = await self._call("GET", target, {"Metadata-Flavor": "Google"})
        unwatched = asked - self._clear_at
        if not (found := rules.from_gcp(_content(answer), self.config.notice, unwatched)):
            self._etag, self._clear_at = answer.headers.get(b"etag", b""), time.monotonic()
            self.hold = 5 if self._etag else 0
        return found


class Azure(Cloud):
    interval = 2.0  # 1 s would double an idle node's CPU time, and a notice has its deadline.

    async def notice(self) -> Notice | None:
        answer = await self._get("scheduledevents?api-version=2020-07-01")
        if not (found := rules.from_azure(_content(answer), _time(answer))):
            return None
        own = await self._get("instance/compute/name?api-version=2021-02-01&format=text")
        name = _content(own).decode().strip().lower()
        return next((one for one in found if name in map(str.lower, one.machines)), None)

    async def _get(self, target: str) -> Response:
        return await self._call("GET", f"/metadata/{target}", {"Metadata": "true"})


BY_PROVIDER: dict[Provider, type[Cloud]] = {"aws": Aws, "gcp": Gcp, "azure": Azure}

_ANSWER_WITHIN = 3.0
_RETRY_AFTER = 1.0
_DEGRADED_AFTER = 3
"""Failures in a row."""


class PreemptionWatch(Observer):
    name = "the watch for spot notices"

    def __init__(self, operations: Operations) -> None:
        self._operations = operations
        self._engine = operations.engine
        self._trouble: str | None = None

    async def run(self) -> None:
        engine, state = self._engine, self._engine.state
        while not state.preempted:
            await engine.changes.until(lambda: state.reactions.preemption)
            if config := state.reactions.preemption:
                notice = await self._watch(BY_PROVIDER[config.provider](config))
                self._set_trouble(None)
                if notice:
                    await self._stop(config.provider, notice)

    async def _watch(self, cloud: Cloud) -> Notice | None:
        """Poll the metadata service for a notice. Return None if a reload changes `preemption`."""
        state, failures = self._engine.state, 0
        while state.reactions.preemption == cloud.config:
            timeout = cloud.hold + _ANSWER_WITHIN
            try:
                async with asyncio.timeout(timeout):
                    notice = await cloud.notice()
            except (ProbeError, OutOfResourcesError, ValueError, TimeoutError) as error:
                if (failures := failures + 1) == _DEGRADED_AFTER:
                    why = str(error) or f"no answer in {text.duration(timeout)}"
                    why = text.shorten(text.printable(why), 200)
                    provider = cloud.config.provider
                    self._set_trouble(f"a spot notice from {provider} would be missed: {why}")
            else:
                if notice and state.reactions.preemption == cloud.config:
                    return notice
                failures = 0
                self._set_trouble(None)
            await asyncio.sleep(_RETRY_AFTER if failures else cloud.interval)
        return None

    def _set_trouble(self, trouble: str | None) -> None:
        if trouble != self._trouble:
            self._trouble = trouble
            self._engine.changes.announce()
            if trouble:
                self._engine.recorder.warn(trouble)

    async def _stop(self, provider: str, notice: Notice) -> None:
        stop = rules.stop_for(provider, notice)
        self._engine.state.preempted = True
        self._engine.recorder.add(Event("preemption", None, f"{provider} gave a {stop.reason}"))
        await self._operations.shut_down(stop, wait=False)

    def warnings(self) -> list[str]:
        return [self._trouble] if self._trouble else []

    def metrics(self) -> list[Metric]:
        preempted = self._engine.state.preempted
        return [Metric("preempted", "Whether a spot notice has come.", {(): preempted})]
