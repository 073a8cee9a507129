"""From files and flags to specs, or to faults."""

import codecs
import contextlib
import os
import pwd
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import msgspec
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from harness import ROOT, taking, toml
from nodectl.config import files, load
from nodectl.config.table import ConfigError, Table
from nodectl.core.reloads import RESTART_FIELDS
from nodectl.core.spec import Backoff, Invocation, LogCap, Probe, ServiceSpec, Stop, Timing

A = '[services.a]\ncommand = "sleep 1"\n'
FORKING = A + 'type = "forking"\npid_file = "p"\n'
ENV = {"PATH": os.defpath, "HOME": "/home/me"}


class Config:
    def __init__(self, folder):
        self.folder = folder / "my café"
        self.folder.mkdir()
        self.path = self.folder / "nodectl.toml"

    def write(self, name, content):
        (self.folder / name).write_bytes(content.encode() if isinstance(content, str) else content)

    def read(self, content, *words, env=None, **typed):
        self.write(self.path.name, content)
        return load.load(Invocation("n", str(self.path), "/usr", ENV | (env or {}), words, **typed))

    def load(self, content, *words, **options):
        return self.read(content, *words, **options).spec

    def service(self, content, *words, **options):
        return self.load(content, *words, **options).services[0]

    def faults(self, content, *words, **options):
        with pytest.raises(ConfigError) as caught:
            self.load(content, *words, **options)
        return [fault.removeprefix(f"{self.path}: ") for fault in caught.value.faults]


@pytest.fixture
def config(folder):
    return Config(folder)


def every_key():
    """All that the code asks a config for, as dotted paths."""
    root = Table({"ray": {}, "services": {"NAME": {}}}, "", "", [])
    load.read(root, Invocation("n", None, "/", ENV))
    return root.keys()


# The node's reactions


def test_every_key_of_the_reactions(config):
    found = config.load(f"""
        [node]
        disk_full = "97.5 %"
        on_event = {{ command = "echo 'a b'", kinds = "Exit", timeout = "1m" }}
        preemption = {{ provider = "GCP", endpoint = "[::1]:8169/", notice = "2m" }}
        {A}""").reactions
    assert msgspec.to_builtins(found) == {
        "on_event": {
            "command": ("echo", "a b"),
            "directory": str(config.folder),
            "kinds": ("exit",),
            "timeout": 60,
        },
        "preemption": {"provider": "gcp", "endpoint": "[::1]:8169", "notice": 120},
        "disk_full": 0.975,
    }


@pytest.mark.parametrize(
    ("line", "fault"),
    [
        ("on_event = { command = 'true', kinds = ['exited'] }", '(did you mean "exit"?)'),
        ("on_event = { command = 'true', kinds = [] }", "is empty"),
        ("on_event = { kinds = ['exit'] }", 'needs a "command"'),
        ("on_event = { command = './absent' }", "there is no program"),
        ("on_event = { command = 'cat > x' }", 'needs a shell (write ["sh", "-c", …],'),
        ("on_event = 'true'", "(write on_event = { command = … })"),
        ("preemption = 'aws'", "(write preemption = { provider = … })"),
        ("preemption = true", "expected a table"),
        ("preemption = { provider = 'gce' }", "is none of aws, gcp, azure"),
        ("preemption = {}", 'needs a "provider"'),
        ("preemption = { provider = 'aws', notice = 5 }", 'is for "gcp" alone'),
        *(
            (f"preemption = {{ provider = 'aws', endpoint = '{endpoint}' }}", "is not an address")
            for endpoint in ("", "8169", "https://localhost", "localhost/latest", "localhost:0")
        ),
        *((f"disk_full = {x}", "not a percentage") for x in ("0.9", "'0%'", "'101%'", "'nan%'")),
    ],
)
def test_a_bad_reaction_is_one_fault(config, line, fault):
    [found] = config.faults(f"[node]\n{line}\n{A}")
    assert found.startswith(f"node.{line.split()[0]}")
    assert fault in found


# Services


def test_the_defaults(config):
    node = config.load(A)
    assert (node.http, node.grpc, node.containment) == ("127.0.0.1:0", "127.0.0.1:0", "auto")
    env = {"NODECTL_SERVICE": "a", "NODECTL_REPLICA": "0"}
    assert node.services == (ServiceSpec("a", "a", ("sleep", "1"), env, str(config.folder)),)


WHOLE = """
[node]
http = 8780
grpc = "[::1]:8781"
containment = "keeper"
log = { size = "1MiB" }

[services.db]
command = "sleep 1"
essential = true

[services.api]
command = ["./serve", "--port", "${PORT}", 5]
after = "db"
replicas = 2
type = "forking"
required = false
restart = "always"
backoff = { first = "1s", max = "1m", reset = 5, limit = 3 }
env = { PORT = "800${NODECTL_REPLICA}" }
directory = "work/../data"
umask = "027"
limits = { nofile = "max", nproc = 64, memlock = "64KiB", core = 0, memory = "2GiB", cpu = "50%", tasks = 9 }
log = { total = "8MiB" }
ready = { http = "http://127.0.0.1:${PORT}/healthz", interval = 1 }
live = { grpc = "${PORT}/pkg.Api", timeout = "500ms", failures = 5 }
stop = { signal = "INT", timeout = "3s", drain = "./drain now", drain_timeout = "2m" }
"""  # noqa: E501


