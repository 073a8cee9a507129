"""The app of serve.toml. GET /?seconds=N answers after that long."""

import asyncio

from ray import serve
from starlette.requests import Request


@serve.deployment
class Hello:
    async def __call__(self, request: Request) -> str:
        await asyncio.sleep(min(float(request.query_params.get("seconds", 0)), 10))
        return "Hello.\n"


app = Hello.bind()
