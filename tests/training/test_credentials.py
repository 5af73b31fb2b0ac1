"""Failures of a bucket's credentials, as the real clients raise them against servers on loopback."""

import contextlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest
from gcsfs.credentials import GoogleCredentials
from google.auth import compute_engine, identity_pool
from google.auth.compute_engine import _metadata
from google.auth.exceptions import TransportError
from google.oauth2.credentials import Credentials

from jaxcp._errors import InputError, UnreachableError
from jaxcp.distributed.hosts import Hosts
from jaxcp.runs.folder import claim
from jaxcp.storage.files import location, reaching


@contextlib.contextmanager
def token_service(status, error):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps({"error": error}).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/token"
        server.shutdown()


def renew(credentials):
    client = GoogleCredentials("project", "read_write", "anon")
    client.credentials = credentials
    with reaching(location("gs://bucket/run")):
        client.maybe_refresh()


@pytest.mark.parametrize("is_federated", [False, True])
@pytest.mark.parametrize(
    ("status", "error", "kind"),
    [(503, "temporarily_unavailable", UnreachableError), (400, "invalid_grant", InputError)],
)
def test_a_token_service_that_is_down_is_no_refusal(tmp_path, monkeypatch, is_federated, status, error, kind):
    monkeypatch.setattr("google.auth._exponential_backoff.time", SimpleNamespace(sleep=lambda _: None))
    (tmp_path / "token").write_text("none")
    with token_service(status, error) as url, pytest.raises(kind):
        if is_federated:
            source = {"file": str(tmp_path / "token")}
            renew(identity_pool.Credentials("audience", "type", token_url=url, credential_source=source))
        else:
            renew(Credentials(None, refresh_token="none", token_uri=url, client_id="none", client_secret="none"))


@pytest.mark.parametrize(("response", "kind"), [((), UnreachableError), ((SimpleNamespace(status=404),), InputError)])
def test_nor_is_a_machines_own_service_that_does_not_answer(monkeypatch, response, kind):
    def get(*_, **__):
        raise TransportError("Failed to retrieve the token", *response)

    monkeypatch.setattr(_metadata, "get", get)
    with pytest.raises(kind):
        renew(compute_engine.Credentials())


def test_credentials_that_only_gcsfs_reads_are_refused_at_the_start(gcs):
    # Only TensorStore uploads an object as plain media.
    gcs.fault = lambda _, path: 401 if "uploadType=media" in path else None
    with pytest.raises(InputError, match=r"TensorStore, .* cannot write .* federated"), claim(gcs / "run", Hosts()):
        pass
    assert gcs.keys("run") == [".lock"]


@pytest.mark.exhaustive
def test_a_missing_file_of_certificates_is_named(gcs):
    """TensorStore reads these variables once, so this needs a process of its own."""
    secure = os.environ["TENSORSTORE_GCS_HTTP_URL"].replace("http:", "https:")
    env = os.environ | {"TENSORSTORE_GCS_HTTP_URL": secure, "TENSORSTORE_CA_BUNDLE": "absent.pem"}
    program = (
        "from jaxcp.runs.bucket import check_can_save; from jaxcp.storage.files import location; "
        f"check_can_save(location('{gcs}/probe'))"
    )
    errors = subprocess.run(
        [sys.executable, "-c", program], env=env, capture_output=True, text=True, timeout=600
    ).stderr
    assert "InputError: TensorStore" in errors
    assert "set TENSORSTORE_CA_BUNDLE to a file" in errors
