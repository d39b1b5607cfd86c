import asyncio
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

import sapwood
from sapwood.errors import BadInput
from sapwood.sandbox import Sandbox, SandboxError, backends
from sapwood.sandbox import sandbox as sandbox_module


def usable(backend):
    try:
        return Sandbox(backend=backend).backend
    except BadInput as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(str(error))


@pytest.fixture(params=["bubblewrap", "landlock"])
def backend(request):
    return usable(request.param)


@pytest.fixture(params=["bubblewrap", "landlock", "none"])
def any_backend(request):
    return usable(request.param)


@pytest.fixture
def open_folder():
    """Open to every user, so that only the sandbox can be what keeps code out."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o777)
        yield Path(folder)


@pytest.fixture
def mark():
    """A number for `sleep`, by which a test finds its own processes."""
    return str(10**6 + uuid.uuid4().int % 10**9)


def marked(mark):
    return [p for p in psutil.process_iter(["cmdline"]) if p.info["cmdline"] == ["sleep", mark]]


def soon(condition, seconds=5):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return bool(condition())


def with_child(mark, then="while True: time.sleep(0.01)"):
    return f"import subprocess, time\nsubprocess.Popen(['sleep', '{mark}'], start_new_session=True)\n{then}"


def attempts(*statements):
    """Code that prints, for each statement, whether it worked."""
    return "import os, socket\n" + "".join(
        f"try:\n    {statement}\n    print('worked')\nexcept OSError:\n    print('refused')\n"
        for statement in statements
    )


def test_input_output_and_exit_status(any_backend):
    code = "import sys\nprint(input()[::-1], len(sys.stdin.read()), __name__)\nsys.stderr.write('é')\nexit(3)"
    result = Sandbox(backend=any_backend).run(code, "añb\n" + "x" * 300_000)
    assert (result.stdout, result.stderr, result.exit_code) == ("bña 300000 __main__\n", "é", 3)
    assert not result.timed_out and not result.truncated


def test_the_same_code_prints_the_same_text(backend):
    sandbox, code = Sandbox(backend=backend), "print(hash('a'), set('abcdefgh'))\nraise KeyError(1)"
    first = sandbox.run(code)
    assert first == sandbox.run(code)
    assert first.stderr.splitlines() == [
        "Traceback (most recent call last):",
        '  File "main.py", line 2, in <module>',
        "    raise KeyError(1)",
        "KeyError: 1",
    ]


@pytest.mark.parametrize("code", ["def (", "\0", "'\ud800'", "import os; os.abort()"])
def test_broken_code_is_a_result(code):
    assert Sandbox(backend=usable("auto")).run(code).exit_code != 0


def test_host_files_and_environment_are_out_of_reach(backend, open_folder, monkeypatch):
    monkeypatch.setenv("SAPWOOD_TEST_SECRET", "hidden")
    secret = open_folder / "secret"
    secret.write_text("hidden")
    secret.chmod(0o666)
    before = secret.stat()
    code = attempts(
        f"open('{secret}').read()",
        f"open('{secret}', 'a')",
        f"open('{open_folder}/new', 'w')",
        f"os.listdir('{open_folder}')",
        f"os.chmod('{secret}', 0o600)",
        f"os.utime('{secret}', (1, 1))",
        f"os.truncate('{secret}', 0)",
        f"os.link('{secret}', 'link')",
        f"os.remove('{secret}')",
        f"open('/proc/{os.getpid()}/environ').read()",
        f"os.kill({os.getpid()}, 0)",
        f"import resource; resource.prlimit({os.getpid()}, resource.RLIMIT_CORE)",
    )
    result = Sandbox(backend=backend).run(code + "print(os.environ.get('SAPWOOD_TEST_SECRET'))")
    assert result.stdout.split() == ["refused"] * 12 + ["None"]
    after = secret.stat()
    assert (after.st_mode, after.st_mtime, after.st_size) == (before.st_mode, before.st_mtime, 6)
    assert list(open_folder.iterdir()) == [secret]


def test_each_run_has_a_fresh_folder_that_is_then_removed(any_backend, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    sandbox = Sandbox(backend=any_backend)
    code = "import os\nprint(os.listdir())\nos.mkdir('a')\nopen('a/b', 'w')\nos.mkdir('c', 0)"
    assert [(r.stdout, r.exit_code) for r in map(sandbox.run, [code, code])] == [("[]\n", 0)] * 2
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("isolated", [True, False])
def test_listeners_are_out_of_reach(backend, isolated, open_folder):
    path, abstract = str(open_folder / "socket"), f"\0sapwood-{uuid.uuid4()}"
    with (
        socket.create_server(("127.0.0.1", 0)) as tcp,
        socket.socket(type=socket.SOCK_DGRAM) as udp,
        socket.create_server(path, family=socket.AF_UNIX),
        socket.create_server(abstract, family=socket.AF_UNIX),
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as datagrams,
    ):
        udp.bind(("127.0.0.1", 0))
        datagrams.bind(path + "2")
        for name in (path, path + "2"):
            Path(name).chmod(0o777)
        code = attempts(
            f"socket.socket().connect({tcp.getsockname()})",
            f"socket.socket(socket.AF_UNIX).connect({path!r})",
            f"socket.socket(socket.AF_UNIX).connect({abstract!r})",
            f"socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM).sendto(b'x', {path + '2'!r})",
            f"socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', {udp.getsockname()})",
        )
        result = Sandbox(backend=backend if isolated else "none").run(code)
        assert result.stdout.split()[:4] == ["refused" if isolated else "worked"] * 4
        try:
            arrived = udp.recv(1, socket.MSG_DONTWAIT)
        except BlockingIOError:
            arrived = b""
        assert arrived == (b"" if isolated else b"x")


def test_a_loop_with_a_child_ends_in_time_and_leaves_nothing(any_backend, mark):
    sandbox = Sandbox(backend=any_backend, seconds=1)
    start = time.monotonic()
    result = sandbox.run(with_child(mark, "print('begun')\nwhile True: pass"))
    assert time.monotonic() - start < 3
    assert (result.timed_out, result.stdout, result.exit_code) == (True, "begun\n", 137)
    assert not marked(mark)


def test_a_child_ends_with_the_code(any_backend, mark):
    result = Sandbox(backend=any_backend).run(with_child(mark, "print('done')"))
    assert (result.stdout, result.exit_code, result.timed_out) == ("done\n", 0, False)
    assert not marked(mark)


def test_closing_the_pipes_does_not_escape_the_clock(backend):
    code = "import os, time\nos.closerange(0, 3)\ntime.sleep(60)"
    assert Sandbox(backend=backend, seconds=0.3).run(code).timed_out


FORK_ALL = """
import os, time
count = 1
try:
    while count < 20:
        if not os.fork():
            time.sleep(5)
            os._exit(0)
        count += 1
