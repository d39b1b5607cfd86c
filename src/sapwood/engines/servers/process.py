"""Runs an inference server as a child process, which ends with the run even if that is killed."""

import contextlib
import os
import re
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence

import httpx

from sapwood.errors import RunFailed
from sapwood.sandbox import keeper
from sapwood.utils.run_marker import RUN_MARKER
from sapwood.utils.text import redact

_POLL_SECONDS = 0.2
_PROGRESS_SECONDS = 15.0
_END_SECONDS = 30.0
_LOG_BYTES = 1 << 16
_LAST_LINES = 8
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_ERROR = re.compile(r"\w+(Error|Exception): |error: ")


class ServerProcess:
    def __init__(self, name: str, command: Sequence[str], variables: Mapping[str, str], secret: str) -> None:
        self._name, self._secret = name, secret
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115  `close` closes it.
        keeper_end, self._lifeline = os.pipe()
        # The keeper ends the server when this process dies, so the watchdog must leave the keeper alone.
        environment = {key: value for key, value in os.environ.items() if key != RUN_MARKER} | dict(variables)
        try:
            self._child = subprocess.Popen(
                keeper.unconfined(keeper_end, list(command)),
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=subprocess.STDOUT,
                pass_fds=(keeper_end,),
                env=environment,
                start_new_session=True,  # After Ctrl-C it must still answer, until the checkpoint is saved.
            )
        finally:
            os.close(keeper_end)

    def wait_until_ready(self, url: str, seconds: float, say: Callable[[str], None]) -> None:
        """Shows the log's latest line now and then. Raises RunFailed if the server ends or is too slow."""
        started = reported = time.monotonic()
        with httpx.Client(trust_env=False, verify=False, timeout=5) as client:
            while (now := time.monotonic()) < started + seconds:
                if self._child.poll() is not None:
                    raise RunFailed(f"the {self._name} server did not start. {self.diagnosis()}")
                with contextlib.suppress(httpx.TransportError):
                    if client.get(f"{url}/health").is_success:
                        say(f"The {self._name} server is ready, after {now - started:.0f} s.")
                        return
                if now > reported + _PROGRESS_SECONDS:
                    reported = now
                    say(f"Starting {self._name}, {now - started:.0f} s: {''.join(self._lines()[-1:]):.160}")
                time.sleep(_POLL_SECONDS)
        raise RunFailed(
            f"the {self._name} server was not ready within {seconds:g} s (engine.timeout). {self.diagnosis()}"
        )

    def diagnosis(self) -> str:
        """Returns whether the server has ended, with the errors in its log or else its last lines."""
        lines = self._lines()
        # The cause is usually in a worker's traceback, far above the last lines.
        shown = list(dict.fromkeys(line for line in lines if _ERROR.search(line)))[:_LAST_LINES]
        status = "" if self._child.poll() is None else f"It ended with status {self._child.returncode}. "
        excerpt = "".join(f"\n  {line:.600}" for line in shown or lines[-_LAST_LINES:])
        return f"{status}Its log says:{excerpt}" if excerpt else f"{status}Its log is empty."

    def _lines(self) -> list[str]:
        descriptor = self._log.fileno()
        content = os.pread(descriptor, _LOG_BYTES, max(0, os.fstat(descriptor).st_size - _LOG_BYTES))
        text = redact(_COLOUR.sub("", content.decode(errors="replace")).replace(self._secret, "***"))
        return [line.strip() for line in text.splitlines() if line.strip()]

    def close(self) -> None:
        with contextlib.suppress(BrokenPipeError):
            os.write(self._lifeline, b"\0")
        os.close(self._lifeline)
        try:
            self._child.wait(_END_SECONDS)
        finally:
            self._log.close()
