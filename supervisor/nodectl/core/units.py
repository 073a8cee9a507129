"""Durations, sizes, signals, addresses and names as people write them. Faults are ValueErrors."""

import re
import signal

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


def duration(value: object) -> float:
    text = str(value).strip().lower()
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


def size(value: object) -> int:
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


def signal_number(value: object) -> int:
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


def address(value: object, default_host: str = "127.0.0.1") -> tuple[str, int]:
    host, _, port = str(value).strip().rpartition(":")
    if not (re.fullmatch("[0-9]{1,5}", port) and int(port) < 65536 and _HOST.fullmatch(host)):
        form = "[IPV6]:PORT" if ":" in host and "/" not in host else "HOST:PORT"
        raise ValueError(f'{_shown(value)} is not an address (write "{form}")')
    return host.strip("[]") or default_host, int(port)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def name(value: str) -> str:
    """Check a node's or a service's name, which becomes part of paths and socket addresses."""
    if not _NAME.fullmatch(value) or len(value.encode()) > _LONGEST_NAME:
        raise ValueError(
            f"{value!r} is not a valid name"
            f' (use up to {_LONGEST_NAME} letters, digits, "_" and "-")'
        )
    return value
