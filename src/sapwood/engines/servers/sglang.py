"""Talks to an SGLang server: the requests that it takes, and how to read its responses."""

import math
from pathlib import Path

from sapwood.engines.base import Request
from sapwood.engines.servers import api
from sapwood.engines.servers.api import Segment, ServerApi
from sapwood.utils.http import HttpResponse

_MAX_STOP_STRINGS = 32


def _read_segment(response: HttpResponse) -> Segment:
    answer = response.json()
    tokens = answer["output_ids"]
    meta_info = answer["meta_info"]
    if not tokens:
        return Segment([], [], {})
    # Each entry begins with a log-probability and a token id.
    entries = meta_info["output_token_logprobs"][: len(tokens)]
    logprobs = [api.read_logprob(entry[0]) for entry in entries]
    if meta_info["finish_reason"].get("matched") == "NaN happened":
        logprobs[-1] = math.nan  # The server has written a stop token there, which was never sampled.
    elif [entry[1] for entry in entries] != tokens:
        raise ValueError("the log-probabilities belong to other tokens")
    first_candidates = (meta_info.get("output_top_logprobs") or [None])[0] or []
    top_logprobs = {int(entry[1]): api.read_logprob(entry[0]) for entry in first_candidates}
    return Segment(tokens, logprobs, top_logprobs)


class Sglang(ServerApi):
    """Samples and updates weights through SGLang's native endpoints."""

    temperature_hint = "Start it without SGLANG_RETURN_ORIGINAL_LOGPROB"
    context_flag = "--context-length"
    reserved_tokens = 5

    async def generate(self, phase: str, request: Request, candidates: int = 0) -> Segment:
        sampling = {
            "max_new_tokens": request.max_tokens,
            "temperature": request.temperature,
            **api.UNTRUNCATED,
            "min_new_tokens": 0,
            "watermark": {"enabled": False},
            "logit_bias": self.logit_bias or None,
            "ignore_eos": False,  # With True, it would ignore Sapwood's stop ids too.
            "stop_token_ids": sorted(request.stop_ids),
            "stop": request.stop_strings[:_MAX_STOP_STRINGS],
            "skip_special_tokens": False,
            "sampling_seed": request.seed % 2**31,
        }
        body = {
            "input_ids": request.prompt.tolist(),
            "sampling_params": sampling,
            "return_logprob": True,
            "top_logprobs_num": candidates,
            "cache_salt": self.cache_salt,
        }
        return await self.connection.call(phase, "/generate", body, _read_segment)

    async def pause(self) -> None:
        await self.connection.call(api.PAUSING, "/pause_generation", {"mode": "abort"}, api.ignore)

    async def replace_weights(self, folder: Path) -> None:
        # The `success` in the response covers the flush of the cache as well.
        body = {"model_path": str(folder), "flush_cache": True}
        await self.connection.call(api.LOADING, "/update_weights_from_disk", body, api.require_success)

    async def resume(self, phase: str = api.RESUMING, seconds: float | None = None) -> None:
        await self.connection.call(phase, "/continue_generation", {}, api.ignore, seconds)
