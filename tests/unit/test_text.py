"""Text on its way to people, and quantities as they write them."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness import taking
from nodectl.cli import render
from nodectl.core import text


@pytest.mark.parametrize(
    ("argv", "shown"),
    [
        (["x", "--redis-password", "s3cr3t", "-v"], "x --redis-password *** -v"),
        (["x", "--redis-password=s3 cr3t", "-v"], "x --redis-password=*** -v"),
        (["x", "-token", "-s3cr3t"], "x -token ***"),
        (["x", "--db-pass", "s3cr3t"], "x --db-pass ***"),
        (["redis-server", "--requirepass", "s3cr3t"], "redis-server --requirepass ***"),
        (["redis-server", "--masterauth", "s3cr3t"], "redis-server --masterauth ***"),
        (["x", "--API_KEY", "s3cr3t"], "x --API_KEY ***"),
        (["x", "--secret-string", "s3cr3t"], "x --secret-string ***"),
        (["env", "HF_TOKEN=s3cr3t", "x"], "env HF_TOKEN=*** x"),
        (["env", "AWS_SECRET_ACCESS_KEY=s3/cr+3t"], "env AWS_SECRET_ACCESS_KEY=***"),
        (["x", "--env=MYSQL_PWD=s3 cr3t"], "x --env=MYSQL_PWD=***"),
        (["java", "-Ddb.password=s3cr3t"], "java -Ddb.password=***"),
        (["sh", "-c", "TOKEN=s3cr3t exec x"], "sh -c 'TOKEN=*** exec x'"),
        (["sh", "-c", "x --password 's3 cr3t' y"], "sh -c 'x --password *** y'"),
        (["x --token s3cr3t --port 1"], "x --token *** --port 1"),
    ],
)
def test_secrets_in_arguments_are_masked(argv, shown):
    assert text.command_line(argv) == shown


@pytest.mark.parametrize(
    "template",
    [
        "redis://:<s3cr3t>@host:6379/0",
        "postgres://me:<s3@cr3t>@host/db",
        "https://<ghp_0123456789abcdefghij>@example.org/x.git",
        "http://host/?a=1&access_token=<s3cr3t>",
        '{"user": "me", "password": <"s3 cr3t">, "port": 1}',
        '{"password" : <"s3\\"cr3t">}',
        '{"token":<12345>,"port":1}',
        '{\\"apiKey\\": <\\"s3 cr3t\\">, \\"port\\": 1}',
        "{'redis_password': <'s3cr3t'>}",
        "['ray', '--redis-password', <'s3cr3t'>, '--head']",
        "connect(password = <'s3cr3t'>)",
        "x --password=<\"s3 \"cr'3 t'> y",
        "x --password <s3\\ cr3t> y",
        "x --password \\\n  <s3cr3t> y",
        "x --password\t<s3cr3t> y",
        "x PASSWORD=<,s3&cr3t> y",
        'x --password <"s3 cr3t and the rest was cut>',
        "curl -H 'Authorization: Bearer <s3.cr3t>' y",
        "curl -H 'authorization: token <s3cr3t>' y",
        "curl -H 'X-Api-Key: <s3cr3t>' y",
        "password: <s3cr3t>",
    ],
)
def test_secrets_in_text_are_masked(template):
    before, rest = template.split("<")
    secret, after = rest.split(">")
    assert text.mask(before + secret + after) == f"{before}***{after}"


@pytest.mark.parametrize(
    "line",
    [
        "serve --max-tokens=5 --max_tokens 5 --tokenizer x --tokenizer=y",
        "serve --token-file /run/token --password-file=/run/pw --secrets-dir /run",
        "psql --no-password mydb",
        "serve --token --verbose --bypass x --oauth y",
        "env PWD=/srv TOKENIZERS_PARALLELISM=false RAY_AUTH_MODE=token x",
        "git clone ssh://git@host:22/x http://host:8000/a@b",
        "error: invalid token: expired, and the bearer token is missing",
    ],
)
def test_what_only_looks_like_a_secret_is_left(line):
    assert text.mask(line) == text.command_line(line.split()) == line


@pytest.mark.parametrize(
    "piece",
    [
        "a",
        "-",
        " ",
        "a-",
        "token",
        "-token ",
        'token="',
        "token='x",
        'token":',
        "://a:",
        "\\",
        "a=",
        "\x1b[1",
    ],
)
def test_long_input_takes_no_quadratic_time(piece):
    long = piece * (200_000 // len(piece))
    with taking(at_most=20):  # Quadratic would be many minutes.
        assert text.command_line([long, "--token " + long + " --end"]).isprintable()


@pytest.mark.parametrize(
    ("raw", "shown"),
    [
        ("café 日本", "café 日本"),
        ("\x1b[1;31mred\x1b[0m\tx", "red x"),
        ("\x1b]0;title\x07", "\\x1b]0;title\\x07"),
        ("a\r\nb\x9b2J", "a\\r\\nb\\x9b2J"),
        ("\u202eevil \udcff", "\\u202eevil \\udcff"),
    ],
)
def test_printable(raw, shown):
    assert text.printable(raw) == shown


@settings(derandomize=True, database=None, deadline=None)
@given(st.text(st.characters() | st.sampled_from("\x1b[0m\n\udc80")))
def test_nothing_unprintable_gets_through(raw):
    for shown in (text.printable(raw), text.command_line([raw, raw]), *text.last_lines(raw)):
        assert shown.isprintable() and shown.encode().decode() == shown


def test_last_lines_are_few_short_and_masked():
    output = "old\n\n\x1b[1mtoken\x1b[0m=s3cr3t\r\n" + "x" * 5000 + "\n"
    assert text.last_lines(output, 2) == ["token=***", "x" * 399 + "…"]


def test_quantities_are_shown_briefly():
    seconds = [-1, 0.24, 12, 59.96, 125, 3600, 3 * 86400 + 7200]
    assert [*map(text.duration, seconds)] == ["0s", "0.2s", "12s", "1m", "2m5s", "1h", "3d2h"]
    assert [*map(text.size, [0, 1536, 200 << 20, 1 << 41])] == [
        "0 B",
        "1.5 KiB",
        "200 MiB",
        "2.0 TiB",
    ]
    assert text.counted(2, "process") == "2 processes"
    assert text.listing(list("abcd"), 2) == "a, b and 2 more"


def test_a_suggestion_keeps_its_own_spelling():
    assert text.suggest("api", ["API", "db"]) == ' (did you mean "API"?)'
    assert text.suggest("zzz", ["API", "db"]) == ""


@pytest.mark.parametrize(
    ("parse", "meant", "spellings"),
    [
        (text.parse_duration, 10, [10, 10.0, "10", "10s", " 10 S ", "10 seconds", "10000ms"]),
        (text.parse_duration, 90, ["1m30s", "1.5m", "1 min 30 sec", ".025h"]),
        (text.parse_duration, 0, [0, "0s"]),
        (text.parse_size, 2 << 30, [2 << 30, "2GiB", "2 gib", "2G", "2Gi", "2048MiB"]),
        (text.parse_size, 2 * 10**9, ["2GB", 2e9, "2000000000B"]),
        (text.parse_signal, 15, [15, "15", "term", "TERM", "SIGTERM", " sigterm "]),
        (text.parse_address, ("127.0.0.1", 80), [80, "80", ":80", "127.0.0.1:80"]),
        (text.parse_address, ("::1", 80), ["[::1]:80"]),
        (text.parse_address, ("my_head.example.org", 0), ["my_head.example.org:0"]),
        (text.parse_name, "café_2-b", ["café_2-b"]),
    ],
)
def test_spellings_that_mean_the_same(parse, meant, spellings):
    assert [parse(spelling) for spelling in spellings] == [meant] * len(spellings)


@pytest.mark.parametrize(
    ("parse", "values"),
    [
        (text.parse_duration, ["", "s", -1, "-1s", "1,5s", "1 2s", "1m30", "1mo", True, "9999d"]),
        (text.parse_duration, [float("nan"), float("inf"), "9" * 200_000, "1s" * 50_000 + "x"]),
        (text.parse_size, ["", "1,5G", "2 gigs", -1, True, "9" * 400, "9999999999T", float("inf")]),
        (text.parse_signal, ["", "SIG", 0, 999, "²", "_IGN", True]),
        (
            text.parse_address,
            ["", "host", "host:", "host:65536", "::1", "[::1]", "http://h:1", "h:²"],
        ),
        (text.parse_address, ["a..b:1", "a b:1", "a\0:1", "a" * 64 + ":1"]),
        (
            text.parse_name,
            ["", ".", "..", "a/b", "a.b", "-a", "a b", "a\n", "a@1", "a+b", "é" * 25],
        ),
    ],
)
def test_what_is_refused(parse, values):
    for value in values:
        with pytest.raises(ValueError, match=r"(?s)is not an? .*\((write|use) "):
            parse(value)


def test_a_time_just_before_a_whole_second_is_not_a_second_early():
    assert render.clock(1_000_000_000.9996).endswith(":40.999")
