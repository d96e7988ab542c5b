"""A real S3 server on localhost, moto's, that can be watched, slowed, refused and switched off."""

import io
import logging
import os
import threading
from collections import Counter
from contextlib import contextmanager
from unittest.mock import patch

import fsspec
from moto.server import create_backend_app
from werkzeug.exceptions import ClientDisconnected
from werkzeug.serving import make_server
from werkzeug.wrappers import Request, Response

SECRET = "made-up/secret+key"
_ERROR = "<Error><Code>{}</Code><Message>{}</Message></Error>"


class Server:
    def __init__(self):
        self._app = create_backend_app("s3")
        self._one_at_a_time = threading.Lock()  # moto's own objects are not safe from threads
        self.port, self.requests = 0, []  # each request that was answered, as "PUT /bucket/key"
        self.admits = lambda request: True  # it may also block, to hold a request up
        self.on_condition = None  # or "ignore", or the status and the code with which to refuse a conditional write
        self.received = Counter()  # bytes by request
        self.start()

    def start(self):
        self._server = make_server("127.0.0.1", self.port, self._answer, threaded=True)
        self.port = self._server.server_port
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()

    def stop(self):
        self._server.shutdown()
        self._server.server_close()

    @property
    def files(self):
        return fsspec.filesystem("s3", skip_instance_cache=True, use_listings_cache=False)

    def _answer(self, environ, start_response):
        request = f"{environ['REQUEST_METHOD']} {environ['PATH_INFO']}"
        try:  # before the lock, since the client may be paused or killed halfway
            environ["wsgi.input"] = io.BytesIO(body := Request(environ).get_data())
        except ClientDisconnected as error:
            return error(environ, start_response)
        if not self.admits(request):
            return Response(_ERROR.format("AccessDenied", "Access Denied"), 403)(environ, start_response)
        if self.on_condition and environ.pop("HTTP_IF_NONE_MATCH", None) and self.on_condition != "ignore":
            status, code = self.on_condition
            return Response(_ERROR.format(code, "Not with that header"), status)(environ, start_response)
        with self._one_at_a_time:
            response = list(self._app(environ, start_response))
            self.requests.append(request)
            self.received[request] += len(body)
        return response


@contextmanager
def serving(page=1000):
    """Yield a server with an empty `bucket`. Nothing in the environment leads to any other server or credentials."""
    logging.getLogger("werkzeug").setLevel(logging.CRITICAL)
    server = Server()
    variables = {name: value for name, value in os.environ.items() if not name.startswith(("AWS_", "FSSPEC_"))} | {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.port}",
        "AWS_ACCESS_KEY_ID": "made-up",
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "BOTO_CONFIG": os.devnull,
        "FSSPEC_CONFIG_DIR": os.devnull,
        "no_proxy": "127.0.0.1",
        "MOTO_S3_DEFAULT_MAX_KEYS": str(page),
    }
    with patch.dict(os.environ, variables, clear=True), patch.dict(fsspec.config.conf, clear=True):
        try:
            server.files.call_s3("create_bucket", Bucket="bucket")  # moto keeps it for the whole process
            yield server
        finally:
            server.stop()
