"""The sampler that asks a vLLM or SGLang server, and keeps that server's weights equal to the learner's."""

import asyncio
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from sapwood.engines.base import Generation, Request
from sapwood.engines.servers.api import CONNECTING, Api
from sapwood.engines.servers.config import EngineConfig
from sapwood.engines.servers.connection import Connection
from sapwood.engines.servers.handover import exported
from sapwood.engines.servers.probe import Probe
from sapwood.engines.servers.sglang import Sglang
from sapwood.engines.servers.traffic import Traffic
from sapwood.engines.servers.vllm import Vllm
from sapwood.errors import BadInput
from sapwood.models.files import ModelFiles
from sapwood.protocols import Learner, Metrics
from sapwood.utils.background import BackgroundLoop

_APIS: dict[str, type[Api]] = {"vllm": Vllm, "sglang": Sglang}


async def _greet(api: Api, needed: int | None) -> int:
    """Finds a server that was started wrongly before any weights are written. Gives its context."""
    context = await api.context()
    await api.resume(CONNECTING)  # it needs the same rights as an update
    if needed is not None and needed > context:
        raise BadInput(
            f"rollout.context: episodes may reach {needed} tokens, but the server at "
            f"{api.connection.config.url} takes only {context}. Set rollout.context = {context}, "
            f"or start the server with a larger {api.context_flag}"
        )
    return context


class ServerSampler:
    """Making one sends the learner's weights and tests them, since the server may hold anything."""

    forward_passes = 0  # a server does not tell

    def __init__(
        self,
        config: EngineConfig,
        files: ModelFiles,
        learner: Learner,
        out: Path,
        temperature: float,
        gap_tolerance: float,
        context: int | None = None,
    ) -> None:
        """`context` is the most tokens that a prompt and its reply will have."""
        self._learner, self._out = learner, out
        head = files.config.get_text_config().vocab_size
        vocabulary = min(max(files.tokenizer.get_vocab().values()) + 1, head)
        api = _APIS[config.name](Connection(config), range(vocabulary, head))
        self._traffic = Traffic(api, files.tokenizer.decode, vocabulary)
        # An event loop of its own: `load` is called from outside the run's, which a tool may be blocking.
        self._events = BackgroundLoop()
        self._closed = False
        try:
            room = min(files.context, self._events.run(_greet(api, context)))
            self._probe = Probe(api, files.tokenizer, vocabulary, room, temperature, gap_tolerance)
            self._send_weights()
            if temperature != 1:
                self._events.run(self._probe.require_temperature())
            self._verify()
            self._events.run(self._traffic.release(0))
        except BaseException:
            self.close()
            raise

    def submit(self, requests: Sequence[Request], fresh: bool = False) -> list["asyncio.Future[Generation]"]:
        """`fresh` is not offered: a server's batches form by chance, so its rounding never repeats."""
        return [asyncio.wrap_future(self._events.start(self._traffic.answer(one))) for one in requests]

    def load(self, weights: Mapping[str, Any], version: int) -> Metrics:
        """`weights` only says whether anything changed: a server needs the whole model, merged."""
        gap = None
        if weights:
            self._send_weights()
            gap = self._verify()
        else:
            self._events.run(self._probe.require_unchanged())
        return {"probe_gap": gap, **self._events.run(self._traffic.release(version))}

    def _send_weights(self) -> None:
        with exported(self._learner, self._out) as folder:  # sampling goes on meanwhile
            self._events.run(self._traffic.hold())
            self._events.run(self._probe.require_unchanged())  # now it need not queue behind replies
            self._events.run(self._traffic.replace_weights(folder))

    def _verify(self) -> float:
        return self._probe.verify(self._events.run(self._probe.ask()), self._learner)

    def close(self) -> None:
        """A server drops a request whose connection has closed."""
        if not self._closed:
            self._closed = True
            self._events.cancel_all()
            self._events.run(self._traffic.close())
            self._events.close()
