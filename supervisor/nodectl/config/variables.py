"""Expands `${NAME}`, `${NAME:-default}`, `$$` and `~`, in values, paths and commands."""

import os
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from nodectl.config import commands, table

T = TypeVar("T")

_DOLLAR = re.compile(rf"{commands.REFERENCE}|\$[A-Za-z_]\w*+|\$\([^)]++\)", re.ASCII)
_BODY = re.compile(r"\$\{([A-Za-z_][\w.]*)(?::-((?:(?!\$\{).)*))?\}", re.DOTALL)
_LONE_DOLLARS = re.compile(r"(?<!\$)\$\$(?![\w{(?@*#!$-])")
_SETS = r"(?:^|[;&|(\n]|\b(?:export|local|do|then))\s*+{0}=|\b(?:for|read(?: -\w+)*) {0}\b"
_OF_SUPERVISORD = re.compile(r"%\((?:ENV_(\w+)|(program_name|process_num|here))\)\d*[sd]")
_FOR_SUPERVISORDS = {
    "program_name": "${NODECTL_SERVICE}",
    "process_num": "${NODECTL_REPLICA}",
    "here": "a path relative to the config",
}
_LONGEST_VALUE = 1 << 17  # The kernel's limit for one argument or variable.
_MOST_SUBSTITUTED = 1 << 21
_SET_LATE = re.compile(
    r"NODECTL_(RUN|PID|STOP_REASON|EXIT_[A-Z]+)|RAY_ADDRESS|NOTIFY_SOCKET|WATCHDOG_USEC"
)
STAND_IN = "1"
"""The value of a variable that has a fault, so that its uses are not reported as well."""


class UnknownReferenceError(ValueError):
    """A `${…}` that nodectl cannot fill in, although a shell might."""


def refuse_foreign(text: str) -> None:
    """Raise ValueError for a variable of systemd or supervisord, which nothing here would set."""
    if re.search(r"(?<!\$)\$\{?MAINPID\b", text):
        raise ValueError("$MAINPID is systemd's (write $NODECTL_PID, with shell = true)")
    if found := _OF_SUPERVISORD.search(text):
        ours = f"${{{found[1]}}}" if found[1] else _FOR_SUPERVISORDS[found[2]]
        raise ValueError(f"{found[0]} is supervisord's (write {ours})")


def sets(script: str, name: str) -> bool:
    """Whether a shell's script gives this variable a value."""
    return bool(re.search(_SETS.format(name), script))


def is_name(name: str) -> bool:
    """Whether an environment variable can have this name."""
    return bool(name) and "=" not in name and "\0" not in name


def fitting(value: str) -> str:
    """Return the value, or raise ValueError if it is too long for an argument or a variable."""
    if len(value.encode(errors="replace")) >= _LONGEST_VALUE:
        raise ValueError("is longer than the 128 KiB that Linux allows")
    return value