def test_every_key_of_a_service(config):
    node = config.load(WHOLE)
    assert (node.http, node.grpc, node.containment) == ("127.0.0.1:8780", "[::1]:8781", "keeper")
    db, first, second = node.services
    assert (db.essential, db.restart, db.log) == (True, "never", LogCap(1 << 20, 50 << 20))
    assert (first.name, first.env["PORT"]) == ("api.0", "8000")
    assert second == ServiceSpec(
        name="api.1",
        group="api",
        command=(f"{config.folder}/serve", "--port", "8001", "5"),
        env={"NODECTL_SERVICE": "api.1", "NODECTL_REPLICA": "1", "PORT": "8001"},
        directory=f"{config.folder}/data",
        umask=0o27,
        limits={"nofile": None, "nproc": 64, "memlock": 65536, "core": 0},
        cgroup_limits={"memory.max": "2147483648", "cpu.max": "50000 100000", "pids.max": "9"},
        log=LogCap(1 << 20, 8 << 20),
        type="forking",
        ready=Probe("http", ("http://127.0.0.1:8001/healthz",), Timing(1, 2, 3)),
        live=Probe("grpc", ("127.0.0.1:8001", "pkg.Api"), Timing(5, 0.5, 5)),
        after=("db",),
        required=False,
        restart="always",
        backoff=Backoff(1, 60, 5, 3),
        stop=Stop(2, 3, (f"{config.folder}/drain", "now"), 120),
    )


@pytest.mark.parametrize("pattern", [r"python.*(-\w+)? serve$", r"(c\+\+)+", "([*+])+", "a{2}"])
def test_a_pattern_whose_repeats_are_not_nested_is_taken(config, pattern):
    assert config.service(A + f"live.process = '{pattern}'").live.target == (pattern,)


def test_a_user_brings_a_home(config):
    me = pwd.getpwuid(os.geteuid())
    for user in (me.pw_name, me.pw_uid):
        spec = config.service(A + f'user = {toml(user)}\ndirectory = "~"\nrequired = false')
        assert (spec.user.uid, spec.user.gid, spec.env["USER"]) == (
            me.pw_uid,
            me.pw_gid,
            me.pw_name,
        )
        assert spec.directory == spec.env["HOME"] == me.pw_dir


@pytest.mark.parametrize("command", ["./clean", "sh clean.sh"])
def test_a_script_file_that_would_find_a_variable_empty_is_a_fault(config, nobody, command):
    script = 'OWN=1; echo $OWN $PWD $UNSET ${TOKEN:-none}; rm -r "$CACHE"/*'
    config.write("clean.sh", script)
    config.write("clean", f"#!/usr/bin/env bash\n{script}")
    (config.folder / "clean").chmod(0o755)
    content = f'[services.a]\ncommand = "{command}"\nuser = '
    env = dict.fromkeys(["OWN", "PWD", "TOKEN", "CACHE"], "/x")
    [fault] = config.faults(f"{content}{nobody}", env=env)
    assert "uses $CACHE, which this user does not inherit" in fault
    assert config.service(f'{content}{nobody}\nenv.CACHE = "${{CACHE}}"', env=env).env["CACHE"]
    assert config.service(f"{content}0", env=env).inherited(env, 0) == env


def test_only_root_can_name_another_user(config, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 12345)
    assert config.faults(A + 'user = "root"') == [
        'services.a.user: only root can run a service as "root"'
    ]


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("""echo 'a b' "c d" e\\ f""", ["a b", "c d", "e f"]),
        ("echo ${TWO} x${TWO}", ["a b", "xa b"]),
        ("echo ${UNSET:-c d} ${EMPTY:-e} ${EMPTY} ${UNSET:-}", ["c d", "e", "", ""]),
        ("echo $$ $${TWO} $$TWO ${DOLLAR}", ["$", "${TWO}", "$TWO", "${TWO}"]),
        (r"""echo '$TWO $(a)' \$TWO "\${TWO}" '\$' """, ["$TWO $(a)", "$TWO", "${TWO}", r"\$"]),
        (
            '\n  echo a \\\n  b\\\nc "d\\\ne" \'f\\\ng\' "h\ni"\n',
            ["a", "bc", "de", "f\\\ng", "h\ni"],
        ),
        ("echo h://h/?a=1&b=2 a>=2 a#b ${UNSET:-a|b}", ["h://h/?a=1&b=2", "a>=2", "a#b", "a|b"]),
        ("echo --glob=*.py tcp://*:80 '*' $5.00", ["--glob=*.py", "tcp://*:80", "*", "$5.00"]),
        (["echo", "pa$WORD", "$unset", "%(h)s"], ["pa$WORD", "$unset", "%(h)s"]),
        ("echo ~ ~/x a~ '>' '#1'", ["/home/me", "/home/me/x", "a~", ">", "#1"]),
        (["echo", "${TWO}", "a&&b", "-d", "|", True], ["a b", "a&&b", "-d", "|", "true"]),
    ],
)
def test_the_words_of_a_command(config, command, words):
    env = {"TWO": "a b", "EMPTY": "", "DOLLAR": "${TWO}"}
    spec = config.service(f"[services.a]\ncommand = {toml(command)}", env=env)
    assert spec.command == ("echo", *words)


def test_a_shell_gets_its_script_untouched_and_so_do_its_hooks(config):
    spec = config.service(
        '[services.a]\nshell = true\ncommand = "echo ${UNSET} $$ | cat"\n'
        'stop.drain = "a && b"\nready.exec = ["test", "${HOME}"]'
    )
    assert spec.command == ("/bin/sh", "-c", "echo ${UNSET} $$ | cat")
    assert (spec.stop.drain, spec.ready.target) == (
        ("/bin/sh", "-c", "a && b"),
        ("test", "/home/me"),
    )


def test_variables_may_refer_to_each_other_and_to_their_earlier_value(config):
    env = config.service(A + 'env = { URL = "h:${PORT}", PORT = 80, PATH = "~/bin:${PATH}" }').env
    assert (env["URL"], env["PATH"]) == ("h:80", f"/home/me/bin:{os.defpath}")


