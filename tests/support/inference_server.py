"""A loopback stand-in for vLLM 0.35 and SGLang 1.0, which runs a real tiny model behind a real prefix cache.

Fields, defaults, limits and status codes follow each server's published source. Faults are switched on by
name in `faults`:

    raw_logprobs   log-probabilities come from before temperature and bias (vLLM's default)
    ignore_update  a reload reports success and changes nothing
    half_update    a reload skips the last layer
    keep_cache     a reset reports success and clears nothing, and salts are ignored
    refuse_reset   the cache cannot be cleared, and the server says so
    blind          the weights' folder is not visible
    ignore_bias    as for ids beyond the most that one request may bias
    nan            the model's output is not a number
    never_sleeps   a request to sleep succeeds and frees nothing
    wakes_blank    its weights are lost while it sleeps
    no_control     started without vLLM's development mode, or without SGLang's admin key
"""

import contextlib
import copy
import json
import select
import socket
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import MappingProxyType
from urllib.parse import urlsplit

import peft
import torch
import transformers
from safetensors.torch import load_file

from support import tiny

BLOCK = 16
KEY_ENV, KEY = "SAPWOOD_TEST_SERVER_KEY", "right-secret"
# As a model's generation_config.json or the server's flags may set them.
DEFAULTS = {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "min_p": 0.05, "repetition_penalty": 1.3}
SGLANG_FIELDS = {
    *DEFAULTS,
    *("max_new_tokens", "min_new_tokens", "stop", "stop_token_ids", "frequency_penalty", "presence_penalty"),
    *("ignore_eos", "skip_special_tokens", "no_stop_trim", "logit_bias", "sampling_seed", "watermark"),
}


class Refusal(Exception):
    def __init__(self, status, body):
        self.status, self.body = status, body


class HungUp(Exception):
    pass


@dataclass(eq=False)
class Job:
    prompt: list
    limit: int
    settings: dict
    stop_ids: set
    candidates: int
    salt: str | None
    seed: int | None = None
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    tops: list = field(default_factory=list)
    finish: str | None = None