class Scope:
    """The variables that a table's values can use, and the base folder of its relative paths."""

    def __init__(self, variables: Mapping[str, str], folder: str, used: dict[str, str]) -> None:
        """Each substitution is recorded in `used`, as value to name. See `Notes.used`."""
        self._used = used
        self._inherited = variables
        self._pending: dict[str, str] = {}
        self._begun: set[str] = set()
        self.defined: dict[str, str] = {}
        self.folder = folder
        self._room = _MOST_SUBSTITUTED

    def declare(self, templates: Mapping[str, str]) -> None:
        """Add variables that are expanded at first use, so they can refer to each other."""
        self._pending.update(templates)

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
        """Substitute the variables in a text that no shell will read."""
        refuse_foreign(template)
        return fitting(_DOLLAR.sub(self._substitute, template))

    def _substitute(self, found: re.Match[str]) -> str:
        written, name = found[0], found[0][1:]
        if written == "$$" or written.startswith("${"):
            return self._value(written)
        if name.startswith("("):
            raise ValueError("$(…) is not run without a shell (if it is text, write $$( for $( )")
        is_set = any(name in known for known in (self.defined, self._pending, self._inherited))
        before, after = found.string[found.start() - 1 : found.start()], found.string[found.end() :]
        # A `$word` that does not look like a variable may be part of a password: never quote it.
        is_named_like_one = name.isupper() and ("_" in name or not before.isalnum())
        if is_set or is_named_like_one or (after.startswith("/") and not before.isalnum()):
            way = "use a shell" if _SET_LATE.fullmatch(name) else f"write ${{{name}}}"
            raise ValueError(f"{written} is not expanded ({way}; if it is text, write ${written})")
        return written

    def _value(self, reference: str) -> str:
        if reference == "$$":
            return "$"
        if not (body := _BODY.fullmatch(reference)):
            raise UnknownReferenceError(f"{reference} is neither ${{NAME}} nor ${{NAME:-default}}")
        name, default = body.groups()
        value = self.lookup(name)
        # Without a cap, a few variables that each double the one before would fill the memory.
        self._room -= len(value or "")
        if self._room < 0:
            raise ValueError("the variables of this table expand to more than 2 MiB")
        if value and not name.startswith(("HOME", "NODECTL_")):
            self._used[value] = name
        if default is not None:
            return value or default
        if value is None and name in self._begun:
            raise ValueError(f"${{{name}}} refers to itself, and has no earlier value")
        if value is None:
            raise UnknownReferenceError(
                f"${{{name}}} is not set until the launch (only a shell can fill it in)"
                if _SET_LATE.fullmatch(name)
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
        return tuple(map(self.word, _split(value)))

    def command(self, value: object) -> tuple[str, ...]:
        """Parse a command that is run without a shell."""
        templates = _split(value)
        script, code = commands.script_index(templates), commands.code_index(templates)
        parsers = {code: self._code, script: self._script}
        words = [parsers.get(index, self.word)(word) for index, word in enumerate(templates)]
        if not words or not words[0]:
            raise ValueError("is empty")
        if isinstance(value, str):
            commands.refuse_shell_syntax(value, script is not None)
        else:
            commands.refuse_operators(templates)
        # Links are not resolved: a virtual environment's python works only through its link.
        program = os.path.join(self.folder, words[0].removeprefix("./"))
        return (program if "/" in words[0] else words[0], *words[1:])

    def _script(self, template: str) -> str:
        """Expand the script of `sh -c`. Refuses a value that the shell would read as code."""
        if _LONE_DOLLARS.search(template):
            raise ValueError(
                "$$ reaches the shell as one dollar sign (write $$$$ for its PID, or $)"
            )
        for name in re.findall(r"(?<!\$)\$\{(\w+)", template):
            if sets(template, name):
                raise ValueError(f"the script sets {name}, so leave it to the shell: $${{{name}}}")
        try:
            return self._fill_in(template, r"[^\w@%+=:,./-]", 'write "$${NAME}" for the shell')
        except UnknownReferenceError as error:
            raise ValueError(f"{error}; to leave it to the shell, write $${{ for ${{") from None

    def _code(self, template: str) -> str:
        return self._fill_in(template, r"""['"\\\n;&|<>(){}`$]""", "let the code read NAME")

    def _fill_in(self, template: str, unsafe: str, remedy: str) -> str:
        def substitute(found: re.Match[str]) -> str:
            value, body = self._value(found[0]), _BODY.fullmatch(found[0])
            if body and re.search(unsafe, self.lookup(name := body[1]) or ""):
                hint = remedy.replace("NAME", name)
                raise ValueError(f"the value of ${{{name}}} would be read as code ({hint})")
            return value

        refuse_foreign(template)
        return fitting(re.sub(commands.REFERENCE, substitute, template))


def _split(value: object) -> list[str]:
    return commands.split(fitting(value) if isinstance(value, str) else value)