def test_variables_expand_in_settings_of_any_type(config):
    keys = {
        "replicas": "1",
        "required": "false",
        "restart": "never",
        "umask": "077",
        "type": "oneshot",
    }
    literal = "".join(f'{key} = "{value}"\n' for key, value in keys.items())
    variable = "".join(f'{key} = "${{{key}}}"\n' for key in keys)
    assert config.load(A + variable, env=keys) == config.load(A + literal)


# Files as people save them


def test_numbers_and_booleans_as_variables_keep_their_spelling(config):
    env = config.service(A + "env = { I = 1_000, V = 3.10, E = 1e-4, B = true, A.B = 0 }").env
    assert [env[name] for name in ("I", "V", "E", "B", "A.B")] == [
        "1000",
        "3.10",
        "1e-4",
        "true",
        "0",
    ]


SAVED = {
    "bom": lambda content: codecs.BOM_UTF8 + content.encode(),
    "crlf": lambda content: content.replace("\n", "\r\n"),
    "cr": lambda content: content.replace("\n", "\r"),
    "utf-16": lambda content: content.replace("\n", "\r\n").encode("utf-16"),
    "no-last-newline": str.rstrip,
    "padded": lambda content: content.replace("\n", " \t\n\n\t"),
}


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_however_an_editor_saves_them(config, save):
    content, variables = WHOLE + 'env_file = "é b.env"\n', "FIRST=é\nLAST='z'\n"
    config.write("é b.env", variables)
    clean = config.load(content)
    config.write("é b.env", save(variables))
    assert config.load(save(content)) == clean
    assert (clean.services[1].env["FIRST"], clean.services[1].env["LAST"]) == ("é", "z")


@pytest.mark.parametrize(
    "lines",
    [
        'stop = { signal = "usr1", timeout = 7 }\nrestart = "on-failure"',
        'stop = { signal = "SIGUSR1", timeout = "7s" }\nrestart = "ON_FAILURE"',
        'stop.signal = 10\nstop.timeout = 7.0\nrequired = "True"',
        '[services.a.stop]\nsignal = " USR1"\ntimeout = "7"',
    ],
)
def test_however_people_spell_them(config, lines):
    spec = config.service(A + lines)
    assert (spec.stop, spec.restart, spec.required) == (Stop(10, 7), "on-failure", True)
    assert msgspec.json.decode(msgspec.json.encode(spec), type=ServiceSpec) == spec


@pytest.mark.parametrize(
    ("line", "value"),
    [
        ("export X=a", "a"),
        ("X = a b  # why", "a b"),
        ('export X="a # b"', "a # b"),
        ("X='${HOME} \"a\"'", '${HOME} "a"'),
        (r'X="${HOME}\\n\"\d"', r'/home/me\n"\d'),
        (r"X='C:\temp\new $a `b`'", r"C:\temp\new $a `b`"),
        ("X=h://h/?a=1&b=2", "h://h/?a=1&b=2"),
        ('X="a\nb"', "a\nb"),
        ("Y=1\nX=${Y}${Z:-2}", "12"),
        ("X=pa#rd=$", "pa#rd=$"),
        ("X=~/data", "/home/me/data"),
        ('X="~/data"', "~/data"),
        ("X=", ""),
    ],
)
def test_the_lines_of_an_env_file(config, line, value):
    config.write("e", f"# A comment\n\n{line}\n")
    assert config.service(A + 'env_file = "e"').env["X"] == value


@given(
    st.sampled_from(["", "'", '"']), st.lists(st.sampled_from([*"an1\\$'\"#~/:=!*{}", "${HOME}"]))
)
@settings(deadline=None, suppress_health_check=list(HealthCheck))
def test_a_line_of_an_env_file_is_read_as_a_shell_reads_it_or_refused(config, quote, pieces):
    config.write("e", f"X={quote}{''.join(pieces)}{quote}\n")
    with contextlib.suppress(ConfigError):
        ours = config.service(A + 'env_file = "e"').env["X"]
        script = ["sh", "-c", '. ./e && printf %s "$X"']
        assert ours == subprocess.check_output(script, cwd=config.folder, env=ENV, text=True)


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        *((v, "its backslash") for v in (r'"pa\$word"', r"'ab\\cd'", r'"C:\temp"', r"a\ b", "a\\")),
        *((v, "its dollar sign") for v in ("/bin:$PATH", "pa$$word", '"$(date)"', "$2b$12")),
        ("1; Y=2", "its semicolon"),
        *((v, "it") for v in ("1 Y=2", '{"a":1}', '"a"#b', "~root/bin", "a:~/b")),
    ],
)
def test_a_line_of_an_env_file_that_a_shell_reads_otherwise_is_refused(config, value, cause):
    config.write("e", f"X={value}\n")
    [fault] = config.faults(A + 'env_file = "e"')
    assert f"line 1: a shell would read {cause} in another way" in fault


def test_env_beats_the_later_file_which_beats_the_earlier(config):
    config.write("one", "A=1\nB=1\nC=1")
    config.write("two", "B=2\nC=2")
    content = A + 'env_file = ["one", "~/two"]\nenv = { C = "${C}3" }'
    env = config.service(content, env={"HOME": str(config.folder), "A": "0"}).env
    assert (env["A"], env["B"], env["C"]) == ("1", "2", "23")


def test_an_optional_env_file_is_read_if_it_is_there(config):
    config.write("one", "A=1")
    content = A + 'env_file = ["one", { path = "two", optional = true }]'
    assert config.service(content).env["A"] == "1"
    config.write("two", "A=2")
    assert config.service(content).env["A"] == "2"
    config.write("two", "A")
    assert config.faults(content)[0].endswith("two: line 1 is not NAME=VALUE")


def test_every_fault_of_an_env_file_has_its_line(config):
    config.write("e", "A=1\n\nno sign\nB=${UNSET}\nC\nD=1\n")
    faults = config.faults(A + 'env_file = "e"\nenv = { E = "${B}${D}" }')
    assert [
        fault.removeprefix(f"services.a.env_file: {config.folder}/e: ") for fault in faults
    ] == [
        "line 3 is not NAME=VALUE",
        "line 4: ${UNSET} is not set (set it, or write ${UNSET:-default})",
        "line 5 is not NAME=VALUE",
    ]