class Server:
    def __init__(self, folder, *faults, context=1024, dtype=torch.float32, port=0, key=KEY):
        self.model = tiny.plain_model(folder).to(dtype)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.faults, self.context, self.key = set(faults), context, key
        self.hold_at = None  # replies wait once they have this many tokens
        self.abort_at = None  # replies are aborted once they have this many tokens
        self.before = lambda path, body: None  # called as each request arrives
        self.stalled = set()  # paths that never answer
        self.paused = self.broken = self.closed = False
        self.running, self.cache, self.loaded = set(), {}, []
        self.cache_hits = self.most_running = self.hang_ups = self.overtaken = 0
        self.replies = 0  # that are over, probes aside
        self.paths = []
        self.state = threading.Condition()
        self._random = torch.Generator().manual_seed(0)
        self._http = _Listener(("127.0.0.1", port), _Handler)
        self._http.owner = self
        self.url = f"http://127.0.0.1:{self._http.server_address[1]}"
        self.engine = {"name": self.name, "url": self.url, "key_env": KEY_ENV}
        threading.Thread(target=self._http.serve_forever, args=(0.005,), daemon=True).start()

    def close(self):
        """As if it were killed: open requests get no answer."""
        if not self.closed:
            self.closed = True
            self._http.shutdown()
            self._http.server_close()

    def wait_until(self, condition):
        with self.state:
            for _ in range(2000):
                if condition():
                    return
                self.state.wait(0.005)
        raise AssertionError("the server never got there")

    def handle(self, path, body, authorization, connection):
        self.paths.append(path)
        self.before(path, body)
        if path == "/health":
            return b""
        if self.guards(path) and authorization != f"Bearer {self.key}":
            raise Refusal(401, {"error": f"Unauthorized: {authorization}"})
        with self.state:
            self._wait(lambda: path not in self.stalled, connection)
        if path == "/v1/models":
            return {"data": [{"id": "tiny", "max_model_len": self.context}]}
        if path not in self.routes:
            raise Refusal(404, {"detail": "Not Found"})
        return getattr(self, self.routes[path])(body, connection)

    def _wait(self, condition, connection):
        while True:
            gone = select.select([connection], [], [], 0)[0] and not connection.recv(1, socket.MSG_PEEK)
            if gone or self.closed:
                self.hang_ups += 1
                raise HungUp
            if condition():
                return
            self.state.wait(0.01)

    def pause(self, *_):
        with self.state:
            self.paused = True
            for job in self.running:
                job.finish = "abort"
            self.running.clear()
            self.state.notify_all()
        return {"status": "paused"}

    def resume(self, *_):
        with self.state:
            self.paused = False
            self.state.notify_all()
        return {"status": "resumed"}

    def load(self, folder):
        files = [] if "blind" in self.faults else list(Path(folder).glob("*.safetensors"))
        if not files:
            raise RuntimeError(f"Cannot find any model weights with `{folder}`")
        self.loaded.append({"folder": Path(folder), "mode": files[0].stat().st_mode, "paused": self.paused})
        weights = {name: value for file in files for name, value in load_file(file).items()}
        if "half_update" in self.faults:
            weights = {name: value for name, value in weights.items() if "layers.1." not in name}
        if "ignore_update" not in self.faults:
            with self.state:
                self.model.load_state_dict(weights, strict=False)

    def clear_cache(self):
        with self.state:
            if self.running or "refuse_reset" in self.faults:
                return False
            if "keep_cache" not in self.faults:
                self.cache.clear()
        return True

    @torch.no_grad()
    def run(self, job, connection):
        if len(job.prompt) + job.limit > self.context:
            raise Refusal(400, {"error": {"message": f"the maximum context length is {self.context}"}})
        random = self._random if job.seed is None else torch.Generator().manual_seed(job.seed)
        with self.state:
            self.overtaken += self.paused
            self.admit(connection)
            self.running.add(job)
            self.most_running = max(self.most_running, len(self.running))
            past, unseen = self._prefix(job)
        try:
            while True:
                with self.state:
                    self._wait(lambda: job.finish or not self._holds(job), connection)
                    if len(job.tokens) == self.abort_at:
                        job.finish = "abort"
                    if job.finish:
                        return job
                    logits = self._forward(job, unseen, past)
                    self._choose(job, logits, random)
                    unseen = job.tokens[-1:]
        finally:
            with self.state:
                self.running.discard(job)
                self.replies += not job.candidates

    def _holds(self, job):
        return len(job.tokens) == self.hold_at and not job.candidates  # a probe is never held

    def _forward(self, job, tokens, past):
        # The cache is the fourth argument, whose name differs between releases of transformers.
        model = self.adapters[job.settings["model"]] if job.settings.get("model") else self.model
        return model(torch.tensor([tokens]), None, None, past).logits[0, -1].float()

    def _prefix(self, job):
        whole = (len(job.prompt) - 1) // BLOCK * BLOCK
        key = (None if "keep_cache" in self.faults else job.salt, *job.prompt[:whole])
        self.cache_hits += bool(whole and key in self.cache)
        if key not in self.cache:
            self.cache[key] = transformers.DynamicCache()
            if whole:
                self._forward(job, job.prompt[:whole], self.cache[key])
        return copy.deepcopy(self.cache[key]), job.prompt[whole:]

    def _choose(self, job, raw, random):
        settings = DEFAULTS | {name: value for name, value in job.settings.items() if value is not None}
        logits = raw.clone()
        for token, bias in ({} if "ignore_bias" in self.faults else settings.get("logit_bias", {})).items():
            logits[int(token)] += bias
        seen, penalty = [*{*job.prompt, *job.tokens}], settings["repetition_penalty"]
        logits[seen] = torch.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
        if settings["temperature"]:
            logits = _truncated(logits / settings["temperature"], settings)
            token = int(torch.multinomial(logits.softmax(-1), 1, generator=random))
        else:
            token = int(logits.argmax())
        logprobs = (raw if "raw_logprobs" in self.faults else logits).log_softmax(-1)
        best = logprobs.topk(job.candidates)
        job.tokens.append(token)
        job.logprobs.append(float(logprobs[token]))
        job.tops.append(dict(zip(best.indices.tolist(), best.values.tolist(), strict=True)))
        text = self.tokenizer.decode(job.tokens, settings.get("skip_special_tokens", True))
        if token in job.stop_ids or any(string in text for string in settings.get("stop", ())):
            job.finish = "stop"
        elif len(job.tokens) == job.limit:
            job.finish = "length"


