"""What Ray takes from its environment: the token, TLS, and where it keeps its files."""

import os
from collections.abc import Mapping, Sequence

from nodectl.config import flags
from nodectl.host.procfs import read_file

LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
"""Without this, Ray turns 127.0.0.1 into the machine's outside address."""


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

    @property
    def may_need_token(self) -> bool:
        return self.env.get("RAY_AUTH_MODE", "token").lower() != "disabled"

    @property
    def token_source(self) -> str:
        if self.env.get("RAY_AUTH_TOKEN"):
            return "RAY_AUTH_TOKEN"
        home = self.env.get("HOME") or os.path.expanduser("~")
        return self._path(self.env.get("RAY_AUTH_TOKEN_PATH") or f"{home}/.ray/auth_token")

    def token(self) -> str:
        """Return the token. It is read each time, so that a corrected file takes effect."""
        if not self.may_need_token:
            return ""
        given = self.env.get("RAY_AUTH_TOKEN")
        return (given or read_file(self.token_source).decode(errors="replace")).strip()

    def tls(self) -> tuple[bytes, bytes, bytes] | None:
        """Return the CA's certificate, our key and our certificate. Raises ValueError."""
        if self.env.get("RAY_USE_TLS", "").lower() not in ("1", "true"):
            return None

        def read(name: str) -> bytes:
            if not (content := read_file(self._path(self.env.get(name, "")))):
                raise ValueError(f"RAY_USE_TLS is set, but {name} names no readable file")
            return content

        return read("RAY_TLS_CA_CERT"), read("RAY_TLS_SERVER_KEY"), read("RAY_TLS_SERVER_CERT")

    def temp_dir(self, args: Sequence[str]) -> str:
        base = self.env.get("RAY_TMPDIR") or self.env.get("TMPDIR") or "/tmp"
        return flags.value(args, "--temp-dir") or os.path.join(base, "ray")
