"""What Ray takes from its environment: the token, TLS, and where the GCS stores its tables."""

import contextlib
import json
import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from nodectl.config import ray_command
from nodectl.engine import blocking
from nodectl.linux import fs

LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
"""Without this, Ray turns 127.0.0.1 into the machine's outside address."""
FOR_DRIVERS = {"RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1"}
"""Ray's signal handler treats SIGTERM as a crash, and aborts a driver 3 s later. A job's driver has
the raylet's environment, so workers lose the handler too. Python still prints their stacks."""
ENVIRONMENT = {**FOR_DRIVERS, "RAY_raylet_death_check_interval_milliseconds": "600000"}
"""A stop may end the raylet before its workers. The long interval keeps them from exiting too."""
KUBERNETES_TOKEN = "/var/run/secrets/ray.io/serviceaccount/token"
_READ_TIMEOUT = 2.0
_MODES = ("RAY_AUTH_MODE", "RAY_ENABLE_K8S_TOKEN_AUTH", "RAY_USE_TLS", *LOOPBACK, *FOR_DRIVERS)
_TLS_FILES = ("RAY_TLS_CA_CERT", "RAY_TLS_SERVER_KEY", "RAY_TLS_SERVER_CERT")


class Credentials(NamedTuple):
    token: str
    tls: tuple[bytes, bytes, bytes] | None


class Settings:
    def __init__(self, env: Mapping[str, str], directory: str) -> None:
        self.env = env
        self._directory = directory

    def _path(self, path: str) -> str:
        return os.path.join(self._directory, path)

    @property
    def uses_redis(self) -> bool:
        """Whether the GCS stores its tables in Redis, where they outlive a head."""
        return bool(self.env.get("RAY_REDIS_ADDRESS"))

    def uses_rocksdb(self, args: Sequence[str]) -> bool:
        """Return whether the GCS uses RocksDB. `--system-config` overrides the environment."""
        with contextlib.suppress(ValueError, LookupError, TypeError):
            return bool(
                json.loads(ray_command.value(args, "--system-config") or "{}")["gcs_storage"]
                == "rocksdb"
            )
        return self.env.get("RAY_gcs_storage") == "rocksdb"

    def ray_timeout(self, system_config: str) -> float:
        """Return Ray's own timeout for an unresponsive raylet or GCS, given the cluster config."""

        def setting(name: str, default: float) -> float:
            found = [default]
            with contextlib.suppress(ValueError, LookupError, TypeError):
                found.append(float(json.loads(system_config)[name]))
            with contextlib.suppress(ValueError, LookupError):
                found.append(float(self.env[f"RAY_{name}"]))
            return min(max(found), 1e12)

        each = setting("health_check_timeout_ms", 10_000) + setting("health_check_period_ms", 3000)
        for_raylet = setting("health_check_failure_threshold", 5) * each / 1000
        return max(for_raylet, setting("gcs_rpc_server_reconnect_timeout_s", 60))

    @property
    def may_need_token(self) -> bool:
        return self.env.get("RAY_AUTH_MODE", "token").lower() != "disabled"

    @property
    def token_source(self) -> str:
        """Where Ray takes the token from: a variable's name, or a path."""
        if self.env.get("RAY_AUTH_TOKEN"):
            return "RAY_AUTH_TOKEN"
        if path := self.env.get("RAY_AUTH_TOKEN_PATH"):
            return self._path(path)
        if self.rotates_token and _first_line(KUBERNETES_TOKEN):
            return KUBERNETES_TOKEN
        return self._path(f"{self.env.get('HOME') or os.path.expanduser('~')}/.ray/auth_token")

    @property
    def rotates_token(self) -> bool:
        """Whether Kubernetes rotates the token. Ray reads any other token only once."""
        return self._is_on("RAY_ENABLE_K8S_TOKEN_AUTH")

    def read_token(self) -> str:
        """Return the token that a process of Ray would take if it started now."""
        if not self.may_need_token:
            return ""
        given = self.env.get("RAY_AUTH_TOKEN")
        return given.strip() if given else _first_line(self.token_source)

    async def credentials(self, token: str | None = None) -> Credentials:
        """Read the token, unless `token` is given, and the TLS files. Raises ValueError."""

        def read() -> Credentials:
            return Credentials(self.read_token() if token is None else token, self.tls())

        try:
            return await blocking.call("Ray's credentials", read, _READ_TIMEOUT)
        except TimeoutError as error:
            raise ValueError("the disk of Ray's token or TLS files does not answer") from error

    def for_another_user(self, token: str | None) -> dict[str, str]:
        """Return the variables that another user needs to connect, without our token file."""
        env = {name: self.env[name] for name in _MODES if name in self.env}
        env |= {name: self._path(self.env[name]) for name in _TLS_FILES if name in self.env}
        return env | ({"RAY_AUTH_TOKEN": token} if token else {})

    def _is_on(self, name: str) -> bool:
        return self.env.get(name, "").lower() in ("1", "true")

    def tls(self) -> tuple[bytes, bytes, bytes] | None:
        """Return the CA's certificate, our key and our certificate. Raises ValueError."""
        if not self._is_on("RAY_USE_TLS"):
            return None

        def read(name: str) -> bytes:
            if not (content := fs.read_or_empty(self._path(self.env.get(name, "")))):
                raise ValueError(f"RAY_USE_TLS is set, but {name} names no readable file")
            return content

        return read("RAY_TLS_CA_CERT"), read("RAY_TLS_SERVER_KEY"), read("RAY_TLS_SERVER_CERT")


def _first_line(path: str) -> str:
    """Return a file's first line that is not blank, which is all that Ray reads of a token."""
    return fs.read_or_empty(path).decode(errors="replace").strip().partition("\n")[0].strip()