def test_where_the_config_is_looked_for(folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setenv("HOME", "/home/me")
    env = {"XDG_CONFIG_HOME": str(folder)}
    (folder / "nodectl").mkdir()
    for path in (folder / "nodectl/nodectl.toml", folder / "nodectl.toml"):
        path.touch()
        assert files.config_path(None, env) == str(path)
    assert files.config_path("x.toml", env) == f"{folder}/x.toml"
    assert files.config_path("~/x.toml", env) == "/home/me/x.toml"


# Text that was written for a shell or another supervisor

HOSTILE = {"LABEL": 'run $(touch x)"', "SPACED": "a b", "PLAIN": "/a-b/c_1.txt:80"}


@pytest.mark.parametrize(
    ("lines", "fault"),
    [
        ('command = "echo :$PORT"', "command: $PORT is not expanded (write ${PORT};"),
        ('command = "mkdir $data/out"', "command: $data is not expanded"),
        ('command = ["echo", "a$lower"]\nenv.lower = 1', "command: $lower is not expanded"),
        ('command = "echo --password pa$WORD"', 'command: "$" needs a shell'),
        ('command = "sh run.sh -c $CONF"', "command: $CONF is not expanded"),
        ('command = ["sh", "-c", "echo $1", "sh", "$X"]', "command: $X is not expanded"),
        ('command = "a"\nshell = true\nenv.PATH = "/bin:$PATH"', "env.PATH: $PATH is not"),
        ('command = "a"\nshell = true\nready.exec = ["b", "$X"]', "ready.exec: $X is not"),
        ('command = "true"\nstop.drain = "kill $NODECTL_PID"', "(use a shell; if it is text"),
        ('command = "true"\nstop.drain = "kill $MAINPID"', "(write $NODECTL_PID, with shell"),
        ('command = "a"\nshell = true\nstop.drain = "kill $MAINPID"', "$MAINPID is systemd's"),
        ('command = "echo -w $(nproc) app"', "command: $(…) is not run"),
        ('command = "true"\nready.http = "http://h/$X"', "ready.http: $X is not expanded"),
        ('command = "true"\nenv_file = [{ path = "$HOME/e", optional = true }]', "path: $HOME"),
        ('command = "echo %(ENV_PORT)s"', "is supervisord's (write ${PORT})"),
        ('command = "a 80%(process_num)02d"\nshell = true', "(write ${NODECTL_REPLICA})"),
        ('command = ["sh", "-c", "echo \\"${LABEL}\\""]', "${LABEL} would be read as code"),
        ("command = \"env A=1 bash -eo pipefail -lc 'rm ${SPACED:-c}'\"", '(write "$${SPACED}"'),
        ('command = ["python3", "-u", "-c", "print(\'${LABEL}\')"]', "would be read as code"),
        ('command = ["flock", "lock", "-c", "rm -r ${SPACED}/tmp"]', "would be read as code"),
        ('command = ["su", "me", "-c", "rm -r ${SPACED}/tmp"]', "would be read as code"),
        ('command = ["ssh", "h", "rm -r ${SPACED}/tmp"]', "would be read as code"),
        ('command = ["bash", "--rcfile", "f", "-c", "rm ${SPACED}"]', "would be read as code"),
        ('command = ["python3", "-uc", "print(\'${LABEL}\')"]', "would be read as code"),
        ('command = ["rm", "lock", "&&", "chmod", "600", "db"]', '"&&" needs a shell'),
        ('command = ["cat", "a", ">", "b"]', '">" needs a shell'),
        ('command = ["mkdir", "run$RUN_ID"]', "$RUN_ID is not expanded"),
        ('command = "echo $((1+2))"', "is not run"),
        ('command = ["sh", "-c", "echo > f.$$"]', "$$ reaches the shell as one dollar sign"),
        ('command = "true"\nenv.DB_KEY = "p@$SWORD9"', "env.DB_KEY: has a dollar sign (write"),
        ('command = "true"\nenv.PASSWORD = "a${SWORD"', "env.PASSWORD: has a dollar sign (write"),
        ('command = ["sh", "-c", "PLAIN=1; echo ${PLAIN}"]', "the script sets PLAIN"),
        ('command = ["sh", "-c", "echo $$ > pid"]', "$$ reaches the shell as one dollar sign"),
        ('command = "true"\nhooks.before_start = "rm -f lock\\nchmod 600 db"', "has several lines"),
        ('command = "rm a \\\\ \\n b"', "has several lines"),
        *(
            (f"command = 'echo {text}'", f'"{found}" needs a shell')
            for text, found in {
                "a&&b": "&&",
                "a|b": "|",
                "a||b": "||",
                "a;b": ";",
                "a&": "&",
                "a>b": ">",
                "a 2>&1": ">",
                "a<b": "<",
                "a # why": "#",
                "`a`": "`",
                '"`a`"': "`",
                "/tmp/*.lock": "*",
                "a?.lock": "?",
                "a.{lock,pid}": "{",
            }.items()
        ),
    ],
)
def test_what_would_not_do_as_it_seems_is_one_fault(config, lines, fault):
    [found] = config.faults(f"[services.a]\nreplicas = 2\n{lines}", env=HOSTILE)
    assert found.startswith("services.a.") and fault in found, found


@pytest.mark.parametrize(
    ("lines", "fault"),
    [
        ('durable = "flase"', "must be true, false, or the path of a folder"),
        ("durable = 1", "must be true, false, or the path of a folder"),
        ('durable = true\naddress = "head"', "is for a head"),
        ('durable = true\nenv.RAY_REDIS_ADDRESS = "redis:1"', "so does RAY_REDIS_ADDRESS"),
        ('durable = true\nargs = "--autoscaling-config=a.yaml"', "and end this machine"),
    ],
)
def test_a_head_that_cannot_be_durable_is_one_fault(config, lines, fault):
    [found] = config.faults(f'[ray]\nexecutable = "true"\n{lines}')
    assert found.startswith("ray.durable") and fault in found, found


def test_a_script_gets_the_values_that_stay_text_and_keeps_its_own_variables(config):
    script = 'cat -e PLAIN=${PLAIN} ${UNSET:-a b} "$LABEL" "$${LABEL}" $(date) $$$$ $$?'
    spec = config.service(f"[services.a]\ncommand = {toml(['sh', '-c', script])}", env=HOSTILE)
    assert spec.command[2] == 'cat -e PLAIN=/a-b/c_1.txt:80 a b "$LABEL" "${LABEL}" $(date) $$ $?'


@pytest.mark.parametrize(
    "lines",
    [
        A + 'ready.http = "htp://me:${DB_KEY}@host/"',
        A + 'env.URL = "h/${DB_KEY}"\nready.tcp = "${URL}"',
        A + 'replicas = "${DB_KEY}"',
        A + 'restart = "${DB_KEY}"',
        A + 'directory = "${DB_KEY}"',
        A + 'user = "${DB_KEY}"',
        A + 'limits.cpu = "${DB_KEY}"',
        A + 'env_file = "${DB_KEY}"',
        '[services.a]\ncommand = "${DB_KEY} serve"',
        '[ray]\nargs = ["--redis-password ${DB_KEY}"]',
        '[node]\nhttp = "${DB_KEY}"\n' + A,
    ],
)
def test_a_fault_names_a_variable_and_not_its_value(config, lines):
    [fault] = config.faults(lines, env={"DB_KEY": "a://Made\\Up-Secret"})
    assert "up-secret" not in fault.lower()


# Faults


@pytest.mark.parametrize(
    ("content", "fault"),
    [
        ("", "has nothing to run"),
        ("[services.a]", 'services.a: needs a "command"'),
        ("[services]\na = 1", "services.a: expected a table, not 1"),
        ('[[services]]\nname = "a"', "services: expected a table, not a list"),
        (A + "[nod]", 'unknown key "nod" (did you mean "node"?)'),
        (A.replace("sleep 1", ""), "services.a.command: is empty"),
        (A.replace("sleep", "slep"), 'services.a.command: there is no program "slep" on PATH'),
        (A.replace("sleep", "./nodectl.toml"), "is not executable (chmod +x it)"),
        (A.replace("1", "1 && b"), '"&&" needs a shell'),
        (A.replace("1", "1; b"), '";" needs a shell'),
        (A.replace("1", "1 >out"), '">" needs a shell'),
        (A.replace("sleep", "PORT=80 sleep"), '"PORT=" needs a shell'),
        (A + "[node]\nhttp = 8780\ngrpc = 8780", 'is the address of "http" too'),
        (
            A + 'type = "oneshot"\nessential = true\n[services.b]\ncommand = "true"\nafter = "a"',
            "is an essential oneshot",
        ),
        (A.replace(" 1", "\xa01"), "services.a.command: holds a no-break space"),
        (A.replace("1", "'1"), "cannot be split into words: no closing quotation"),
        (A.replace("1", "\\u0000"), "holds a NUL character"),
        (A.replace("1", "${A"), "${A is neither ${NAME} nor ${NAME:-default}"),
        (A.replace("1", "${A:-${B}}"), "is neither"),
        (FORKING + FORKING.replace(".a]", ".b]").replace('"p"', '"x/../p"'), 'that of "a" too'),
        (A + "stop.timeout = 0", "0 would be SIGKILL at once"),
        ('[ray]\nstop.timeout = "0s"', "0 would be SIGKILL at once"),
        ('[ray]\nretention = "3M"', '"3M" may be months or minutes'),
        (A + 'orphans = "stop"\norphan_grace = "1.5 M"', "may be months or minutes"),
        ("[ray]\nretention = 7", "retention: needs a unit"),
        ('[ray]\nretention = "3m"', "retention: needs a unit that cannot be misread"),
        ('[ray]\nargs = "--num-cpus=1\\n# --num-gpus=4"', '"#" is for a shell'),
        ('[ray]\nretention = "0.5"', "retention: needs a unit"),
        ('[ray]\nretention = "0d"', "must be longer than 0"),
        (A + 'type = "forking"\npid_file = "a"\nreplicas = 3', "is the same for every replica"),
        (A + 'stop.drain = ["sh", "-c", "echo ${f}"]', "to the shell, write $${ for ${"),
        (A + 'stop.drain = ["sh", "-c", "echo ${f%.x}"]', "to the shell, write $${ for ${"),
        (A + 'stop.drain = "kill ${NODECTL_PID}"', "until the launch (only a shell can"),
        (A.replace(".a]", ".ray]"), 'the name "ray" belongs to [ray]'),
        ('[services.a]\nshell = true\ncommand = ["a"]', "write one string and not a list"),
        (A + 'directory = "gone"', "services.a.directory: there is no folder"),
        (A + 'env_file = "gone"', "gone: cannot be read: No such file"),
        (A + 'env_file = "-/etc/default/a"', "write { path = …, optional = true }"),
        (A + 'env_file = { path = "gone" }', "gone: cannot be read: No such file"),
        (A + 'env_file = { path = ".", optional = true }', "cannot be read: Is a directory"),
        (A + "env_file = [{ optional = true }]", 'services.a.env_file: needs a "path"'),
        (A + 'env_file = { path = "e", optinal = true }', '(did you mean "optional"?)'),
        (A + 'env_file = { path = "e", optional = 1 }', "optional: expected true or false"),
        (A + 'env = { A = "${B}", B = "${A}" }', "services.a.env.A: ${A} refers to itself"),
        (A + 'env = { "A=B" = 1 }', "cannot be the name of a variable"),
        (A + "env = { A = [1] }", "services.a.env.A: expected text, not a list"),
        (A + "replicas = 0", "expected a whole number from 1 up, not 0"),
        (A + "replicas = true", "expected a whole number"),
        (A + 'user = "no one"', 'there is no user "no one"'),
        (A + "umask = 22", 'write it in quotes, as in "022"'),
        (A + 'umask = "088"', "is not an octal mask"),
        (A + "essential = true\nrequired = false", "an essential service cannot be optional"),
        (A + 'type = "oneshot"\nrestart = "always"', 'cannot be "always"'),
        (A + 'type = "oneshot"\nready.tcp = 1', "takes no probe"),
        (A + "backoff = { first = 2, max = 1 }", 'backoff.first: is longer than "max"'),
        (A + "backoff.first = 0", "must be longer than 0"),
        (A + "limits.memory = 512", "512 bytes is too little"),
        (A + "limits.cpu = nan", "is not a number of cores"),
        ("[node]\nlog.size = 5\n" + A, 'node.log: "size" must be 1 KiB or more'),
        (A + "ready = { tcp = 1, notify = true }", "needs exactly one of"),
        (A + "ready = {}", "needs exactly one of"),
        (A + "ready = { after = 1, interval = 1 }", "needs exactly one of"),
        (A + "live = { tcp = 1, after = 1 }", 'unknown key "after"'),
        (A + "ready.after = 5\nstart_timeout = 5", 'must be longer than "ready.after"'),
        (A + 'type = "oneshot"\nready.after = 0', "takes no probe"),
        (A + "live.process = 'Engine(Core'", "is not a regular expression: missing )"),
        (A + "live.process = '*Engine'", "is not a regular expression: nothing to repeat"),
        (A + "live.process = '(a+)+b'", "could run for ever"),
        (A + "live.process = '((\\w* ))*b'", "could run for ever"),
        (A + "live.process = 'a{999999999}'", "could run for ever"),
        (A + "live.process = 'a|'", "tells no processes apart"),
        (A + f"live.process = '{'(' * 200}'", "is not a regular expression"),
        (A + f"live.process = '{'a' * 201}'", "is longer than 200 characters"),
        (A + 'pid_file = "a.pid"', 'pid_file: is only for type = "forking"'),
        (A + 'stop.scope = "leaders"', "is none of leader-first, leader, all"),
        (A + "ready.tcp = 0", "nothing can listen on port 0"),
        (A + 'ready.http = "localhost:80"', "is not a URL"),
        (A + 'ready.http = "http://h:port/"', "is not a URL"),
        (A + 'ready.http = "http://a..b/"', "is not a URL"),
        (A + 'after = ["a"]', 'services: "after" forms a cycle: a after a'),
        (A + '"\\u001b[2J\\u0007" = 1', 'unknown key "\\x07"'),
        (A + A, "is not valid TOML: Cannot declare"),
        (A + "restart = always", "(at line 3, column 11); text needs quotes"),
        (A + "stop.timeout = 10s", "text needs quotes"),
        (A + "user = \u201cme\u201d\n", "the line holds curly quotes"),
        (A + "\xa0\xa0replicas = 2\n", "the line holds an invisible character"),
        ((A + "# é").encode("cp1252"), "is not UTF-8 in line 3; save it as UTF-8"),
        ('[ray]\nhead = true\naddress = "h"', "either the head or joins an address, not both"),
        ('[ray]\nhead = "false"', 'ray.head: is false, so an "address" to join is needed'),
        ('[ray]\naddress = "ray://h:10001"', "is not the address of a head"),
        ('[ray]\naddress = "${UNSET:-}:6379"', "names no host"),
        ('[ray]\nargs = ["--num-cpus 8"]', '(write "--num-cpus=8")'),
        ('[ray]\nargs = "start --head"', '"start" is not a flag'),
        ("[ray]\nresources = { disk = -1 }", 'the amount of "disk" must be a number from 0 up'),
        ('[ray]\nexecutable = "gone"', 'ray.executable: there is no program "gone"'),
        ("[ray]\nreplicas = 2", 'ray: unknown key "replicas"'),
    ],
)
def test_one_mistake_gives_one_fault(config, content, fault):
    (found,) = config.faults(content)
    assert fault in found


@pytest.mark.parametrize("name", ["..", ".", "../x", "/etc", "a/b", "a.0", "", "a@1", "x" * 49])
def test_a_name_cannot_leave_the_state_folder(config, name):
    (fault,) = config.faults(A.replace(".a]", f'."{name}"]'))
    assert fault.startswith(f"services: {name!r} is not a valid name")


def test_a_fault_in_a_flag_hides_none_in_the_file(config):
    faults = config.faults(A + "x = 1", http="no", env={"NODECTL_CONTAINMENT": "box"})
    assert [fault.split(":")[0] for fault in faults] == [
        "--http",
        "NODECTL_CONTAINMENT",
        "services.a",
    ]


def numbered(template, count):
    return "".join(template.format(n=n, next=n + 1) for n in range(count))


HUGE = {
    "is larger than 1 MiB": A + "#" * (1 << 20),
    "at most 2,000 instances": A + "replicas = 2001",
    "services.a: a node runs at most 2,000": A + "replicas = 1_000_000_000_000",
    "services.s2000: a node runs at most": numbered('[services.s{n}]\ncommand = "true"\n', 9000),
    "forms a cycle": numbered('[services.s{n}]\ncommand = "true"\nafter = "s{next}"\n', 1999)
    + '[services.s1999]\ncommand = "true"\nafter = "s0"',
    "no service is named": numbered('[services.s{n}]\ncommand = "true"\nafter = "t{n}"\n', 2000),
    "unknown key": A + "replicas = 2000\n" + numbered("k{n} = 1\n", 20_000),
    "is nested too deeply": "a = " + "[" * 100_000,
    "nested too deeply": "a" + ".a" * 400_000 + " = 1",
    "variables are nested": A + numbered('env.V{n} = "${{V{next}}}"\n', 1000),
    "longer than the 128 KiB": A.replace("1", "x" * 900_000),
    "more than 2 MiB": A + f'env.A = "{"x" * 100_000}"\nenv.B = "{"${A}" * 200_000}"',
    "is over 16 MiB": A + f'replicas = 2000\nenv.A = "{"x" * 100_000}"',
    "limit": A + "replicas = " + "9" * 5000,
}


@pytest.mark.parametrize("fault", HUGE)
def test_what_is_too_large_is_refused_quickly_and_briefly(config, fault):
    with taking(at_most=20):
        first = config.faults(HUGE[fault])[0]
    assert fault in first and len(first) <= 1000


def test_2000_instances_are_allowed(config):
    assert config.load(A + "replicas = 2000").services[-1].name == "a.1999"


@pytest.mark.parametrize(
    ("make", "fault"),
    [(os.mkfifo, "is not a regular file"), (os.mkdir, "Is a directory"), (str, "No such file")],
)
def test_what_is_no_file(folder, make, fault):
    make(folder / "x")
    with pytest.raises(ConfigError, match=fault):
        load.load(Invocation("n", f"{folder}/x", "/", ENV))


ODD = [
    *map(
        toml, ["", " ", "\0", "é", "²", "~x", "${", "${HOME}", "'", "-", "max", "a:1", "[", "//["]
    ),
    *map(toml, ["9" * 400, "http://[", [], [[]], [""], ["\0"], [{}], {}, {"": {}}, {"\0": "\0"}]),
    *("0", "-1", "1.5", "1e999", "nan", "true", "0x" + "f" * 5000, "2020-01-01", "10:00:00"),
]


def test_a_typed_address_without_a_port_reaches_ray_with_one(folder):
    typed = Invocation("n", None, str(folder), ENV, ray_words=("--address", "head"))
    assert load.load(typed).spec.services[0].ray.args == ("--address=head:6379",)


def test_no_value_of_any_key_gives_a_traceback(config):
    accepted = 0
    # The others are read by the same code as the keys of a service, and as "live".
    repeats = ("ray.limits.", "ray.backoff.", "ray.log.", "services.NAME.ready.")
    for key in sorted(key for key in every_key() if not key.startswith(repeats)):
        rest = "" if "services.NAME.command".startswith(key) else "services.NAME.command = 'true'"
        for value in ODD:
            try:
                node = config.load(f"{key} = {value}\n{rest}")
            except ConfigError as error:
                assert all(f.startswith(str(config.path)) and f.isprintable() for f in error.faults)
            else:
                assert msgspec.convert(msgspec.to_builtins(node), type(node)) == node
                accepted += 1
    assert accepted > 80


@settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.integers(0, len(WHOLE)), st.integers(0, 9), st.binary(max_size=4))
def test_no_damage_to_a_file_gives_a_traceback(config, start, length, junk):
    content = WHOLE.encode()[:start] + junk + WHOLE.encode()[start + length :]
    config.write("e", content)
    for damaged in (content, A + 'env_file = "e"'):
        try:
            assert config.load(damaged).services
        except ConfigError as error:
            assert error.faults


