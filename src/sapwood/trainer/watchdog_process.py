"""The program that `watchdog.py` starts. It imports nothing of Sapwood's, so that it starts quickly."""

import contextlib
import math
import os
import select
import signal
import sys

import psutil

# The watched process answers this signal by printing a traceback and ending, without the interpreter lock.
END_SIGNAL = signal.SIGVTALRM
_STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}
_POLL_SECONDS = 0.5
_END_SECONDS = 3.0


def marked_processes(variable: str, marker: str) -> list[psutil.Process]:
    """Returns the processes that were started with the marker in their environment."""
    found = []
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            if pid != os.getpid() and process.environ().get(variable) == marker:
                found.append(process)
    return found


def _cpu_seconds(run: psutil.Process) -> dict[int, float]:
    return {thread.id: thread.user_time + thread.system_time for thread in run.threads()}


def _watch(run: psutil.Process, beats: int, signals: int) -> None:
    """Returns once the run has died, or has been ended for being frozen."""
    timeout, margin = math.inf, math.inf
    cpu_at_last_beat = None
    is_asked_to_stop = False
    while os.getppid() == run.pid:
        readable = select.select([beats, signals], [], [], _POLL_SECONDS)[0]
        if signals in readable:
            is_asked_to_stop |= not _STOP_SIGNALS.isdisjoint(os.read(signals, 4096))
        if beats in readable:
            if not (lines := os.read(beats, 65536).splitlines()):
                return
            timeout, margin = map(float, lines[-1].split())
            cpu_at_last_beat, is_asked_to_stop = None, False
        elif cpu_at_last_beat is None:
            cpu_at_last_beat = _cpu_seconds(run)
        else:
            # CPU time is counted, and not the clock's, so that a run may be suspended or wait for a disk.
            used = {
                thread: cpu - cpu_at_last_beat.get(thread, 0) for thread, cpu in _cpu_seconds(run).items()
            }
            busiest = max(used, key=used.__getitem__)
            if used[busiest] > (margin / 2 if is_asked_to_stop else timeout + margin):
                _end(run, busiest, used[busiest])
                return


def _end(run: psutil.Process, thread: int, seconds: float) -> None:
    message = (
        f"\nfailed: code has kept Python's interpreter lock for {seconds:.0f} s, as a regular expression "
        "that backtracks does, so no timeout can stop it. The run is ended. Its last checkpoint is whole, "
        "and the same command resumes from there. This is where it was stuck:\n"
    )
    with contextlib.suppress(OSError):
        os.write(2, message.encode())
    os.kill(thread if sys.platform == "linux" else run.pid, END_SIGNAL)
    for _ in range(int(_END_SECONDS / 0.1)):
        if os.getppid() != run.pid:
            return
        select.select([], [], [], 0.1)
    run.kill()


def main(pid: str, beats: str, signals: str, variable: str, marker: str) -> None:
    with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError):
        _watch(psutil.Process(int(pid)), int(beats), int(signals))
    orphans = marked_processes(variable, marker)
    for process in orphans:
        with contextlib.suppress(psutil.Error):
            process.terminate()
    for process in psutil.wait_procs(orphans, timeout=_END_SECONDS)[1]:
        with contextlib.suppress(psutil.Error):
            process.kill()


if __name__ == "__main__":
    main(*sys.argv[1:])
