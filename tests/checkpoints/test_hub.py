"""The Hub's refusals, from a server of our own on loopback."""

import http.server
import threading

import pytest

from tests.support import SMALL_FLAGS, assert_refused, command, free_port


@pytest.fixture
def hub(tiny, tmp_path):
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            file, body = tiny / self.path.rpartition("/")[2], b""
            if "/gated" in self.path:
                status, headers = 401, {"X-Error-Code": "GatedRepo"}
            elif "/tiny/" in self.path and file.is_file():
                status, headers, body = 200, {"X-Repo-Commit": "a" * 40, "ETag": f'"{file.stem}"'}, file.read_bytes()
            else:
                status, headers = 404, {"X-Error-Code": "RepoNotFound"}
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": tmp_path / "hf"}, asked
        server.shutdown()


def test_estimating_downloads_only_the_config(hub):
    env, asked = hub
    assert command("estimate", "us/tiny", *SMALL_FLAGS, "--max-batch-size", 4, env=env).returncode == 0
    assert {path for path in asked if "/us/tiny/" in path} == {"/us/tiny/resolve/main/config.json"}


def test_gated_unknown_and_unreachable_models(hub):
    env, _ = hub
    assert_refused(command("estimate", "us/gated", env=env), 2, "gated", "hf auth login")
    assert_refused(command("estimate", "meta/Llama-3.1-8", env=env), 2, "no folder or Hub model", "llama-3.1-8b")
    down = env | {"HF_ENDPOINT": f"http://127.0.0.1:{free_port()}"}
    assert_refused(command("estimate", "us/tiny", env=down), 2, "network")
