"""Starts `sapwood` in real processes, forked from one that has already imported torch."""

import contextlib
import gc
import json
import os
import re
import resource
import signal
import subprocess
import sys
import threading
from pathlib import Path

_FILE_EVENTS = {"open", "os.mkdir", "os.rename", "os.truncate", "shutil.rmtree"}


class Launcher:
    """One command at a time. Each may be given faults: see `_arrange`."""

    def __init__(self, log):
        self._log, self.pid = log, None
        self._parent = subprocess.Popen(
            [sys.executable, "-m", "support.launcher"],
            cwd=Path(__file__).parents[1],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def start(self, *words, **faults):
        order = {"words": list(map(str, words)), "log": str(self._log), "faults": faults}
        print(json.dumps(order), file=self._parent.stdin, flush=True)
        self.pid = int(self._parent.stdout.readline())

    def wait(self):
        """The exit status, or minus the signal that ended it."""
        status, self.pid = int(self._parent.stdout.readline()), None
        return status

    def run(self, *words, **faults):
        self.start(*words, **faults)
        return self.wait()

    @property
    def output(self):
        return self._log.read_text()

    def end_command(self):
        if self.pid:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)
            self.wait()

    def close(self):
        self.end_command()
        self._parent.communicate(timeout=20)


def _arrange(kills=(), largest_file=None, closed_pipe=False, frozen_seconds=None):
    """Each kill is a pattern, a count and a delay: SIGKILL comes that long after that use of such a file."""
    if largest_file:  # the kernel then cuts writes short and refuses them, as on a full disk
        resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, largest_file))
    if closed_pipe:  # as after `| head`
        reader, writer = os.pipe()
        os.close(reader)
        for descriptor in (1, 2):
            os.dup2(writer, descriptor)
    if frozen_seconds:
        sys.modules["sapwood.trainer.watchdog"].FROZEN_SECONDS = frozen_seconds
    seen = [0] * len(kills)

    def watch(event, arguments):
        for index, (pattern, count, delay) in enumerate(kills if event in _FILE_EVENTS else ()):
            if re.search(pattern, str(arguments[0])):
                seen[index] += 1
                if seen[index] == count and delay:
                    threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()
                elif seen[index] == count:
                    os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(watch)


def _serve():
    import torch._dynamo  # noqa: F401  (optimizers import it on first use)
    import transformers.models.llama.modeling_llama  # noqa: F401

    import sapwood.trainer.check
    import sapwood.trainer.runtime
    import sapwood.trainer.supervisor  # noqa: F401
    from sapwood.cli.main import main

    # Under `nohup` or in a shell's background, these would be inherited as ignored.
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    gc.freeze()
    while line := sys.stdin.readline():
        order = json.loads(line)
        if not (pid := os.fork()):
            log = os.open(order["log"], os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
            for target, source in enumerate((os.open(os.devnull, os.O_RDONLY), log, log)):
                os.dup2(source, target)
            _arrange(**order["faults"])
            sys.argv = ["sapwood", *order["words"]]
            return main()
        print(pid, flush=True)
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
    return os._exit(0)


if __name__ == "__main__":
    _serve()
