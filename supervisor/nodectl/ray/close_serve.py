"""close_serve.py ADDRESS NODE_IP [NODE_ID]: refuse new requests, and wait for those in flight.

This is a script for Ray's own Python, which may be older than nodectl's. nodectl never imports it.
It closes the Serve proxy of one node, or of all.

Serve has no call for this. `serve.delete` comes nearest, but it drops the requests that wait in a
proxy or between two deployments, and it removes the apps for good. So the proxies are changed in
place, and deletion is left for those that cannot be, in a cluster that is about to end.
"""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Iterable
from typing import Any

import ray


def close(actor: Any) -> None:
    """Make a proxy answer every new request with 503 or UNAVAILABLE. This runs inside it."""
    proxies = [proxy for proxy in (actor.http_proxy, actor.grpc_proxy) if proxy]
    for proxy in proxies:
        # Each is read first, so that a Serve which lacks one is left as it was.
        _ = proxy.not_found_response, proxy.health_response, proxy._ongoing_requests
        _ = proxy.proxy_router.match_route, proxy.proxy_router.get_handle_for_endpoint
    for proxy in proxies:
        proxy.update_draining(True)
        proxy.not_found_response = lambda _, proxy=proxy: proxy.health_response(
            healthy=False, message="This node is stopping."
        )
        proxy.proxy_router.match_route = lambda _: None
        proxy.proxy_router.get_handle_for_endpoint = lambda _: None


def in_flight(actor: Any) -> int:
    return sum(proxy._ongoing_requests for proxy in (actor.http_proxy, actor.grpc_proxy) if proxy)


def ask(proxies: Iterable[Any], question: Callable[[Any], object]) -> dict[Any, object]:
    """Return the answers of the proxies that are still alive."""
    answers = {}
    for proxy, call in [(proxy, proxy.__ray_call__.remote(question)) for proxy in proxies]:
        with contextlib.suppress(ray.exceptions.RayActorError):
            answers[proxy] = ray.get(call)
    return answers


def delete_apps() -> None:
    from ray import serve

    for name in serve.status().applications:
        serve.delete(name, _blocking=False)
    while serve.status().applications:
        time.sleep(0.1)


def main(address: str, node_ip: str, node_id: str | None = None) -> None:
    ray.init(address, _node_ip_address=node_ip, logging_level="ERROR", log_to_driver=False)
    controller = ray.get_actor("SERVE_CONTROLLER_ACTOR", namespace="serve")
    by_node = ray.get(controller.get_proxies.remote())
    proxies = [proxy for node, proxy in by_node.items() if node_id in (None, node)]
    try:
        ask(proxies, close)
    except AttributeError as error:
        if node_id:
            sys.exit(f"this Serve's proxy cannot be closed: {str(error).splitlines()[-1]}")
        delete_apps()
        print("deleted")
        return
    while proxies := [proxy for proxy, count in ask(proxies, in_flight).items() if count]:
        time.sleep(0.05)


if __name__ == "__main__":
    main(*sys.argv[1:])
