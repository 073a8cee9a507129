"""The node that a command is about, and its config."""

import contextlib
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from nodectl.config.find import FILE_NAME, as_reached, config_path
from nodectl.host import notify
from nodectl.host.folder import Folder
from nodectl.lifecycle import owners
from nodectl.lifecycle.errors import NodectlError

if TYPE_CHECKING:
    from nodectl.config.load import Reading
    from nodectl.core.spec import Invocation


class Flags(NamedTuple):
    """What was typed after `start` or `run` that adds to the config or overrides it."""

    ray_words: tuple[str, ...] = ()
    command: tuple[str, ...] = ()
    http: str | None = None
    grpc: str | None = None
    log_format: str | None = None


class Target(NamedTuple):
    """A node's folder, with `--config` and `--state-dir` as they were typed."""

    folder: Folder
    config_option: str | None = None
    state_dir_option: str | None = None
    ray: str | None = None
    """The `ray` command to use if the config names none."""
    finds_config: bool = True
    """Whether a config other than that of `--config` is looked for."""
    as_ray: bool = False
    """Whether the call came through the shim, from someone who may not know of any config."""

    def named_config(self) -> str | None:
        """The config that the option or the environment names, as opposed to one searched for."""
        return self.config_option or os.environ.get("NODECTL_CONFIG")

    def config(self) -> str | None:
        """The full path of the config that a new node would read, if there is one."""
        if not (self.finds_config or self.config_option):
            return None
        path = config_path(named := self.named_config(), os.environ)
        if self.as_ray and not named and path == os.path.abspath(FILE_NAME):
            _refuse_foreign(path)
        return path

    def invocation(self, flags: Flags = Flags()) -> "Invocation":  # noqa: B008 (it is immutable)
        """What a node started from this process would remember of how it was started."""
        from nodectl.core.spec import Invocation

        env = {key: value for key, value in os.environ.items() if key not in notify.VARIABLES}
        try:
            name, config, cwd = self.folder.name, self.config(), os.getcwd()
        except FileNotFoundError:
            message = "the current folder no longer exists (cd to one that does)"
            raise NodectlError(message, 2) from None
        link = None
        if config and self._is_from_here(config):
            config, link = as_reached(config, cwd, env)
        return Invocation(name, config, cwd, env, ray=self.ray, link=link, **flags._asdict())

    def _is_from_here(self, config: str) -> bool:
        """Whether the path was made from the current folder's.

        A config that the shim found does not count: its owner was checked, but not the links'.
        """
        if named := self.named_config():
            return not os.path.isabs(os.path.expanduser(named))
        return not self.as_ray and config == os.path.abspath(FILE_NAME)


def _refuse_foreign(config: str) -> None:
    """Raise unless the file is this user's or root's. Anyone can leave one in, say, /tmp."""
    if (uid := os.lstat(config).st_uid) not in (0, os.geteuid()):
        raise NodectlError(
            f"{config} is {owners.user_name(uid)}'s, so `ray start` does not run its commands"
            " (start from another folder, or name it in NODECTL_CONFIG)",
            2,
        )


@contextlib.contextmanager
def config_faults() -> Iterator[None]:
    """Turn a `ConfigError` into a `NodectlError` with exit code 2."""
    from nodectl.config.table import ConfigError

    try:
        yield
    except ConfigError as error:
        raise NodectlError(str(error), 2) from None


def load_config(invocation: "Invocation") -> "Reading":
    """Read the config. Raises one `NodectlError` that lists every fault."""
    from nodectl.config.load import load

    with config_faults():
        return load(invocation)
