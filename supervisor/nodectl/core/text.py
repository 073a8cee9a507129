"""Durations, sizes, signals and names, as people read and write them."""

import functools
import re
import shlex
import signal
from collections.abc import Iterable, Sequence

# Every pattern matches only at the start of a word, and is possessive (never backtracks), which
# keeps the time linear. A quote that is not closed runs to the end: the text may have been cut.
_START = r"(?<![\w.-])"
_SECRET = (
    r"[\w.-]*(?:passw(?:or)?d|passphrase|secret|token|credentials?|(?:api|access|private)[_-]?key"
    r"|(?<=[_-])(?:(?:require)?pass|pwd|(?:master)?auth))(?:[_-](?:key|value|string))?"
)
_QUOTED = r"""(?:"(?:\\.|[^"\\])*+"?|'[^']*+'?|\\"(?:(?!\\").)*+(?:\\")?)"""
_WORD = rf"""(?:{_QUOTED}|\\.|[^\s"'\\])++"""
_SECRET_FLAG = rf"(?=-)(?!--no-){_SECRET}"
_SECRET_ASSIGNMENT = rf"((?:[\w.-]+=)?{_SECRET}=).+"
_SCRIPT_FLAG = re.compile(r"-[a-z]{0,3}c")
_SECRETS_IN_TEXT = (
    rf"({_START}{_SECRET}=){_WORD}",
    rf"({_START}{_SECRET} ?= ?){_QUOTED}",
    rf"""({_START}{_SECRET}\\?["'] *+: *+)(?:{_QUOTED}|[\w.+-]++)""",
    rf"({_START}{_SECRET_FLAG}(?:\s|\\\n)++)(?!--){_WORD}",
    rf"""({_START}{_SECRET_FLAG}["'], *+)(?!.--){_QUOTED}""",
    rf"""({_START}(?:(?=x-|private-){_SECRET}|password|api[_-]?key): *+)[^\s"']++""",
    r"(\b(?:Bearer|Authorization: *+(?:Basic|Token)) ++)(?!tokens?\b)[\w.~+/=-]++",
    r"(://[^\s/:@]*+:)[^\s/]+(?=@)",
    r"(https?://)[\w-]{20,}+(?=@)",
)
OF_A_SESSION = (
    r"_.*|(OLD)?PWD|SHLVL|SHELL|HOME|USER|LOGNAME|MAIL|PATH|HOSTNAME|LANG|LINES|COLUMNS|DISPLAY"
    r"|PS\d|STY|WINDOW|EDITOR|VISUAL|.*PAGER|.*COLORS?|.*TERM(_.*)?|INVOCATION_ID|JOURNAL_STREAM"
    r"|(LC_|SSH_|SUDO_|XDG_|DBUS_|TMUX|LESS|HIST|MOTD_|VSCODE_|CONDA_|VIRTUAL_ENV|NODECTL_).*"
)
"""The variables that differ from one shell to the next without anybody's having set them."""
_COLOUR = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")


@functools.cache
def _compiled(pattern: str) -> re.Pattern[str]:
    """Compile at first use, so that `status`, which masks nothing, starts sooner."""
    return re.compile(pattern, re.IGNORECASE | re.DOTALL)


def mask(text: str) -> str:
    """Hide the values of passwords and tokens."""
    for pattern in _SECRETS_IN_TEXT:
        text = _compiled(pattern).sub(r"\1***", text)
    return text


def is_secret(name: str) -> bool:
    """Whether a variable of this name holds a password, a token or a key."""
    return bool(_compiled(rf"{_SECRET}|(?:.*_)?key").fullmatch(name))


def printable(text: str) -> str:
    """Return one line that cannot move the cursor, colour or retitle a terminal."""
    if text.isprintable():
        return text
    text = _COLOUR.sub("", text).replace("\t", " ")
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def command_line(argv: Sequence[str]) -> str:
    words: list[str] = []
    for previous, word in zip(["", *argv], argv, strict=False):
        if _compiled(_SECRET_FLAG).fullmatch(previous) and not word.startswith("--"):
            words.append("***")
        elif not _SCRIPT_FLAG.fullmatch(previous) and (
            assignment := _compiled(_SECRET_ASSIGNMENT).fullmatch(word)
        ):
            words.append(f"{assignment[1]}***")
        else:
            # The first word is left bare: a process that sets its title puts all of it there.
            quoted = words and (not word or " " in word)
            words.append(shlex.quote(mask(word)) if quoted else mask(word))
    return printable(" ".join(words))


def suggest(word: str, choices: Iterable[str]) -> str:
    import difflib  # Imported here, since only a mistyped name needs it.

    spellings = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(word.lower(), spellings, 1)
    return f' (did you mean "{spellings[close[0]]}"?)' if close else ""


def no_such_service(word: str, known: Iterable[str]) -> str:
    return printable(f'no service is named "{word}"{suggest(word, known)}')


