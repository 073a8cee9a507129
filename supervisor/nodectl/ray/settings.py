"""What Ray takes from its environment: the token, TLS, and where the GCS stores its tables."""

import contextlib
import json
import os
from collections.abc import Mapping, Sequence

from nodectl.config import flags
from nodectl.host.procfs import read_file

LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
"""Without this, Ray turns 127.0.0.1 into the machine's outside address."""
KUBERNETES_TOKEN = "/var/run/secrets/ray.io/serviceaccount/token"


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
        """Return whether the GCS stores its tables in RocksDB. `--system-config` comes first."""
        with contextlib.suppress(ValueError, LookupError, TypeError):
            return bool(
                json.loads(flags.value(args, "--system-config") or "{}")["gcs_storage"] == "rocksdb"
            )
        return self.env.get("RAY_gcs_storage") == "rocksdb"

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
        if self._is_on("RAY_ENABLE_K8S_TOKEN_AUTH") and _first_line(KUBERNETES_TOKEN):
            return KUBERNETES_TOKEN
        return self._path(f"{self.env.get('HOME') or os.path.expanduser('~')}/.ray/auth_token")

    def token(self) -> str:
        """Return the token. It is read each time, since Kubernetes replaces it now and then."""
        if not self.may_need_token:
            return ""
        given = self.env.get("RAY_AUTH_TOKEN")
        return given.strip() if given else _first_line(self.token_source)

    def _is_on(self, name: str) -> bool:
        return self.env.get(name, "").lower() in ("1", "true")

    def tls(self) -> tuple[bytes, bytes, bytes] | None:
        """Return the CA's certificate, our key and our certificate. Raises ValueError."""
        if not self._is_on("RAY_USE_TLS"):
            return None

        def read(name: str) -> bytes:
            if not (content := read_file(self._path(self.env.get(name, "")))):
                raise ValueError(f"RAY_USE_TLS is set, but {name} names no readable file")
            return content

        return read("RAY_TLS_CA_CERT"), read("RAY_TLS_SERVER_KEY"), read("RAY_TLS_SERVER_CERT")


def _first_line(path: str) -> str:
    """Return a file's first line that is not blank, which is all that Ray reads of a token."""
    return read_file(path).decode(errors="replace").strip().partition("\n")[0].strip()
