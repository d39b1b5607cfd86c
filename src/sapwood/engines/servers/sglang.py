"""SGLang's requests and answers."""

import math
from pathlib import Path

import httpx

from sapwood.engines.base import Request
from sapwood.engines.servers import api
from sapwood.engines.servers.api import Api, Piece

_MOST_STOP_STRINGS = 32


def _read(response: httpx.Response) -> Piece:
    answer = response.json()
    tokens, about = answer["output_ids"], answer["meta_info"]
    if not tokens:
        return Piece([], [], {})
    scored = about["output_token_logprobs"][: len(tokens)]
    logprobs = [api.number(entry[0]) for entry in scored]
    if about["finish_reason"].get("matched") == "NaN happened":
        logprobs[-1] = math.nan  # it has written a stop token there, which was never sampled
    elif [entry[1] for entry in scored] != tokens:
        raise ValueError("the log-probabilities belong to other tokens")
    first = (about.get("output_top_logprobs") or [None])[0] or []
    return Piece(tokens, logprobs, {int(entry[1]): api.number(entry[0]) for entry in first})


class Sglang(Api):
    after_temperature = "Start it without SGLANG_RETURN_ORIGINAL_LOGPROB"
    context_flag = "--context-length"
    reserved_tokens = 5

    async def generate(self, phase: str, request: Request, candidates: int = 0) -> Piece:
        sampling = {
            "max_new_tokens": request.max_tokens,
            "temperature": request.temperature,
            **api.UNTRUNCATED,
            "min_new_tokens": 0,
            "watermark": {"enabled": False},
            "logit_bias": self.logit_bias or None,
            "ignore_eos": False,  # or it would ignore our stop ids too
            "stop_token_ids": sorted(request.stop_ids),
            "stop": request.stop_strings[:_MOST_STOP_STRINGS],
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
        return await self.connection.call(phase, "/generate", body, _read)

    async def pause(self) -> None:
        await self.connection.call(api.PAUSING, "/pause_generation", {"mode": "abort"}, api.ignore)

    async def replace_weights(self, folder: Path) -> None:
        # `success` covers the flush as well.
        body = {"model_path": str(folder), "flush_cache": True}
        await self.connection.call(api.LOADING, "/update_weights_from_disk", body, api.require_success)

    async def resume(self, phase: str = api.RESUMING, seconds: float | None = None) -> None:
        await self.connection.call(phase, "/continue_generation", {}, api.ignore, seconds)