# Ray

HEAD = '[ray]\nhead = true\nargs = "--num-cpus 8 --port=7000 -v"\nresources = { disk = 1, x = 0.5 }'
RESOURCES = '--resources={"disk": 1, "x": 0.5}'


@pytest.mark.parametrize(
    ("content", "typed", "args", "address"),
    [
        (HEAD, [], ["--head", RESOURCES, "--num-cpus", "8", "--port=7000", "-v"], None),
        (HEAD, ["--num-cpus=2"], ["--head", RESOURCES, "--port=7000", "-v", "--num-cpus=2"], None),
        (
            HEAD,
            ["--port", "1", "--resources", "{}", "--new-flag"],
            ["--head", "--num-cpus", "8", "-v", "--port", "1", "--resources", "{}", "--new-flag"],
            None,
        ),
        ("[ray]\nhead = true", ["--address", "h:1"], ["--address", "h:1"], "h:1"),
        ('[ray]\naddress = "${UNSET}:1"', ["--head"], ["--head"], None),
        ('[ray]\nargs = ["--address", "h:1"]', ["--address=i:2"], ["--address=i:2"], "i:2"),
        ('[ray]\naddress = "h"', [], ["--address=h:6379"], "h:6379"),
        (A, ["--head"], ["--head"], None),
    ],
)
def test_typed_flags_override_the_table_one_by_one(config, content, typed, args, address):
    ray = config.service(content, *typed).ray
    assert (list(ray.args), ray.address, ray.private) == (args, address, False)


