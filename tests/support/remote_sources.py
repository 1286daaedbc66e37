"""Copying a folder into the tests' bucket, and watching or breaking the server that holds it."""

import contextlib
from collections import Counter

import boto3
from moto.moto_server.werkzeug_app import DomainDispatcherApplication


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
