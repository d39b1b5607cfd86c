"""Talks to a vLLM server: the requests that it takes, and how to read its responses."""

from pathlib import Path

from sapwood.engines.base import Request
from sapwood.engines.servers import api
from sapwood.engines.servers.api import Segment, ServerApi
from sapwood.utils.http import HttpResponse

_MAX_STOP_STRINGS = 4
_ADAPTER = "sapwood"


def _read_segment(response: HttpResponse) -> Segment:
    choice = response.json()["choices"][0]
    if choice["finish_reason"] == "abort" and not choice["token_ids"]:
        return Segment([], [], {})
    logprobs = choice["logprobs"]
    first_candidates = (logprobs.get("top_logprobs") or [None])[0] or {}
    return Segment(
        choice["token_ids"],
        [api.read_logprob(value) for value in logprobs["token_logprobs"]],
        {
            int(name.removeprefix("token_id:")): api.read_logprob(value)
            for name, value in first_candidates.items()
        },
    )


class Vllm(ServerApi):
    """Samples through vLLM's `/v1/completions`, and updates weights through its development endpoints."""

    temperature_hint = "Start it with --logprobs-mode processed_logprobs"
    staleness_hint = " vLLM on a CPU never reloads a head that is tied to the embeddings; there, use [lora]."
    context_flag = "--max-model-len"
    _adapter: str | None = None  # The name under which it holds the policy's adapter.

    async def generate(self, phase: str, request: Request, candidates: int = 0) -> Segment:
        # No seed is sent, because the CPU build crashes on concurrent requests that have one.
        body = {
            "prompt": request.prompt.tolist(),
            "max_tokens": request.max_tokens,
            "temperature": request.temperature,
            **api.UNTRUNCATED,
            "watermarking": False,
            "logit_bias": self.logit_bias or None,
            "ignore_eos": True,  # This leaves only Sapwood's stop ids in force.
            "stop_token_ids": sorted(request.stop_ids),
            "stop": request.stop_strings[:_MAX_STOP_STRINGS],
            "skip_special_tokens": False,
            "logprobs": candidates,
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
            "cache_salt": self.cache_salt,
            **({"model": self._adapter} if self._adapter else {}),
        }
        return await self.connection.call(phase, "/v1/completions", body, _read_segment)

    async def pause(self) -> None:
        await self.connection.call(api.PAUSING, "/pause?mode=abort", {}, api.ignore)

    async def replace_weights(self, folder: Path) -> None:
        if (folder / "adapter_config.json").exists():
            await self._replace_adapter(folder)
        else:
            body = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
            await self.connection.call(api.LOADING, "/collective_rpc", body, api.ignore)
        await self.connection.call(api.CLEARING, "/reset_prefix_cache", {}, api.require_success)

    async def _replace_adapter(self, folder: Path) -> None:
        # With `load_inplace`, vLLM would read the folder again for later requests, and it is soon deleted.
        if self._adapter:
            body = {"lora_name": self._adapter}
            await self.connection.call(api.LOADING, "/v1/unload_lora_adapter", body, api.ignore)
        self._adapter = _ADAPTER
        body = {"lora_name": _ADAPTER, "lora_path": str(folder)}
        await self.connection.call(api.LOADING, "/v1/load_lora_adapter", body, api.ignore)

    async def sleep(self) -> None:
        """At level 1 it keeps its weights in the host's memory, and drops its cache."""
        await self.connection.call(api.SLEEPING, "/sleep?level=1", {}, api.ignore)
        await self._require_sleeping(api.SLEEPING, True)

    async def wake(self) -> None:
        await self.connection.call(api.WAKING, "/wake_up", {}, api.ignore)
        await self._require_sleeping(api.WAKING, False)

    async def _require_sleeping(self, phase: str, expected: bool) -> None:
        def check(response: HttpResponse) -> None:
            if response.json()["is_sleeping"] is not expected:
                raise ValueError

        await self.connection.call(phase, "/is_sleeping", None, check)

    async def resume(self, phase: str = api.RESUMING, seconds: float | None = None) -> None:
        await self.connection.call(phase, "/resume", {}, api.ignore, seconds)
