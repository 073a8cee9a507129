"""The node that a command is about: its config, and the services that the user has named."""

import contextlib
import os
import re
from collections.abc import Collection, Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from nodectl.config import files
from nodectl.control import errors, locate
from nodectl.control.errors import NodectlError
from nodectl.core import text
from nodectl.host.folder import Folder, UnreadableError, read_json
from nodectl.linux import systemd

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
    durable: bool = False


class Target(NamedTuple):
    """A node's folder, with `--config` and `--state-dir` as they were typed."""

    folder: Folder
    config_option: str | None = None
    state_dir_option: str | None = None
    ray: str | None = None
    """The `ray` command to use if the config names none."""
    finds_config: bool = True
    """Whether to use NODECTL_CONFIG and the standard folders when `--config` is not given."""
    as_ray: bool = False
    """Whether the call came through the shim, from someone who may not know of any config."""

    def named_config(self) -> str | None:
        """The config that the option or the environment names, as opposed to one searched for."""
        return self.config_option or os.environ.get("NODECTL_CONFIG")

    def config(self) -> str | None:
        """The full path of the config that a new node would read, if there is one."""
        if not (self.finds_config or self.config_option):
            return None
        path = files.config_path(named := self.named_config(), os.environ)
        if path and not named and (why := files.why_untrusted(path)):
            raise NodectlError(why, 2)
        return path

    def refuse_other_config(self, *, here_too: bool = False) -> None:
        """Raise if the user named a config, and the running node was started with another.

        With `here_too`, a nodectl.toml in the current folder counts as named.
        """
        named = self.named_config() or (here_too and os.path.exists(files.FILE_NAME))
        if not (named and (config := self.config())):
            return
        if not self.config_option and isinstance(named, str):
            # An inherited NODECTL_CONFIG may be for another node, or relative to another folder.
            is_meant = self.folder.name == (os.environ.get("NODECTL_NAME") or "default")
            if not (is_meant and (os.path.isabs(named) or os.path.exists(config))):
                return
        if (running := self._running()) is None or files.is_same(config, own := running["config"]):
            return
        raise NodectlError(
            f"{self.folder.name} runs with {own or 'no config'}, and not with {config}"
            " (for a second node, use --name)",
            2,
        )

    def note_on_environment(self) -> str | None:
        """Return a warning if our environment has variables that the running node's lacks."""
        if not (running := self._running()):
            return None
        new = {name for name, _ in os.environ.items() - running["env"].items()}
        if not (names := sorted(name for name in new if not re.fullmatch(text.OF_A_SESSION, name))):
            return None
        return (
            f"services keep the environment in which {self.folder.name} was started, which lacks"
            f" your {text.listing(names)} (stop and start the node, or use `env_file` and `reload`)"
        )

    def _running(self) -> dict[str, Any] | None:
        """The stored `Invocation` of a node that runs and is not being stopped.

        It is left as JSON, since `status` does without msgspec.
        """
        folder = self.folder
        with contextlib.suppress(OSError, UnreadableError, LookupError, TypeError, ValueError):
            if errors.disk_answers(folder.path) and (state := read_json(folder.node)):
                runs = folder.is_locked() or locate.leftovers(folder).runs
                if runs and not state["node"]["shutdown"]:
                    stored = state["launch"]["invocation"]
                    return {"config": str(stored["config"] or ""), "env": dict(stored["env"])}
        return None

    def invocation(self, flags: Flags = Flags()) -> "Invocation":  # noqa: B008 (it is immutable)
        """Return the config path, folder, environment and flags for a node started from here."""
        from nodectl.core.spec import Invocation

        env = {key: value for key, value in os.environ.items() if key not in systemd.VARIABLES}
        try:
            name, config, cwd = self.folder.name, self.config(), os.getcwd()
        except FileNotFoundError:
            message = "the current folder no longer exists (cd to one that does)"
            raise NodectlError(message, 2) from None
        link = None
        if config and self._is_from_here(config):
            config, link = files.as_reached(config, cwd, env)
        found = not self.named_config()
        return Invocation(
            name, config, cwd, env, ray=self.ray, link=link, found=found, **flags._asdict()
        )

    def _is_from_here(self, config: str) -> bool:
        """Whether the config was named or found relative to the current folder.

        A config that the shim found does not count: the symlinks in $PWD have no owner check.
        """
        if named := self.named_config():
            return not os.path.isabs(os.path.expanduser(named))
        return not self.as_ray and config == os.path.abspath(files.FILE_NAME)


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


def with_groups(instances: Iterable[str]) -> set[str]:
    """Every name that selects one of these instances: `api.1` gives `api.1` and `api`."""
    return {name for instance in instances for name in (instance, instance.partition(".")[0])}


def is_named(instance: str, words: Collection[str]) -> bool:
    """Whether `words` has the instance's own name, or that of its service."""
    return instance in words or instance.partition(".")[0] in words


def choose_services(
    words: Collection[str], instances: list[str], others: Iterable[str] = ()
) -> list[str]:
    """Return the instances that `words` select, or all of them if `words` is empty.

    An unknown name raises. The message may suggest one of `others`, which the command also takes.
    """
    known = with_groups(instances)
    for word in words:
        if word not in known:
            raise NodectlError(text.no_such_service(word, [*known, *others]), 2)
    return [name for name in instances if not words or is_named(name, words)]


def stored_services(folder: Folder) -> list[str]:
    """The instances in the node's stored state. A node that stopped cleanly has none."""
    from nodectl.store import state

    found = state.read(folder)
    return list(found.node.services) if found else []
