"""Splits a command into words as a shell would, and refuses what only a shell could carry out."""

import itertools
import os
import re
import shlex
from collections.abc import Sequence

from nodectl.config import table

REFERENCE = r"\$\$|\$\{[^}]*\}?"
_QUOTED = re.compile(r"""'[^']*+'?|"(?:\\.|[^"\\])*+"?|\\.""", re.DOTALL)
_PASTED_SPACE = re.compile("[\xa0\u2007\u202f]")
_SHELL_SYNTAX = re.compile(
    r"""
    \n | && | \|\|? | ; | ` | (?<!\S)\#
    | &(?![\w.-]+=)                    # Not as in a URL's query.
    | (?:<|>>?)(?!=)                   # Not as in numpy>=2.
    | ^[A-Za-z_]\w*+=
    | (?<!\S)(?!-)[^\s*?{=:]*+(?P<pattern>[*?]|\{(?=[\w.-]*+,))  # Not --glob=* or tcp://*:80.
    """,
    re.VERBOSE,
)
_USE_A_SHELL = 'write ["sh", "-c", …], or in a service shell = true'
_SHELLS = ("sh", "bash", "dash", "ash", "ksh", "zsh", "fish")
_WITH_A_SHELL = ("su", "runuser", "flock", "script")
"""The programs that pass the word after `-c` to a shell."""
_INTERPRETERS = re.compile(r"python[\d.]*|perl|ruby|node|psql")


def split(value: object) -> list[str]:
    """Return the words of a list or of a string, with their variables not yet expanded.

    A dollar sign that a shell would take literally is doubled, so that expansion leaves it alone.
    """
    if not isinstance(value, str):
        return table.strings(value)
    text, hidden = _without_references(table.string(value))
    if _PASTED_SPACE.search(_QUOTED.sub("_", text)):
        raise ValueError("holds a no-break space (type a plain one, or put the word in quotes)")
    try:
        words = shlex.split(_QUOTED.sub(_unescaped, text))
    except ValueError as error:
        raise ValueError(f"cannot be split into words: {str(error).lower()}") from None
    return [re.sub("\0", lambda _: hidden.pop(), word) for word in words]


def _without_references(text: str) -> tuple[str, list[str]]:
    """Hide each `${…}` and `$$` from `shlex` as a NUL. Also return what was hidden, last first."""
    hidden = []

    def hide(found: re.Match[str]) -> str:
        if found[0].startswith("\\"):
            return found[0]
        hidden.append(found[0])
        return "\0"

    return re.sub(rf"\\[\\$]|{REFERENCE}", hide, text), hidden[::-1]


def _unescaped(quoted: re.Match[str]) -> str:
    """Apply the rules of a shell that `shlex` lacks: continuation lines, and a quoted `$`."""
    if quoted[0].startswith("'"):
        return re.sub(r"\$(?=[\w({$])", "$$", quoted[0])
    kept = {"\\\n": "", "\\`": "`", "\\$": "$$"}
    return re.sub(r"\\.", lambda found: kept.get(found[0], found[0]), quoted[0], flags=re.DOTALL)


def refuse_shell_syntax(command: str, has_script: bool) -> None:
    """Raise ValueError for the first thing in a string that only a shell would understand."""
    text = _without_references(command)[0].replace("\\\n", "").strip()
    found = _SHELL_SYNTAX.search(_QUOTED.sub("_", text))
    if not (found or has_script):  # A shell expands ` and $NAME within double quotes too.
        read = _QUOTED.sub(lambda q: re.sub(r"\\.", "_", q[0]) if q[0][0] != "'" else "_", text)
        found = re.search(r"`|\$(?=[A-Za-z_])", read)
    if found and found[0] == "\n":
        raise ValueError(f"has several lines (join them with a backslash, or {_USE_A_SHELL})")
    if found:
        shown = found.groupdict().get("pattern") or found[0]
        raise ValueError(f'"{shown}" needs a shell ({_USE_A_SHELL}; if it is text, quote it)')


def refuse_operators(words: Sequence[str]) -> None:
    """Raise ValueError for a word of a list that was meant as a shell's operator."""
    for previous, word in itertools.pairwise(words):
        is_value = previous.startswith("-")  # As in `cut -d "|"`.
        if word in ("&&", "||") or (word in ("|", ">", ">>", "2>&1") and not is_value):
            way = "if it is text, write the command as a string and quote it"
            raise ValueError(f'"{word}" needs a shell ({_USE_A_SHELL}; {way})')


def script_index(words: Sequence[str]) -> int | None:
    """Return the index of SCRIPT in a command such as `env A=1 bash -eo pipefail -c SCRIPT`."""
    in_options = takes_script = False
    programs = [os.path.basename(word) for word in words]
    for index, word in enumerate(words):
        if word in ("-c", "--command") and any(p in _WITH_A_SHELL for p in programs[:index]):
            takes_script = True
        elif in_options and word.startswith(("-", "+")):
            takes_script |= "c" in word and not word.startswith("--")
        elif in_options and re.fullmatch(
            "[-+][A-Za-z]*[oO]|--rcfile|--init-file", words[index - 1]
        ):
            continue
        elif takes_script:
            return index
        else:
            in_options = programs[index] in _SHELLS
    return len(words) - 1 if "ssh" in programs[:-2] else None


def code_index(words: Sequence[str]) -> int | None:
    """Return the index of CODE in a command such as `python -u -c CODE`."""
    is_interpreted = False
    for index, word in enumerate(words[:-1]):
        if is_interpreted and re.fullmatch("-[A-Za-z]{0,2}[ce]", word):
            return index + 1
        if word == "-m" or word.endswith((".py", ".pl", ".rb", ".js")):
            return None  # The later flags are the program's own.
        is_interpreted |= bool(_INTERPRETERS.fullmatch(os.path.basename(word)))
    return None