def test_with_no_config_and_no_flags_there_is_a_private_head():
    (spec,) = load.load(Invocation("n", None, "/", ENV)).spec.services
    assert (spec.name, spec.ray.private, spec.ray.args) == ("ray", True, ())
    assert spec.command == (str(Path(sysconfig.get_path("scripts"), "ray")),)


def test_block_ends_the_node_with_ray(config):
    spec = config.service("[ray]", "--head", "--block")
    assert (spec.ray.args, spec.essential, spec.restart) == (("--head",), True, "never")


def test_typed_paths_count_from_where_they_were_typed(config):
    assert config.service("[ray]").directory == str(config.folder)
    assert config.service("[ray]", "--temp-dir=x").directory == "/usr"


def test_a_mistyped_option_starts_no_ray(config):
    assert config.faults(A, "--timout=5") == [
        "has no [ray], and --timout is not nodectl's (for Ray, add --head)"
    ]


def test_without_ray_installed_only_a_node_that_needs_it_is_refused(config, monkeypatch):
    monkeypatch.setattr(sysconfig, "get_path", lambda name: "/nowhere")
    monkeypatch.setattr(sys, "executable", "/nowhere/python")
    env = {"PATH": str(config.folder)}
    (fault,) = config.faults("[ray]", env=env)
    assert "Ray is not installed" in fault and "-m pip install 'ray[default]'" in fault
    assert config.service(A.replace("sleep", "/bin/sh"), env=env).ray is None
    (config.folder / "ray").touch(0o755)
    assert config.service("[ray]", env=env).command == (f"{config.folder}/ray",)


