"""The built-in `python` tool, which runs model-written code in the sandbox."""

from collections.abc import Awaitable, Callable

from sapwood.envs.base import has_deadline
from sapwood.sandbox import Sandbox

_ERROR_LINES = 3


def python_tool(sandbox: Sandbox) -> Callable[[str], Awaitable[str]]:
    """Returns the `python` tool for this sandbox. The tool's docstring is part of the model's prompt."""

    @has_deadline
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
            error_lines = result.stderr.rstrip().splitlines()[-_ERROR_LINES:]
            lines += error_lines or [f"Error: exit {result.exit_code}"]
        if result.truncated:
            lines.append("(the output was cut)")
        return "\n".join(filter(None, lines)) or "(nothing was printed)"

    return python
