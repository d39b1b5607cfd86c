"""A corpus small enough to work by hand, and a retrieval server in Search-R1's form."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from sapwood.episode import Task
from support.scripts import Stage

CORPUS = [
    {"id": "a", "text": "Mira works for Okto."},
    {"id": "b", "text": "Okto is based in New Lund."},
    {"id": "c", "text": "Pears ripen."},
    {"id": "d", "text": "Quartz glitters."},
    {"id": "e", "text": "Rain falls."},
    {"id": "f", "text": "Snow melts."},
]
ROW = {"question": "Where is Mira's firm?", "answer": "New Lund", "gold_ids": ["a", "b"]}
TASK = Task("row 1", ROW["question"], ROW["answer"], ROW)


def search(query):
    return f"<search>{query}</search>"


def answer(text):
    return f"<answer>{text}</answer>"


def stage_for(script, reward=None, max_turns=8, **options):
    options = options if "retriever" in options else {"corpus": CORPUS, **options}
    return Stage(
        script, env="search", env_options=options, rewards={"search": reward or {}}, max_turns=max_turns
    )


def searched(*script, task=TASK, **options):
    return stage_for(script, **options).play(task)[0]


@contextlib.contextmanager
def retrieval_server(respond):
    """`respond` gets the path and the request, and gives a status and a body."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            status, body = respond(
                self.path, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            )
            with contextlib.suppress(OSError):
                self.send_response(status)
                self.end_headers()
                self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
