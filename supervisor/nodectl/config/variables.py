"""Expands `${NAME}`, `${NAME:-default}`, `$$` and `~`, in values, paths and commands."""

import os
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from nodectl.config import table

T = TypeVar("T")

_REFERENCE = re.compile(r"\$\$|\$\{([^}]*)(\}?)")
_BODY = re.compile(r"([A-Za-z_][\w.]*)(?::-(.*))?", re.DOTALL)
_PASTED_SPACE = re.compile("[\xa0\u2007\u202f]")
_SHELLS = ("sh", "bash", "dash", "ash", "ksh", "zsh")
_LONGEST_VALUE = 1 << 17  # The kernel's limit for one argument or variable.
_MOST_SUBSTITUTED = 1 << 21
_SET_LATE = re.compile(
    r"NODECTL_(RUN|PID|STOP_REASON|EXIT_[A-Z]+)|RAY_ADDRESS|NOTIFY_SOCKET|WATCHDOG_USEC"
)
STAND_IN = "1"
"""The value of a variable that has a fault, so that its uses are not reported as well."""


class UnknownReferenceError(ValueError):
    """A `${…}` that nodectl cannot fill in, although a shell might."""


def is_set_late(name: str) -> bool:
    """Whether nodectl sets this variable only at a launch, so that only a shell can fill it in."""
    return bool(_SET_LATE.fullmatch(name))


def is_name(name: str) -> bool:
    """Whether an environment variable can have this name."""
    return bool(name) and "=" not in name and "\0" not in name


def fitting(value: str) -> str:
    """Return the value, or raise ValueError if it is too long for an argument or a variable."""
    if len(value.encode(errors="replace")) >= _LONGEST_VALUE:
        raise ValueError("is longer than the 128 KiB that Linux allows")
    return value


class Scope:
    """The variables that a table's values can use, and the folder that its paths count from."""

    def __init__(self, variables: Mapping[str, str], folder: str) -> None:
        self._inherited = variables
        self._pending: dict[str, str] = {}
        self._begun: set[str] = set()
        self.defined: dict[str, str] = {}
        self.folder = folder
        self._room = _MOST_SUBSTITUTED

    def declare(self, templates: Mapping[str, str]) -> None:
        """Add variables that are expanded at first use, so they can refer to each other."""
        self._pending.update(templates)

    def __contains__(self, name: object) -> bool:
        return name in self.defined or name in self._inherited

    def lookup(self, name: str) -> str | None:
        """The value of a variable, or None if it is not set."""
        if name in self._pending:
            # Taken out first, so that PATH = "bin:${PATH}" finds the earlier value.
            template = self._pending.pop(name)
            self._begun.add(name)
            try:
                self.defined[name] = self.word(template)
            except RecursionError:
                raise ValueError("variables are nested too deeply") from None
        return self.defined.get(name, self._inherited.get(name))

    def expand(self, template: str) -> str:
        """Substitute the variables in a text."""
        return fitting(_REFERENCE.sub(self._substitute, template))

    def _substitute(self, reference: re.Match[str]) -> str:
        if reference[0] == "$$":
            return "$"
        body = _BODY.fullmatch(reference[1])
        if not body or not reference[2] or "${" in reference[1]:
            raise UnknownReferenceError(
                f"{reference[0]} is neither ${{NAME}} nor ${{NAME:-default}}"
            )
        name, default = body.groups()
        value = self.lookup(name)
        # Without a cap, a few variables that each double the one before would fill the memory.
        self._room -= len(value or "")
        if self._room < 0:
            raise ValueError("the variables of this table expand to more than 2 MiB")
        if default is not None:
            return value or default
        if value is None and name in self._begun:
            raise ValueError(f"${{{name}}} refers to itself, and has no earlier value")
        if value is None:
            raise UnknownReferenceError(
                f"${{{name}}} is not set until the launch (only a shell can fill it in)"
                if is_set_late(name)
                else f"${{{name}}} is not set (set it, or write ${{{name}:-default}})"
            )
        return value

    def expanded(self, parse: Callable[[Any], T]) -> Callable[[Any], T]:
        """Return a parser that substitutes variables before it calls `parse`."""
        return lambda value: parse(
            self.expand(table.string(value)) if isinstance(value, str) else value
        )

    def word(self, template: str) -> str:
        """Substitute the variables in a text, and a leading `~`."""
        if template == "~" or template.startswith("~/"):
            return (self.lookup("HOME") or os.path.expanduser("~")) + self.expand(template[1:])
        return self.expand(template)

    def path(self, value: object) -> str:
        """Parse a path, and make it absolute."""
        expanded = os.path.expanduser(self.word(table.string(value)))
        return os.path.normpath(os.path.join(self.folder, expanded))

    def words(self, value: object) -> tuple[str, ...]:
        """Parse a list, or split a string as a shell would. A variable's value is never split."""
        return tuple(map(self.word, split(value)))

    def command(self, value: object) -> tuple[str, ...]:
        """Parse a command that is run without a shell."""
        try:
            words = self.words(value)
        except UnknownReferenceError as error:
            if script_index(split(value)) is None:
                raise
            raise ValueError(f"{error}; to leave it to the shell, write $${{ for ${{") from None
        if not words or not words[0]:
            raise ValueError("is empty")
        if isinstance(value, str) and (found := _shell_syntax(value)):
            raise ValueError(f'"{found}" needs a shell (set shell = true, or write a list)')
        # Links are not resolved: a virtual environment's python works only through its link.
        program = os.path.join(self.folder, words[0].removeprefix("./"))
        return (program if "/" in words[0] else words[0], *words[1:])


def split(value: object) -> list[str]:
    """Return the words of a list or of a string, with their variables not yet expanded."""
    if not isinstance(value, str):
        return table.strings(value)
    if _PASTED_SPACE.search(_unquoted(value)):
        raise ValueError("holds a no-break space (type a plain one, or put the word in quotes)")
    # References are hidden from the split, since a default may hold spaces.
    hidden = [found[0] for found in _REFERENCE.finditer(fitting(table.string(value)))][::-1]
    try:
        words = shlex.split(_REFERENCE.sub("\0", value))
    except ValueError as error:
        raise ValueError(f"cannot be split into words: {str(error).lower()}") from None
    return [re.sub("\0", lambda _: hidden.pop(), word) for word in words]


def script_index(words: Sequence[str]) -> int | None:
    """Return where the script is in a command such as `env A=1 bash -eo pipefail -c SCRIPT`."""
    in_options = takes_script = False
    for index, word in enumerate(words):
        if in_options and word.startswith(("-", "+")):
            takes_script |= "c" in word and not word.startswith("--")
        elif in_options and re.fullmatch("[-+][A-Za-z]*[oO]", words[index - 1]):
            continue
        elif takes_script:
            return index
        else:
            in_options = os.path.basename(word) in _SHELLS
    return None


def _unquoted(command: str) -> str:
    """The command with "_" in place of all that is quoted or escaped."""
    return re.sub(r"""'[^']*+'?|"(?:\\.|[^"\\])*+"?|\\.""", "_", command)


def _shell_syntax(command: str) -> str | None:
    """The first operator or leading assignment that only a shell would understand, or None."""
    operator = r"(?<!\S)(?:&&|\|\|?|&|<)(?!\S)|;(?!\S)|(?<!\S)[12&]?>>?(?!=)(?:&1)?"
    found = re.search(rf"{operator}|^\s*+[A-Za-z_]\w*+=", _unquoted(command))
    return found[0].strip() if found else None
