"""The `python` tool, which runs in the sandbox."""

from collections.abc import Awaitable, Callable

from sapwood.sandbox import Sandbox

_ERROR_LINES = 3


def python_tool(sandbox: Sandbox) -> Callable[[str], Awaitable[str]]:
    async def python(code: str) -> str:
        """Runs Python code and returns what it prints.

        Args:
            code: The program. Nothing is kept from one call to the next.
        """
        result = await sandbox.run_async(code)
        lines = [result.stdout.rstrip()]
        if result.timed_out:
            lines.append(f"Error: stopped after {sandbox.config.seconds:g} s")
        elif result.exit_code:
            lines += result.stderr.rstrip().splitlines()[-_ERROR_LINES:] or [
                f"Error: exit {result.exit_code}"
            ]
        if result.truncated:
            lines.append("(the output was cut)")
        return "\n".join(filter(None, lines)) or "(nothing was printed)"

    python.has_deadline = True  # type: ignore[attr-defined]  # its wait in the sandbox's queue must not count
    return python
