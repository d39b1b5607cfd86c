"""The first program inside the sandbox: sets the limits, reports ready, and runs the code that it is sent.

Its source is passed to `python -c`, so it cannot import sapwood. Start-up time is mostly imports, so it makes
as few as it can.
"""

import builtins
import os
import resource
import sys


def finish_landlock() -> None:
    """Closes two gaps that sandlock leaves: drops root's capabilities, and guards other processes' limits."""
    import ctypes
    import struct

    libc = ctypes.CDLL(None)
    # Root stays root, so that it can reach an interpreter in root's home.
    capability_version_3 = 0x20080522
    header = (ctypes.c_uint32 * 2)(capability_version_3, 0)
    no_capabilities = (ctypes.c_uint32 * 6)()
    if libc.capset(header, no_capabilities):
        raise OSError("could not drop capabilities")

    # This seccomp filter refuses prlimit on any process but the caller. Each BPF instruction is an opcode,
    # how many instructions to skip if a test is true, how many if it is false, and an operand.
    bpf_load, bpf_jump_if_equal, bpf_return = 0x20, 0x15, 0x06
    allow, refuse = 0x7FFF0000, 0x00050001
    prlimit = {"x86_64": 302, "aarch64": 261, "riscv64": 261}[os.uname().machine]
    instructions = [
        (bpf_load, 0, 0, 0),  # Load the number of the system call.
        (bpf_jump_if_equal, 0, 2, prlimit),
        (bpf_load, 0, 0, 16),  # Load its first argument, where 0 means the caller itself.
        (bpf_jump_if_equal, 0, 1, 0),
        (bpf_return, 0, 0, allow),
        (bpf_return, 0, 0, refuse),
    ]
    program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *fields) for fields in instructions))
    set_seccomp = 22
    filter_mode = ctypes.c_ulong(2)
    if libc.prctl(set_seccomp, filter_mode, struct.pack("HP", len(instructions), ctypes.addressof(program))):
        raise OSError("could not install the seccomp filter")


def confine(landlocked: int, uid: int, memory: int, file_size: int, processes: int) -> None:
    """Drops privileges and sets the resource limits. A `uid` or `processes` of 0 is not applied."""
    if landlocked:
        finish_landlock()
    if uid:  # Root is exempt from the process limit.
        os.setgroups([])
        os.setgid(uid)
        os.setuid(uid)
    limits = {resource.RLIMIT_CORE: 0, resource.RLIMIT_FSIZE: file_size, resource.RLIMIT_NOFILE: 256}
    if sys.platform == "linux":
        limits[resource.RLIMIT_AS] = memory
    if processes:
        limits[resource.RLIMIT_NPROC] = processes
    for limit, wanted in limits.items():
        hard = resource.getrlimit(limit)[1]
        value = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        resource.setrlimit(limit, (value, value))


def read(size: int) -> bytes:
    """Reads exactly `size` bytes from stdin. It does not buffer, since what follows belongs to the code."""
    data = b""
    while len(data) < size:
        chunk = os.read(0, size - len(data))
        if not chunk:
            sys.exit("the parent has gone")
        data += chunk
    return data


def main() -> None:
    """Confines this process, then runs the source that arrives on stdin as if it were `main.py`."""
    confine(*map(int, sys.argv[1:6]))
    sys.path += sys.argv[6:]
    sys.argv = ["main.py"]
    vars(builtins).update(exit=sys.exit, quit=sys.exit)  # The `site` module, which defines them, is skipped.
    os.write(1, b"\x06")  # This byte signals to the parent that the limits are in force.
    source_size = int.from_bytes(read(8))
    source = read(source_size).decode(errors="surrogatepass")
    module = type(sys)("__main__")
    sys.modules["__main__"] = module
    try:
        exec(compile(source, "main.py", "exec"), vars(module))
    except Exception as error:
        import linecache
        import traceback

        # The traceback should show the code's own lines, and not this function's frame.
        linecache.cache["main.py"] = (len(source), None, source.splitlines(True), "main.py")
        traceback.print_exception(type(error), error, error.__traceback__ and error.__traceback__.tb_next)
        sys.exit(1)


if __name__ == "__main__":
    main()
