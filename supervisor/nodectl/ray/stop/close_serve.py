"""close_serve.py ADDRESS NODE_IP [NODE_ID]: refuse new requests, and wait for those in flight.

This is a script for Ray's own Python, which may be older than nodectl's. nodectl never imports it.
It closes the Serve proxy of one node, or of all.

Serve has no call for this. `serve.delete` comes nearest, but it drops the requests that wait in a
proxy or between two deployments, and it removes the apps for good. So the proxies are patched in
place. The apps are deleted only if the patch fails and the whole cluster is about to end.
"""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import AsyncIterator, Callable
from typing import Any

import ray

MESSAGE = "This node is stopping."
_PLACED_WITHIN = 2.0
"""A replica that does not answer in this time is taken to be waiting for a node."""


def close(actor: Any) -> None:
    """Make a proxy answer every new request with 503 or UNAVAILABLE. This runs inside it."""
    if hasattr(actor, "_haproxy"):  # These rules take effect with the reload that draining makes.
        haproxy: Any = sys.modules["ray.serve._private.haproxy"]
        haproxy.HAPROXY_HEALTHZ_RULES_TEMPLATE += (
            f'\n    http-request return status 503 content-type text/plain string "{MESSAGE}"\n'
        )
        haproxy.HAPROXY_GRPC_HEALTHZ_RULES_TEMPLATE += (
            "\n    http-request return status 200 content-type application/grpc"
            f' hdr grpc-status 14 hdr grpc-message "{MESSAGE}"\n'
        )
        return

    async def refuse(proxy: Any) -> AsyncIterator[Any]:
        async for part in proxy.health_response(healthy=False, message=MESSAGE):
            if not isinstance(part, bytes):  # A gRPC stream would send bytes as a reply message.
                yield part

    proxies = [proxy for proxy in (actor.http_proxy, actor.grpc_proxy) if proxy]
    for proxy in proxies:
        # Raise AttributeError before patching anything, if this Serve lacks one of these.
        _ = proxy.not_found_response, proxy.health_response, proxy._ongoing_requests
        _ = proxy.proxy_router.match_route, proxy.proxy_router.get_handle_for_endpoint
    for proxy in proxies:
        proxy.not_found_response = lambda _, proxy=proxy: refuse(proxy)
        proxy.proxy_router.match_route = lambda _: None
        proxy.proxy_router.get_handle_for_endpoint = lambda _: None


def in_flight(actor: Any) -> int:
    if hasattr(actor, "_haproxy"):  # HAProxy keeps no such count: see `await_haproxy`.
        return 0
    return sum(proxy._ongoing_requests for proxy in (actor.http_proxy, actor.grpc_proxy) if proxy)


def skip_deregistration(_: Any) -> None:
    """Keep a replica behind HAProxy from waiting 30 s for a load balancer. This runs inside it."""
    replica: Any = sys.modules["ray.serve._private.replica"]
    replica.RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S = 0.0


def ask(
    actors: list[Any], question: Callable[[Any], object], timeout: float | None = None
) -> dict[Any, object]:
    """Run `question` inside each actor. Return the results, omitting dead and timed-out actors."""
    calls = {actor.__ray_call__.remote(question): actor for actor in actors}
    answers = {}
    for call in ray.wait([*calls], num_returns=len(calls), timeout=timeout)[0] if calls else ():
        with contextlib.suppress(ray.exceptions.RayActorError):
            answers[calls[call]] = ray.get(call)
    return answers


def replicas() -> list[Any]:
    names = [actor["name"] for actor in ray.util.list_named_actors(all_namespaces=True)]
    return [ray.get_actor(name, "serve") for name in names if name.startswith("SERVE_REPLICA::")]


def await_haproxy(proxies: list[Any], replicas: list[Any]) -> None:
    """Wait for the requests that HAProxy took before it was closed.

    The HAProxy process from before the reload lives while it has clients, even idle ones. So also
    return if two polls in a row find the replicas idle. One poll could miss a request in transit.
    """

    def has_clients(proxy: Any) -> bool:
        return hasattr(proxy, "_haproxy") and proxy._haproxy.has_alive_old_procs()

    idle_looks = 0
    while idle_looks < 2 and any(ask(proxies, has_clients).values()):
        time.sleep(0.1)
        counts = ask(replicas, lambda replica: replica.get_num_ongoing_requests())
        idle_looks = 0 if any(counts.values()) else idle_looks + 1


def delete_apps() -> None:
    from ray import serve

    for name in serve.status().applications:
        serve.delete(name, _blocking=False)
    while serve.status().applications:
        time.sleep(0.1)


def main(address: str, node_ip: str, node_id: str | None = None) -> None:
    ray.init(address, _node_ip_address=node_ip, logging_level="ERROR", log_to_driver=False)
    controller = ray.get_actor("SERVE_CONTROLLER_ACTOR", namespace="serve")
    by_node = ray.get(controller.get_proxies.remote())  # A head also has "fallback-NODE_ID".
    proxies = [proxy for node, proxy in by_node.items() if node.endswith(node_id or "")]
    try:
        ask(proxies, close)
    except AttributeError as error:
        if node_id:
            sys.exit(f"this Serve's proxy cannot be closed: {str(error).splitlines()[-1]}")
        delete_apps()
        print("deleted")
        return
    ray.get([proxy.update_draining.remote(True) for proxy in proxies])
    # While another proxy is open, Serve moves the replicas, and they wait for their requests.
    if os.environ.get("RAY_SERVE_ENABLE_HA_PROXY") == "1" and len(proxies) == len(by_node):
        await_haproxy(proxies, [*ask(replicas(), skip_deregistration, _PLACED_WITHIN)])
    while proxies := [proxy for proxy, count in ask(proxies, in_flight).items() if count]:
        time.sleep(0.05)


if __name__ == "__main__":
    main(*sys.argv[1:])
