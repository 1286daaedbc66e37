"""Copying a folder into the tests' bucket, watching or breaking its server, and a mock hub."""

import contextlib
import hashlib
import json
import threading
from collections import Counter

import boto3
import fsspec
import huggingface_hub
from moto.moto_server.werkzeug_app import DomainDispatcherApplication
from werkzeug import Request, Response
from werkzeug.serving import make_server


def upload(folder, url):
    """Copy a folder with boto3. An empty folder becomes a marker, as S3's console makes it."""
    name, _, prefix = url.removeprefix("s3://").partition("/")
    with contextlib.closing(boto3.client("s3")) as client:
        for path in sorted(folder.rglob("*")):
            key = f"{prefix}/{path.relative_to(folder)}"
            if path.is_file():
                client.put_object(Bucket=name, Key=key, Body=path.read_bytes())
            elif not any(path.iterdir()):
                client.put_object(Bucket=name, Key=f"{key}/", Body=b"")
    return url


class Traffic:
    """What the server sends, by each object's name. It denies what `fails` is true of."""

    def __init__(self, monkeypatch):
        self.sent, self.requests = Counter(), Counter()
        self.fails = lambda method, name, query: False
        serve = DomainDispatcherApplication.__call__

        def watched(app, environ, start_response):
            method, name = environ["REQUEST_METHOD"], environ["PATH_INFO"].rpartition("/")[2]
            query = environ.get("QUERY_STRING", "")
            self.requests[name] += 1
            if self.fails(method, name, query):
                # Clients retry a 500 for seconds before pylatent hears of it.
                start_response("409 Conflict", [("Content-Length", "0")])
                return []
            body = b"".join(serve(app, environ, start_response))
            if method == "GET" and "list-type" not in query:
                self.sent[name] += len(body)
            return [body]

        monkeypatch.setattr(DomainDispatcherApplication, "__call__", watched)

    def clear(self):
        self.sent.clear()
        self.requests.clear()


@contextlib.contextmanager
def mock_hub(folder, monkeypatch):
    """Serve a folder as every dataset of the Hugging Face hub. Yield the bytes sent, by path."""
    sent = Counter()

    def described(path):
        data = path.read_bytes() if path.is_file() else b""
        kind = "file" if path.is_file() else "directory"
        name, oid = str(path.relative_to(folder)), hashlib.sha1(data).hexdigest()
        return {"type": kind, "path": name, "size": len(data), "oid": oid}

    @Request.application
    def answer(request):
        verb, _, path = request.path.partition("/main")
        file = folder / path.lstrip("/")
        if not file.exists():
            return Response(status=404, headers={"X-Error-Code": "EntryNotFound"})
        if verb.endswith("resolve"):
            response = Response(data := file.read_bytes())
            response.make_conditional(request, True, len(data))
            sent[path[1:]] += response.content_length * (request.method == "GET")
            return response
        if verb.endswith("tree"):
            is_recursive = request.args.get("recursive", "").lower() == "true"
            found = list(map(described, file.rglob("*") if is_recursive else file.glob("*")))
        elif verb.endswith("paths-info"):
            asked = [folder / name for name in request.form.getlist("paths")]
            found = [described(path) for path in asked if path.exists()]
        else:
            found = {"id": "us/pets"}
        return Response(json.dumps(found), content_type="application/json")

    server = make_server("127.0.0.1", 0, answer, threaded=True)
    options = {"endpoint": f"http://127.0.0.1:{server.port}", "token": False}
    monkeypatch.setitem(fsspec.config.conf, "hf", options)
    session = huggingface_hub.get_session()
    send = session.send

    def send_to_mock(request, **keywords):
        assert str(request.url).startswith(options["endpoint"])
        return send(request, **keywords)

    monkeypatch.setattr(session, "send", send_to_mock)
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    try:
        yield sent
    finally:
        server.shutdown()
        server.server_close()