def last_lines(output: str, most: int = 20) -> list[str]:
    # Where a progress bar has rewritten a line, keep only its last state.
    lines = [line.rstrip().rpartition("\r")[2] for line in output.split("\n") if line.strip()]
    return [shorten(mask(printable(line[:2000])), 400) for line in lines[-most:]]


def shorten(text: str, most: int) -> str:
    return text if len(text) <= most else text[: max(most - 1, 0)] + "…"


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def duration(seconds: float) -> str:
    seconds = max(seconds, 0)
    if 0.0005 < seconds < 0.0995:
        return f"{seconds * 1000:.0f}ms"
    if seconds < 59.95:
        return f"{seconds:.1f}s".replace(".0s", "s")
    whole = round(seconds)
    for size, unit, lesser, lesser_unit in ((86400, "d", 3600, "h"), (3600, "h", 60, "m")):
        if whole >= size:
            rest = whole % size // lesser
            return f"{whole // size}{unit}" + (f"{rest}{lesser_unit}" if rest else "")
    return f"{whole // 60}m" + (f"{whole % 60}s" if whole % 60 else "")


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} {unit}" if unit == "B" or count >= 100 else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" + ("" if count == 1 else "es" if noun.endswith("s") else "s")


def listing(items: Sequence[str], most: int = 5) -> str:
    return ", ".join(items[:most]) + (f" and {len(items) - most} more" if len(items) > most else "")


_NUMBER = r"(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})"
_SECONDS = {
    spelling: seconds
    for seconds, spellings in {
        0.001: "ms msec millisecond milliseconds",
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86400: "d day days",
    }.items()
    for spelling in spellings.split()
}
_DURATION_PART = re.compile(rf"{_NUMBER}\s*+({'|'.join(_SECONDS)})(?![a-z])\s*+")
_HOST = re.compile(
    r"(?:[\w-]{1,63}(?:\.[\w-]{1,63})*\.?)?|\[[\da-fA-F:.]+(?:%[\w.-]+)?\]", re.ASCII
)
_SIZE = re.compile(rf"{_NUMBER}\s*+(?:([kmgt])(i?))?(b?)")
_NAME = re.compile(r"\w[\w-]*")
_LONGEST = 3650 * 86400
_LONGEST_NAME = 48


def _shown(value: object) -> str:
    return f'"{value}"' if isinstance(value, str) else str(value).lower()


def parse_duration(value: object) -> float:
    text = str(value).strip().lower()
    if re.match(rf"\s*{_NUMBER}\s*M(?![A-Za-z])", str(value)):
        raise ValueError(f'{_shown(value)} may be months or minutes (write "90d" or "3min")')
    if isinstance(value, float):
        seconds = float(value)
    elif re.fullmatch(_NUMBER, text):
        seconds = float(text)
    elif re.fullmatch(f"(?:{_DURATION_PART.pattern})+", text):
        seconds = sum(float(n) * _SECONDS[unit] for n, unit in _DURATION_PART.findall(text))
    else:
        seconds = -1
    if not 0 <= seconds <= _LONGEST:
        raise ValueError(f'{_shown(value)} is not a duration (write 10, "500ms", "30s" or "2m")')
    return seconds


def parse_size(value: object) -> int:
    count = -1.0
    if isinstance(value, float):
        count = value
    elif match := _SIZE.fullmatch(str(value).strip().lower()):
        number, prefix, binary, suffix = match.groups()
        base = 1000 if suffix and not binary else 1024  # A bare "2G" is binary, as for systemd.
        count = float(number) * base ** ("kmgt".index(prefix) + 1 if prefix else 0)
    if not 0 <= count < 1 << 63:
        raise ValueError(f'{_shown(value)} is not a size (write bytes, "512MiB" or "2GiB")')
    return int(count)


def parse_signal(value: object) -> int:
    text = str(value).strip().upper()
    try:
        found = (
            signal.Signals(int(text))
            if text.isdigit()
            else signal.Signals[f"SIG{text.removeprefix('SIG')}"]
        )
    except (KeyError, ValueError):
        raise ValueError(f'{_shown(value)} is not a signal (write "TERM" or "INT")') from None
    return int(found)


def parse_address(value: object, default_host: str = "127.0.0.1") -> tuple[str, int]:
    host, _, port = str(value).strip().rpartition(":")
    if not (re.fullmatch("[0-9]{1,5}", port) and int(port) < 65536 and _HOST.fullmatch(host)):
        form = "[IPV6]:PORT" if ":" in host and "/" not in host else "HOST:PORT"
        raise ValueError(f'{_shown(value)} is not an address (write "{form}")')
    return host.strip("[]") or default_host, int(port)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def parse_name(value: str) -> str:
    """Check a node's or a service's name, which becomes part of paths and socket addresses."""
    if not _NAME.fullmatch(value) or len(value.encode()) > _LONGEST_NAME:
        raise ValueError(
            f"{value!r} is not a valid name"
            f' (use up to {_LONGEST_NAME} letters, digits, "_" and "-")'
        )
    return value