except OSError:
    print(count)
"""


def test_limits(backend):
    sandbox = Sandbox(backend=backend, memory_mb=128, file_mb=1, processes=4, output_bytes=1000)
    memory = sandbox.run("print(len(bytearray(50_000_000)))\nbytearray(200_000_000)")
    assert memory.stdout == "50000000\n" and memory.stderr.endswith("MemoryError\n")
    files = attempts("open('a', 'wb').write(bytes(500_000))", "open('a', 'wb').write(bytes(2_000_000))")
    assert sandbox.run(files).stdout.split() == ["worked", "refused"]
    assert sandbox.run(FORK_ALL).stdout == "4\n"
    flood = sandbox.run("import sys\nprint('x' * 5_000_000)\nsys.stderr.write('y' * 5_000_000)")
    assert (flood.stdout, flood.stderr, flood.truncated, flood.exit_code) == ("x" * 1000, "y" * 1000, True, 0)
    raised = sandbox.run("import resource\nresource.setrlimit(resource.RLIMIT_AS, (-1, -1))")
    assert "not allowed" in raised.stderr


def test_jobs_queue_and_waiting_is_not_timed():
    sandbox = Sandbox(backend=usable("auto"), workers=2, seconds=0.8)
    code = "import time\nprint(time.time())\ntime.sleep(0.1)\nprint(time.time())"
    with ThreadPoolExecutor(20) as threads:
        results = list(threads.map(sandbox.run, [code] * 20))
    assert [result.exit_code for result in results] == [0] * 20
    spans = [[float(word) for word in result.stdout.split()] for result in results]
    assert max(sum(start <= moment < end for start, end in spans) for moment, _ in spans) == 2


def test_cancelling_kills_the_processes(any_backend, mark):
    async def scenario():
        sandbox = Sandbox(backend=any_backend, workers=1, seconds=60)
        running, queued = (asyncio.create_task(sandbox.run_async(with_child(mark))) for _ in range(2))
        assert await asyncio.to_thread(soon, lambda: marked(mark))
        queued.cancel()
        running.cancel()
        await asyncio.wait([running, queued], timeout=5)
        assert running.cancelled() and queued.cancelled() and not marked(mark)
        assert (await sandbox.run_async("print(1)")).stdout == "1\n"

    asyncio.run(scenario())


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL], ids=["INT", "KILL"])
def test_nothing_outlives_the_parent(any_backend, signal_number, mark, tmp_path):
    code = f"Sandbox(backend={any_backend!r}, seconds=60).run({with_child(mark)!r})"
    setup = "import signal; signal.signal(2, signal.default_int_handler); from sapwood.sandbox import Sandbox"
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", f"{setup}; {code}"], env=environment) as parent:
        try:
            assert soon(lambda: marked(mark), 30)
            family = psutil.Process(parent.pid).children(recursive=True)
            parent.send_signal(signal_number)
            parent.wait(5)
        finally:
            parent.kill()

    def alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    assert soon(lambda: not any(map(alive, family)))
    assert not list(tmp_path.iterdir())


def test_our_own_failure_is_an_exception(monkeypatch):
    sandbox = Sandbox(backend=usable("bubblewrap"))
    monkeypatch.setattr(backends, "bubblewrap", lambda _: ["/bin/sh", "-c", "echo out of order >&2; exit 1"])
    with pytest.raises(SandboxError, match="did not start: out of order"):
        sandbox.run("print(1)")


def test_auto_falls_back_to_landlock_and_never_to_none(monkeypatch):
    usable("landlock")
    monkeypatch.setattr(sandbox_module, "_probe", sandbox_module._probe.__wrapped__)
    monkeypatch.setattr(backends, "bubblewrap", lambda _: ["/no/such/bwrap"])
    assert Sandbox().backend == "landlock"
    monkeypatch.setattr(backends, "kept", lambda *_: ["/bin/false"])
    with pytest.raises(BadInput, match=r"(?s)apt install bubblewrap.*pip install sandlock"):
        Sandbox()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"second": 1}, "did you mean `seconds`"),
        ({"seconds": 0}, "seconds"),
        ({"backend": "none", "processes": 2}, "cannot be limited"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(BadInput, match=message):
        Sandbox(**options)


@pytest.mark.skipif(os.geteuid() != 0, reason="every other test already runs as an ordinary user")
def test_as_an_ordinary_user(backend, open_folder):
    """In a view of the machine where this interpreter is readable, wherever it is installed."""
    usable("bubblewrap")
    (open_folder / "secret").write_text("hidden")
    probes = attempts(f"open('{open_folder}/secret')", "open('mine', 'w')", "open('/mine', 'w')") + FORK_ALL
    script = (
        "import json, os; os.setgroups([]); os.setgid(65534); os.setuid(65534)\n"
        "from sapwood.sandbox import Sandbox\n"
        f"result = Sandbox(backend={backend!r}, processes=4).run({probes!r})\n"
        "print(json.dumps([result.stdout.split(), result.stderr]))"
    )
    view = [shutil.which("bwrap"), "--die-with-parent", "--cap-add", "ALL", "--dev-bind", "/dev", "/dev"]
    view += ["--bind", "/proc", "/proc", "--perms", "1777", "--tmpfs", "/tmp"]
    source = Path(sapwood.__file__).parents[1]
    for path in ("/usr", "/bin", "/lib", "/lib64", "/etc", sys.base_prefix, sys.prefix, source, open_folder):
        view += ["--dir", Path(path).parent, "--ro-bind-try", path, path]
    command = [*view, "--chdir", "/", sys.executable, "-c", script]
    environment = {"PATH": "/usr/bin:/bin", "PYTHONPATH": str(source)}
    run = subprocess.run(command, capture_output=True, text=True, timeout=60, env=environment)
    assert run.returncode == 0, run.stderr
    assert json.loads(run.stdout) == [["refused", "worked", "refused", "4"], ""]