def test_the_command_of_run_comes_after_every_required_service(config):
    command = config.load(WHOLE, command=("true",)).services[-1]
    assert (command.after, command.directory, command.attached) == (("db",), "/usr", True)


# The command


def test_check_reports_every_fault_at_once(node):
    node.configure(
        node={"htp": 1},
        api={"command": "true", "after": ["dbb"], "stop": {"timout": 1}, "replicas": 3},
        db={"command": "true", "restart": "nevr", "backoff": {"max": "soon"}},
    )
    faults = [
        'services.db.restart: "nevr" is none of always, on-failure, never (did you mean "never"?)',
        'services.db.backoff.max: "soon" is not a duration (write 10, "500ms", "30s" or "2m")',
        'services.api.after: no service is named "dbb" (did you mean "db"?)',
        'node: unknown key "htp" (did you mean "http"?)',
        'services.api.stop: unknown key "timout" (did you mean "timeout"?)',
    ]
    faults = [f"{node.config}: {fault}" for fault in faults]
    assert node.json("check", code=2)["faults"] == faults
    for command in ("check", "start"):
        said = node(command, code=2).stderr.splitlines()
        assert [line.removeprefix("nodectl: ") for line in said] == faults


def test_check_shows_the_start_order_and_the_longest_stop(node):
    manual = {"autostart": False}
    node.configure(
        api={"command": "./built-later --token s3cr3t", "after": ["db"], "replicas": 2},
        db={"command": "true", "stop": {"drain": "true", "drain_timeout": "1m"}, **manual},
        cache=["true"],
        debug={"command": "true", **manual},
    )
    assert node("check").stdout.splitlines() == [
        f"{node.config}: ok",
        "start order:   cache, db → api (2)",
        "only by name:  debug",
        "longest stop:  1m21s until the last SIGKILL",
        f"warning: api.command: there is no program {node.folder}/built-later, as yet",
    ]
    told = node.json("check")
    assert (told["start_order"], told["longest_stop"]) == ([["cache", "db"], ["api"]], 81)
    assert told["services"][0]["command"].endswith("--token ***")


