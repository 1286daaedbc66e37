"""An S3 service on the loopback interface, and the environment that points clients at it."""

import contextlib
import logging

import boto3
from moto.server import ThreadedMotoServer


def s3_environment(endpoint):
    """Dummy keys and no metadata service, so that no client looks anywhere else."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": "dummy-key-id",
        "AWS_SECRET_ACCESS_KEY": "dummy-secret-key",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


@contextlib.contextmanager
def moto_server():
    """Yield the endpoint of a new server."""
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    finally:
        server.stop()


def new_bucket(name):
    """Make a bucket at the environment's endpoint, and return its URL."""
    with contextlib.closing(boto3.client("s3")) as client:
        client.create_bucket(Bucket=name)
    return f"s3://{name}"
