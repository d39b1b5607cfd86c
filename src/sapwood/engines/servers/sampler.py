"""The sampler that asks a vLLM or SGLang server, and keeps that server's weights equal to the learner's."""

import asyncio
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from sapwood.engines.base import Generation, Request
from sapwood.engines.servers.api import CONNECTING, ServerApi
from sapwood.engines.servers.config import EngineConfig
from sapwood.engines.servers.connection import Connection
from sapwood.engines.servers.handover import exported
from sapwood.engines.servers.managed import ManagedServer
from sapwood.engines.servers.probe import Probe
from sapwood.engines.servers.sglang import Sglang
from sapwood.engines.servers.traffic import RequestScheduler
from sapwood.engines.servers.vllm import Vllm
from sapwood.errors import BadInput
from sapwood.models.files import ModelFiles
from sapwood.protocols import Learner, Metrics
from sapwood.utils.background import BackgroundLoop

_APIS: dict[str, type[ServerApi]] = {"vllm": Vllm, "sglang": Sglang}


async def _check_server(api: ServerApi, needed_context: int | None) -> int:
    """Returns the server's context length, and refuses a wrongly started server before any update."""
    context = await api.context()
    await api.resume(CONNECTING)  # Resuming needs the same rights as an update.
    if needed_context is not None and needed_context > context:
        raise BadInput(
            f"rollout.context: episodes may reach {needed_context} tokens, but the server at "
            f"{api.connection.config.url} takes only {context}. Set rollout.context = {context}, "
            f"or start the server with a larger {api.context_flag}"
        )
    return context


class ServerSampler:
    """Samples completions on an inference server.

    The server may hold any weights at first, so the constructor sends it the learner's and tests them.
    `context` is the most tokens that a prompt and its completion will have together.
    """

    forward_passes = 0  # A server does not report them.

    def __init__(
        self,
        config: EngineConfig,
        files: ModelFiles,
        learner: Learner,
        out: Path,
        temperature: float,
        gap_tolerance: float,
        context: int | None = None,
        managed: ManagedServer | None = None,
    ) -> None:
        self._adapter_only = bool(managed and managed.takes_adapter)
        self._in_bfloat16 = bool(managed and managed.is_bfloat16)
        self._bytes_sent = 0
        self._learner = learner
        self._out = out
        head_size = files.config.get_text_config().vocab_size
        vocabulary = min(max(files.tokenizer.get_vocab().values()) + 1, head_size)
        if managed:
            started = config.model_copy(update={"url": managed.url})
            connection = Connection(started, managed.key, managed.process.diagnosis)
        else:
            connection = Connection(config)
        self._api = api = _APIS[config.name](connection, range(vocabulary, head_size))
        self._scheduler = RequestScheduler(api, files.tokenizer.decode, vocabulary)
        # This needs a separate event loop, because a tool may be blocking the run's when `load` is called.
        self._events = BackgroundLoop()
        self._closed = False
        try:
            usable_context = min(files.context, self._events.run(_check_server(api, context)))
            self._probe = Probe(api, files.tokenizer, vocabulary, usable_context, temperature, gap_tolerance)
            self._send_weights()
            if temperature != 1:
                self._events.run(self._probe.require_temperature())
            self._verify()
            self._events.run(self._scheduler.release(0))
        except BaseException:
            self.close()
            raise

    def submit(self, requests: Sequence[Request], fresh: bool = False) -> list["asyncio.Future[Generation]"]:
        """Starts the requests, and returns a future for each.

        `fresh` is ignored: a server's batches form by chance, so its rounding cannot be made to repeat.
        """
        futures = [self._events.start(self._scheduler.complete(request)) for request in requests]
        return [asyncio.wrap_future(future) for future in futures]

    def load(self, weights: Mapping[str, Any], version: int) -> Metrics:
        """Brings the server up to the learner's weights, and returns the metrics of that update.

        Only the emptiness of `weights` is used, as a sign that nothing changed. A server reads them from
        files, which the learner exports.
        """
        gap, self._bytes_sent = None, 0
        if weights:
            self._send_weights()
            gap = self._verify()
        else:
            self._events.run(self._probe.require_unchanged())
        counts = self._events.run(self._scheduler.release(version))
        return {"probe_gap": gap, "bytes_sent": self._bytes_sent, **counts}

    @contextmanager
    def asleep(self) -> Iterator[None]:
        """Leaves the GPU to the learner within the block. No request may be running."""
        self._events.run(self._api.sleep())
        yield
        torch.cuda.empty_cache()  # Otherwise torch would keep the update's memory from the server.
        self._events.run(self._api.wake())

    def _send_weights(self) -> None:
        # Sampling goes on during the export.
        with exported(self._learner, self._out, self._adapter_only, self._in_bfloat16) as folder:
            self._bytes_sent = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
            self._events.run(self._scheduler.hold())
            self._events.run(self._probe.require_unchanged())  # Now it need not queue behind rollouts.
            self._events.run(self._scheduler.replace_weights(folder))

    def _verify(self) -> float:
        return self._probe.verify(self._events.run(self._probe.score_on_server()), self._learner)

    def close(self) -> None:
        """Cancels all requests. The server drops each one when its connection closes."""
        if not self._closed:
            self._closed = True
            self._events.cancel_all()
            self._events.run(self._scheduler.close())
            self._events.close()
