"""An OpenAI-compatible server on loopback that answers as a test tells it to."""

import contextlib
import json
import re
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def _instructions(messages):
    """The score line is asked for in the system message, or in the last line of the user's."""
    return messages[0]["content"] + messages[-1]["content"].rpartition("\n")[2]


@dataclass
class Reply:
    text: str | None = "Fine.\nSCORE-{tag}: 7"
    status: int = 200
    body: str | None = None  # sent in place of a chat completion
    headers: dict = field(default_factory=dict)
    delay: float = 0.0
    trickle: float = 0.0  # seconds between bytes
    finish: str = "stop"
    usage: dict | None = field(default_factory=lambda: {"prompt_tokens": 100, "completion_tokens": 20})


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        request.update(path=self.path, authorization=self.headers["Authorization"], time=time.monotonic())
        with server.lock:
            reply = server.replies[min(len(server.requests), len(server.replies) - 1)]
            server.requests.append(request)
            server.active += 1
            server.most_active = max(server.most_active, server.active)
        reply = reply(request) if callable(reply) else reply
        time.sleep(reply.delay)
        with server.lock:
            server.active -= 1
        tag = re.search(r"SCORE-(\w+)", _instructions(request["messages"]))
        message = {"content": reply.text and reply.text.replace("{tag}", tag[1] if tag else "")}
        choices = [{"message": message, "finish_reason": reply.finish}]
        completion = json.dumps({"model": "grader-2026", "choices": choices, "usage": reply.usage})
        body = (completion if reply.body is None else reply.body).encode()
        with contextlib.suppress(OSError):  # the client may have given up
            self.send_response(reply.status)
            for name, value in {"Content-Length": len(body), **reply.headers}.items():
                self.send_header(name, value)
            self.end_headers()
            for piece in [bytes([byte]) for byte in body] if reply.trickle else [body]:
                self.wfile.write(piece)
                time.sleep(reply.trickle)

    def log_message(self, *_):
        pass


class JudgeServer(ThreadingHTTPServer):
    """Gives the replies in order, and repeats the last. A reply may be a function of the request."""

    request_queue_size = 64

    def __init__(self, *replies):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.replies, self.requests = replies or [Reply()], []
        self.lock, self.active, self.most_active = threading.Lock(), 0, 0
        self.url = f"http://127.0.0.1:{self.server_port}/v1"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
