"""Closes Serve's proxies before a drain, where `core.ray.serve` says that this is needed."""

import shlex
from importlib import resources

from msgspec.structs import replace

from nodectl.config import flags
from nodectl.core.order import StopPlan
from nodectl.core.ray import serve
from nodectl.core.ray_state import ServeStop
from nodectl.engine.driver import Command
from nodectl.ray.rpc import CallError
from nodectl.ray.run import RayRun
from nodectl.ray.settings import LOOPBACK
from nodectl.ray.work import Onlooker

_PURPOSE = "serve"
_TIMEOUT = 5.0
# Passed as text, since Ray's user may not be able to read our files. It is read at import,
# since an upgrade may replace them.
_SCRIPT = resources.files(__package__).joinpath("close_serve.py").read_text()
_RUN_IT = "import os; exec(os.environ.pop('NODECTL_SCRIPT'))"


async def close(ray: RayRun, onlooker: Onlooker, plan: StopPlan) -> None:
    """Return once the proxies that must be closed have answered their last requests."""
    if ray.state.serve == ServeStop() and serve.may_be_here(ray.context.members()):
        planned = await _plan(ray, onlooker)
        ray.save(replace(ray.state, serve=planned))
    if not ray.state.serve.close or ray.state.serve.closed or not (command := _command(ray)):
        return
    ray.context.save(replace(ray.context.state, holding="Serve's requests in flight"))
    result = await ray.context.run_helper(_PURPOSE, command, plan.term_at)
    if result.fault:
        ray.save(replace(ray.state, serve=replace(ray.state.serve, close=None)))
        ray.context.record("warning", f"Serve's proxy stays open: the script {result.fault}")
        return
    ray.save(replace(ray.state, serve=replace(ray.state.serve, closed=True)))
    if "deleted" in result.output.splitlines():
        ray.context.record("warning", "Serve's proxy could not be closed, so its apps were deleted")


async def _plan(ray: RayRun, onlooker: Onlooker) -> ServeStop:
    work = await onlooker.look(_TIMEOUT)
    if not serve.is_here(work):
        return ServeStop()
    if ray.ends_cluster:
        return serve.plan(work, ends_cluster=True, stranded=False)
    try:
        nodes = await ray.gcs.nodes(_TIMEOUT)  # Once in a stop, and only where Serve runs.
    except CallError:
        return ServeStop()
    others = [node.totals for node in nodes if node.state == "alive" and node.id != ray.node_id]
    return serve.plan(work, ends_cluster=False, stranded=serve.is_stranded(work, others))


def _command(ray: RayRun) -> Command | None:
    """Return the command that runs the script, unless the raylet has just exited."""
    own, identity = ray.state.raylet, ray.state.components["raylet"].identity
    raylet = next((p for p in ray.context.members() if p.identity == identity), None)
    if not (raylet and (workers := flags.value(raylet.argv, "--python_worker_command"))):
        return None
    assert own and ray.node_id
    only = [ray.node_id] if ray.state.serve.close == "here" else []
    argv = [shlex.split(workers)[0], "-c", _RUN_IT, own.gcs_address, own.node_ip, *only]
    return Command(argv, {"NODECTL_SCRIPT": _SCRIPT, **(LOOPBACK if ray.spec.private else {})})
