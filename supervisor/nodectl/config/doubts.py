"""Finds text that is valid in a config, but was probably written for a shell or another supervisor.

These are warnings and not faults, since a program may be meant to get the text as it is.
"""

import re
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

from nodectl.config import variables
from nodectl.core import text

_COMMANDS = ("command", "executable", "exec", "drain", "before_start", "after_stop")
"""The last part of each key whose value is a command."""
_DOLLAR = re.compile(r"\$\$\$\$|\$\$|\$\{[^}]*\}?|\$([A-Za-z_]\w*)", re.ASCII)
_SUBSTITUTION = re.compile(r"(?<!\$)\$\(.+\)")
_MAINPID = "MAINPID"
_FOR_THE_SHELL = re.compile(r"[\w{(?@*#!-]")
_SUPERVISORD = re.compile(r"%\((?:ENV_(\w+)|(program_name|process_num|here))\)\d*[sd]")
_OURS = {
    "program_name": "${NODECTL_SERVICE}",
    "process_num": "${NODECTL_REPLICA}",
    "here": "a path relative to the config",
}


def in_table(data: Mapping[str, Any], known: Container[str]) -> Iterator[tuple[str, str]]:
    """Yield a key and a warning for each doubt in a table without faults.

    `known` has the names of the variables that are set.
    """
    shell = str(data.get("shell")).strip().lower()
    has_shell = shell == "true" or shell.startswith("$")
    for key, value in _leaves(data):
        words = [word for word in _listed(value) if isinstance(word, str)]
        if not any("$" in word or "%(" in word for word in words):
            continue
        last = key.rpartition(".")[2]
        is_command = last in _COMMANDS and not key.startswith("env.")
        found = [doubt for word in words for doubt in _of_supervisord(word)]
        if is_command and any(re.search(rf"\$\{{?{_MAINPID}\b", word) for word in words):
            found.append(f"${_MAINPID} is systemd's (write $NODECTL_PID, in a shell's script)")
        if not is_command:
            shown = words if key == "args" else [f"{last}={word}" for word in words]
            for name in _bare_names(words, shown, known):
                found.append(_not_expanded(name, f"write ${{{name}}}; $${name} keeps it"))
        elif not (has_shell and isinstance(value, str)):
            found += _in_command(variables.split(value), known)
        yield from ((key, doubt) for doubt in found)


def in_env_line(name: str, value: str, known: Container[str]) -> Iterator[str]:
    """Yield the doubts in a value of an env file that is not in single quotes."""
    yield from _of_supervisord(value)
    for used in _bare_names([value], [f"{name}={value}"], known):
        yield _not_expanded(used, f"write ${{{used}}}; single quotes around the value keep it")


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _leaves(data: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, object]]:
    for key, value in data.items():
        for item in _listed(value):
            if isinstance(item, dict):
                yield from _leaves(item, f"{prefix}{key}.")
        yield prefix + key, value


def _in_command(words: Sequence[str], known: Container[str]) -> Iterator[str]:
    script = variables.script_index(words)
    others = [word for index, word in enumerate(words) if index != script]
    for name in _bare_names(others, others, known):
        if name != _MAINPID:
            late = variables.is_set_late(name) and name not in known
            way = "use a shell" if late else f"write ${{{name}}}, or use a shell"
            yield _not_expanded(name, f"{way}; $${name} keeps it")
    if any(map(_SUBSTITUTION.search, others)):
        yield "$(…) is not run, since no shell reads it (use a shell; $$( keeps it)"
    if script is None:
        return
    for found in _DOLLAR.finditer(words[script]):
        if found[0].startswith("${"):
            name = found[0][2:-1].partition(":-")[0]
            yield (
                f"${{{name}}} is filled in by nodectl, before the shell reads the script"
                f" (write $${{{name}}} to leave it to the shell)"
            )
        elif found[0] == "$$" and not _FOR_THE_SHELL.match(words[script], found.end()):
            yield "$$ reaches the shell as one dollar sign (write $$$$ for the shell's PID)"


def _bare_names(words: Sequence[str], shown: Sequence[str], known: Container[str]) -> list[str]:
    """Return the NAME of each `$NAME` that looks like a variable.

    One that is not set must be in capitals, and must survive the masking of `shown`: the words
    with whatever marks them as secret. A warning must not quote a piece of a password.
    """
    names = dict.fromkeys(name for word in words for name in _DOLLAR.findall(word) if name)
    visible = set(_DOLLAR.findall(text.command_line(shown))) if names else set()
    return [name for name in names if name in known or (name.isupper() and name in visible)]


def _not_expanded(name: str, advice: str) -> str:
    return f"${name} is not expanded, since no shell reads it ({advice})"


def _of_supervisord(word: str) -> Iterator[str]:
    for found in _SUPERVISORD.finditer(word):
        ours = f"${{{found[1]}}}" if found[1] else _OURS[found[2]]
        yield f"{found[0]} is supervisord's, and is not expanded (write {ours})"
