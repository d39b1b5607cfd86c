"""The first program inside the sandbox: sets the limits, reports ready, and runs the code that it is sent.

It is passed to `python -c`. Start-up time is mostly imports, so it makes as few as it can.
"""

import builtins
import os
import resource
import sys


def finish_landlock() -> None:
    """Closes two gaps that sandlock leaves: root's capabilities, and the limits of other processes."""
    import ctypes
    import struct

    libc = ctypes.CDLL(None)
    # Root stays root, so that it can reach an interpreter in root's home.
    header, no_capabilities = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    if libc.capset(header, no_capabilities):
        raise OSError("could not drop capabilities")
    load, skip_unless, give, allow, refuse = 0x20, 0x15, 0x06, 0x7FFF0000, 0x00050001
    prlimit = {"x86_64": 302, "aarch64": 261, "riscv64": 261}[os.uname().machine]
    steps = [
        (load, 0, 0, 0),  # the number of the call
        (skip_unless, 0, 2, prlimit),
        (load, 0, 0, 16),  # its first argument: 0 means the caller itself
        (skip_unless, 0, 1, 0),
        (give, 0, 0, allow),
        (give, 0, 0, refuse),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    set_seccomp, with_filter = 22, ctypes.c_ulong(2)
    if libc.prctl(set_seccomp, with_filter, struct.pack("HP", len(steps), ctypes.addressof(code))):
        raise OSError("could not install the seccomp filter")


def confine(landlocked: int, uid: int, memory: int, file_size: int, processes: int) -> None:
    if landlocked:
        finish_landlock()
    if uid:  # root is exempt from the process limit
        os.setgroups([])
        os.setgid(uid)
        os.setuid(uid)
    limits = {resource.RLIMIT_CORE: 0, resource.RLIMIT_FSIZE: file_size, resource.RLIMIT_NOFILE: 256}
    if sys.platform == "linux":
        limits[resource.RLIMIT_AS] = memory
    if processes:
        limits[resource.RLIMIT_NPROC] = processes
    for kind, wanted in limits.items():
        hard = resource.getrlimit(kind)[1]
        value = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        resource.setrlimit(kind, (value, value))


def read(size: int) -> bytes:
    """Unbuffered, since what follows on stdin belongs to the code."""
    data = b""
    while len(data) < size:
        data += os.read(0, size - len(data)) or sys.exit("the parent has gone")
    return data


def main() -> None:
    confine(*map(int, sys.argv[1:6]))
    sys.path += sys.argv[6:]
    sys.argv = ["main.py"]
    vars(builtins).update(exit=sys.exit, quit=sys.exit)  # `site`, which defines them, is skipped
    os.write(1, b"\x06")
    source = read(int.from_bytes(read(8))).decode(errors="surrogatepass")
    module = sys.modules["__main__"] = type(sys)("__main__")
    try:
        exec(compile(source, "main.py", "exec"), vars(module))
    except Exception as error:
        import linecache
        import traceback

        linecache.cache["main.py"] = (len(source), None, source.splitlines(True), "main.py")
        traceback.print_exception(type(error), error, error.__traceback__ and error.__traceback__.tb_next)
        sys.exit(1)


if __name__ == "__main__":
    main()
