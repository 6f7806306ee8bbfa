import os
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest

CONTENT = b"weights"


class Hub(BaseHTTPRequestHandler):
    """Has one file. It closes each connection, so that every request has to make its own."""

    def do_HEAD(self):
        self.send_response(200)
        self.send_header("X-Repo-Commit", "0" * 40)
        self.send_header("ETag", "1" * 40)
        self.send_header("Content-Length", str(len(CONTENT)))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(CONTENT)


@pytest.mark.parametrize("timeout", ["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"])
def test_download_succeeds_with_a_timeout_of_years(timeout, tmp_path):
    code = (
        "import kd_vision, huggingface_hub\n"
        "print(open(huggingface_hub.hf_hub_download('a/b', 'c')).read())"
    )
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        env = os.environ | {
            timeout: "1500000000",
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HUB_CACHE": str(tmp_path),
            "HF_HUB_OFFLINE": "0",
            "no_proxy": "127.0.0.1",
        }
        try:
            stdout = subprocess.check_output([sys.executable, "-c", code], env=env)
        finally:
            server.shutdown()
    assert stdout.strip() == CONTENT