def _truncated(logits, settings):
    probabilities, order = logits.softmax(-1).sort(descending=True)
    dropped = probabilities < settings["min_p"] * probabilities[0]
    if settings["top_p"] < 1:
        dropped |= probabilities.cumsum(0) - probabilities >= settings["top_p"]
    if settings["top_k"] > 0:
        dropped[settings["top_k"] :] = True
    return logits.index_fill(0, order[dropped], -torch.inf)


class Vllm(Server):
    name = "vllm"
    GENERATE, PAUSE, LOAD, RESUME = "/v1/completions", "/pause", "/collective_rpc", "/resume"
    RESET = "/reset_prefix_cache"
    max_lora_rank = 0  # without --enable-lora
    sleeping = False
    adapters = MappingProxyType({})

    @property
    def routes(self):
        control = {self.PAUSE: "pause", self.LOAD: "call", self.RESUME: "resume", self.RESET: "reset"}
        control |= {"/sleep": "sleep", "/wake_up": "wake_up", "/is_sleeping": "is_sleeping"}
        adapters = {"/v1/load_lora_adapter": "load_adapter", "/v1/unload_lora_adapter": "unload_adapter"}
        routes = {self.GENERATE: "generate"} | (adapters if self.max_lora_rank else {})
        return routes | ({} if "no_control" in self.faults else control)

    def sleep(self, *_):
        self.pause()
        if "never_sleeps" not in self.faults:
            self.cache.clear()
            self.sleeping = True
        return {"status": "sleeping", "level": 1}

    def wake_up(self, *_):
        if "wakes_blank" in self.faults:
            self.model.lm_head.weight.data.normal_()
        self.sleeping = False
        self.resume()
        return {"status": "awake", "tags": None}

    def is_sleeping(self, *_):
        return {"is_sleeping": self.sleeping}

    def load_adapter(self, body, _):
        name, folder = body["lora_name"], body["lora_path"]
        if name in self.adapters:
            raise Refusal(400, {"error": {"message": f"The lora adapter '{name}' has already been loaded."}})
        adapted = peft.PeftModel.from_pretrained(copy.deepcopy(self.model), folder)
        if adapted.peft_config["default"].r > self.max_lora_rank:
            raise Refusal(500, {"error": {"message": "LoRA rank is greater than max_lora_rank"}})
        self.adapters = self.adapters | {name: adapted.merge_and_unload()}
        return b"Success"

    def unload_adapter(self, body, _):
        if self.adapters.pop(body["lora_name"], None) is None:
            raise Refusal(404, {"error": {"message": "The lora adapter cannot be found."}})
        return b"Success"

    def guards(self, path):
        return path.startswith("/v1")

    def admit(self, _):
        if self.paused:
            raise Refusal(503, {"error": {"message": "Generation is paused.", "code": "engine_paused"}})

    def generate(self, body, connection):
        if len(body.get("stop") or ()) > 4:
            raise Refusal(400, {"error": {"message": "stop: at most 4 items"}})
        if body.get("temperature", 1) > 2:
            raise Refusal(400, {"error": {"message": "temperature must be in [0, 2]"}})
        if body.get("model") and body["model"] not in self.adapters:
            raise Refusal(404, {"error": {"message": f"The model `{body['model']}` does not exist."}})
        self.broken |= self.sleeping  # Its weights are not on the GPU.
        self.broken |= len(body.get("logit_bias") or ()) > 1024
        if self.broken:
            raise Refusal(500, {"error": {"message": "EngineCore encountered an issue"}})
        stop_ids = {*body.get("stop_token_ids", ()), *([] if body.get("ignore_eos") else [tiny.END])}
        limit, candidates = body.get("max_tokens", 16), body.get("logprobs")
        job = Job(body["prompt"], limit, body, stop_ids, candidates or 0, body.get("cache_salt"))
        self.run(job, connection)
        spell = "token_id:{}".format if body.get("return_tokens_as_token_ids") else self.tokenizer.decode
        scores = {
            "token_logprobs": [None if "nan" in self.faults else value for value in job.logprobs],
            "top_logprobs": [
                {spell(one): max(value, -9999.0) for one, value in ({token: own} | top).items()}
                for token, own, top in zip(job.tokens, job.logprobs, job.tops, strict=True)
            ],
        }
        choice = {
            "text": self.tokenizer.decode(job.tokens),
            "token_ids": job.tokens if body.get("return_token_ids") else None,
            "logprobs": None if candidates is None else scores,
            "finish_reason": job.finish,
        }
        return {"choices": [choice]}

    def call(self, body, _):
        assert body["method"] == "reload_weights"
        try:
            self.load(body["kwargs"]["weights_path"])
        except RuntimeError as error:
            self.broken = True
            raise Refusal(500, {"error": {"message": str(error)}}) from None
        return {"results": [None]}

    def reset(self, *_):
        return {"success": self.clear_cache()}