# The reference


def documented(heading):
    """The keys in the first column of the tables under a heading."""
    page = (ROOT / "docs/reference/configuration.md").read_text()
    section = page.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    cells = re.findall(r"^\| (`.*?) \|", section, re.MULTILINE)
    return {key for cell in cells for key in re.findall(r"`(.*?)`", cell)}


def test_the_reference_has_every_key_and_no_other():
    shared = documented("Keys of services and of Ray")
    probes = {f"{use}.{key}" for use in ("ready", "live") for key in documented("Probes")}
    probes.remove("live.after")
    tables = {
        "node": documented("`[node]`"),
        "services.NAME": documented("`[services.NAME]`") | shared | probes,
        "ray": documented("`[ray]`") | shared,
    }
    keys = every_key()
    leaves = {key for key in keys if not any(other.startswith(f"{key}.") for other in keys)}
    assert {f"{table}.{key}" for table in tables for key in tables[table]} == leaves


def test_the_table_for_systemd_and_supervisord_names_only_real_keys():
    section = (ROOT / "docs/guides/migrating.md").read_text().split("\n## ")[1]
    ours = " ".join(row.split("|")[3] for row in section.splitlines() if row.startswith("| "))
    named = {f"services.NAME.{key}" for key in re.findall(r"`([a-z][\w.]*)(?: = .*?)?`", ours)}
    assert len(named) > 30
    assert not named - every_key()


def test_the_reference_has_the_keys_for_which_reload_restarts():
    page = (ROOT / "docs/reference/configuration.md").read_text()
    (row,) = [line for line in page.splitlines() if line.startswith("| What a process is")]
    assert set(re.findall(r"`(\w+)`", row)) >= set(RESTART_FIELDS) - {"cgroup_limits"}


def test_restart_with_implies_after_and_its_faults_are_named(config):
    b = '[services.b]\ncommand = "sleep 1"\nrestart_with = "a"\n'
    assert config.load(A + b).services[1].after == ("a",)
    assert config.faults(b) == ['services.b.restart_with: no service is named "a"']
    assert config.faults(A + 'restart_with = "b"\n' + b) == [
        'services: "restart_with" forms a cycle: a restart_with b restart_with a'
        ' ("restart_with" also means "after", so none of them could start; remove one link)'
    ]
    [mixed] = config.faults(A + 'after = "b"\n' + b)
    assert '"after" and "restart_with" form a cycle: a after b restart_with a' in mixed


def test_a_temp_folder_that_is_too_long_for_rays_sockets_is_refused_on_a_head(config):
    def table(length, role="head = true"):
        return f'[ray]\n{role}\nenv.RAY_TMPDIR = "/{"d" * (length - 5)}"\n'

    assert config.load(table(49)) and config.load(table(99, 'address = "head"'))
    assert "is 2 bytes too long for Ray's sockets" in config.faults(table(51))[0]


def test_limits_that_resource_isolation_would_undo_are_refused(config):
    table = '[ray]\nargs = "--enable-resource-isolation"\n'
    assert config.load(table)
    assert config.faults(table + "limits.cpu = 1")[0].startswith("ray.limits: would not hold")
