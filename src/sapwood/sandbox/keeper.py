"""Runs one command with no process namespace, and leaves nothing of it behind.

It serves the sandbox's back ends that have none, and the user's own agent, which is not confined at all.

This file is run as a script, outside the sandbox, and must not import sapwood. It kills the command when the
lifeline, a pipe from its parent, is written to or closed. The kernel closes it however the parent dies.
"""

# Importing pathlib would slow every start.
# ruff: noqa: PTH102, PTH106, PTH123, PTH208

import ctypes
import os
import select
import signal
import sys

_PR_SET_CHILD_SUBREAPER = 36
# Landlock guards the contents of files. These calls would change their metadata, or reach around it.
_DENIED = """
    fchmod fchmodat fchmodat2 fchown fchownat utimensat truncate setxattr lsetxattr fsetxattr
    removexattr lremovexattr fremovexattr setxattrat removexattrat file_setattr mq_open
    setpriority sched_setscheduler sched_setaffinity
"""
_DENIED_ON_X86 = " chmod chown lchown utime utimes futimesat"


def unconfined(lifeline: int, command: list[str]) -> list[str]:
    """Returns the command line that runs a trusted command under this script, in the working folder."""
    return [sys.executable, "-ISB", __file__, str(lifeline), "none", "", "0", "", "", *command]


def run_landlocked(command: list[str], folder: str, readable: list[str], processes: int) -> int:
    """Runs the command under Landlock, able to write only in `folder`, and returns its exit code."""
    import sandlock

    denied = _DENIED
    if os.uname().machine == "x86_64":
        denied += _DENIED_ON_X86
    code = sandlock.Sandbox(
        fs_readable=[*readable, "/dev/urandom", "/dev/zero"],
        fs_writable=[folder, "/dev/null"],
        cwd=folder,
        max_processes=processes,
        extra_deny_syscalls=denied.split(),
    ).run_interactive(command)
    return code if code >= 0 else -signal.SIGKILL  # sandlock does not say which signal it was.


def children() -> list[int]:
    """Returns the ids of this process's direct children."""
    pids: list[int] = []
    for thread in os.listdir("/proc/self/task"):
        try:
            with open(f"/proc/self/task/{thread}/children") as file:
                pids += map(int, file.read().split())
        except FileNotFoundError:  # The thread has ended.
            continue
    return pids


def kill_descendants() -> None:
    """Kills every process that descends from this one.

    As a subreaper, this process inherits all orphans, so a change of session or group does not hide one.
    """
    while True:
        for pid in children():
            os.kill(pid, signal.SIGKILL)
        try:
            os.wait()
        except ChildProcessError:
            return


def remove_folder(folder: str) -> None:
    try:
        os.rmdir(folder)
    except OSError:  # Unlike shutil, chmod and rm cope with any depth and with folders made unreadable.
        os.spawnlp(os.P_WAIT, "chmod", "chmod", "-R", "u+rwX", folder)
        os.spawnlp(os.P_WAIT, "rm", "rm", "-rf", folder)


def shell_status(code: int) -> int:
    """Returns an exit code as a shell reports it, where death by signal N is 128 + N."""
    return code if code >= 0 else 128 - code


def main() -> None:
    """Runs the command, in a new folder if a parent is given, cleans up, and exits with its status."""
    lifeline, backend, parent_folder, processes, readable, packages, *command = sys.argv[1:]
    sys.path += filter(None, packages.split(os.pathsep))
    linux = sys.platform == "linux"
    if linux and ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError("could not become a subreaper")
    folder = os.curdir
    if parent_folder:
        folder = f"{parent_folder}/sapwood-{os.urandom(8).hex()}"
        os.mkdir(folder, 0o700)
        os.environ.update(HOME=folder, TMPDIR=folder)
    # The runner holds the write end of this pipe, so the read end becomes ready when the runner exits.
    runner_ended, runner_alive = os.pipe()
    runner = os.fork()
    if runner == 0:
        os.close(int(lifeline))
        os.setpgid(0, 0)
        if backend == "landlock":
            code = run_landlocked(command, folder, readable.split(os.pathsep), int(processes))
        else:
            os.chdir(folder)
            code = os.spawnv(os.P_WAIT, command[0], command)
        os._exit(shell_status(code))
    os.close(runner_alive)
    os.close(0)
    poll = select.poll()  # `select` refuses the high descriptors of a parent with hundreds of episodes.
    for descriptor in (int(lifeline), runner_ended):
        poll.register(descriptor, select.POLLIN)
    if runner_ended not in dict(poll.poll()):
        os.kill(runner, signal.SIGKILL)
    code = os.waitstatus_to_exitcode(os.waitpid(runner, 0)[1])
    if linux:
        kill_descendants()
    else:
        os.spawnlp(os.P_WAIT, "sh", "sh", "-c", f"kill -s KILL -- -{runner} 2>/dev/null")
    if parent_folder:
        remove_folder(folder)
    os._exit(shell_status(code))


if __name__ == "__main__":
    main()