class Sglang(Server):
    name = "sglang"
    GENERATE, PAUSE = "/generate", "/pause_generation"
    LOAD, RESUME = "/update_weights_from_disk", "/continue_generation"

    @property
    def routes(self):
        return {self.GENERATE: "generate", self.PAUSE: "pause", self.LOAD: "update", self.RESUME: "resume"}

    def guards(self, path):
        """Its key is the admin key."""
        control = path in (self.PAUSE, self.LOAD, self.RESUME)
        if control and "no_control" in self.faults:
            raise Refusal(403, {"error": "this server was started without an admin key"})
        return control

    def admit(self, connection):
        self._wait(lambda: not self.paused, connection)

    def generate(self, body, connection):
        settings = body["sampling_params"]
        if unknown := set(settings) - SGLANG_FIELDS:
            raise Refusal(400, {"error": f"unknown field `{min(unknown)}`"})
        if len(body["input_ids"]) > self.context - 6:
            raise Refusal(400, {"error": {"message": "the input exceeds the maximum allowed length"}})
        if len(settings.get("stop") or ()) > 32:
            raise Refusal(400, {"error": {"message": "at most 32 stop strings are allowed"}})
        if settings.get("top_k") == 0:
            raise Refusal(400, {"error": {"message": "top_k must be -1 (disable) or at least 1"}})
        stop_ids = set() if settings.get("ignore_eos") else {*settings.get("stop_token_ids", ()), tiny.END}
        limit, candidates = settings.get("max_new_tokens", 128), body.get("top_logprobs_num", 0)
        # As in its deterministic mode, where requests without a seed all share one.
        seed = settings.get("sampling_seed", 42)
        job = Job(body["input_ids"], limit, settings, stop_ids, candidates, body.get("cache_salt"), seed)
        self.run(job, connection)
        about = {"finish_reason": {"type": job.finish}}
        if body.get("return_logprob"):
            pairs = zip(job.logprobs, job.tokens, strict=True)
            about["output_token_logprobs"] = [[value, token, None] for value, token in pairs]
        if candidates:
            about["output_top_logprobs"] = [[[v, t, None] for t, v in top.items()] for top in job.tops]
        if "nan" in self.faults:
            job.tokens[-1], about["finish_reason"] = tiny.END, {"type": "stop", "matched": "NaN happened"}
        return {"text": self.tokenizer.decode(job.tokens), "output_ids": job.tokens, "meta_info": about}

    def update(self, body, _):
        try:
            self.load(body["model_path"])
        except RuntimeError as error:
            raise Refusal(400, {"success": False, "message": str(error)}) from None
        if body.get("flush_cache", True) and not self.clear_cache():
            message = "Weights were updated, but the cache was not flushed"
            raise Refusal(400, {"success": False, "message": message})
        return {"success": True, "message": "Succeeded to update model weights."}


class _Listener(ThreadingHTTPServer):
    request_queue_size = 256


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        path, authorization = urlsplit(self.path).path, self.headers.get("Authorization")
        with contextlib.suppress(HungUp, ConnectionError):
            try:
                status, answer = 200, self.server.owner.handle(path, body, authorization, self.connection)
            except Refusal as refusal:
                status, answer = refusal.status, refusal.body
            data = answer if isinstance(answer, bytes) else json.dumps(answer).encode()
            self.send_response(status)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)

    do_GET = do_POST

    def log_message(self, *_):
        pass
