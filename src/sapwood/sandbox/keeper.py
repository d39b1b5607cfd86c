"""Runs one command for the back ends that have no process namespace, and leaves nothing of it behind.

A script, outside the sandbox. It ends the command when its lifeline closes, which the kernel does
however the parent dies.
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


def run_landlocked(command: list[str], folder: str, readable: list[str], processes: int) -> int:
    import sandlock

    denied = _DENIED + _DENIED_ON_X86 * (os.uname().machine == "x86_64")
    code = sandlock.Sandbox(
        fs_readable=[*readable, "/dev/urandom", "/dev/zero"],
        fs_writable=[folder, "/dev/null"],
        cwd=folder,
        max_processes=processes,
        extra_deny_syscalls=denied.split(),
    ).run_interactive(command)
    return code if code >= 0 else -signal.SIGKILL  # sandlock does not say which signal it was


def children() -> list[int]:
    found: list[int] = []
    for thread in os.listdir("/proc/self/task"):
        try:
            with open(f"/proc/self/task/{thread}/children") as file:
                found += map(int, file.read().split())
        except FileNotFoundError:  # the thread has ended
            continue
    return found


def kill_descendants() -> None:
    """Orphans become our children, so a change of session or group does not hide a process."""
    while True:
        for pid in children():
            os.kill(pid, signal.SIGKILL)
        try:
            os.wait()
        except ChildProcessError:
            return


def remove(folder: str) -> None:
    try:
        os.rmdir(folder)
    except OSError:  # the tools, unlike shutil, cope with any depth and with folders made unreadable
        os.spawnlp(os.P_WAIT, "chmod", "chmod", "-R", "u+rwX", folder)
        os.spawnlp(os.P_WAIT, "rm", "rm", "-rf", folder)


def main() -> None:
    lifeline, backend, parent_folder, processes, readable, packages, *command = sys.argv[1:]
    sys.path += packages.split(os.pathsep)
    linux = sys.platform == "linux"
    if linux and ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError("could not become a subreaper")
    folder = f"{parent_folder}/sapwood-{os.urandom(8).hex()}"
    os.mkdir(folder, 0o700)
    os.environ.update(HOME=folder, TMPDIR=folder)
    ended, alive = os.pipe()
    if not (runner := os.fork()):
        os.close(int(lifeline))
        os.setpgid(0, 0)
        if backend == "landlock":
            code = run_landlocked(command, folder, readable.split(os.pathsep), int(processes))
        else:
            os.chdir(folder)
            code = os.spawnv(os.P_WAIT, command[0], command)
        os._exit(code if code >= 0 else 128 - code)
    os.close(alive)
    os.close(0)
    if ended not in select.select([int(lifeline), ended], [], [])[0]:
        os.kill(runner, signal.SIGKILL)
    code = os.waitstatus_to_exitcode(os.waitpid(runner, 0)[1])
    if linux:
        kill_descendants()
    else:
        os.spawnlp(os.P_WAIT, "sh", "sh", "-c", f"kill -s KILL -- -{runner} 2>/dev/null")
    remove(folder)
    os._exit(code if code >= 0 else 128 - code)


if __name__ == "__main__":
    main()
