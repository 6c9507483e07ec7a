"""The Hub's answers, from a server of our own on loopback."""

import http.server
import shutil
import threading
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from huggingface_hub import constants

import autotune
from autotune import AutotuneError, AutotuneWarning
from autotune.checkpoints import hub as hub_files
from autotune.checkpoints.locate import locate
from autotune.families.config import make_spec
from tests.support import CHECKPOINTS, SMALL_FLAGS, assert_refused, edit_json, free_port


@pytest.fixture
def hub(tiny, tmp_path, monkeypatch):
    """It serves `folder` as us/tiny. `faults` holds, by file, the statuses of its next answers."""
    state = SimpleNamespace(folder=shutil.copytree(tiny, tmp_path / "served"), asked=[], faults={})

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            file, body = state.folder / self.path.rpartition("/")[2], b""
            state.asked.append((self.command, file.name))
            if "/gated" in self.path:
                status, headers = 401, {"X-Error-Code": "GatedRepo"}
            elif "/tiny/" not in self.path:
                status, headers = 404, {"X-Error-Code": "RepoNotFound"}
            elif state.faults.get(file.name):
                status, headers = state.faults[file.name].pop(0), {"Retry-After": 0}
            elif file.is_file():
                status, headers, body = 200, {"X-Repo-Commit": "a" * 40, "ETag": f'"{file.stem}"'}, file.read_bytes()
            else:
                status, headers = 404, {}
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    def point_at(port):
        monkeypatch.setattr(constants, "ENDPOINT", endpoint := f"http://127.0.0.1:{port}")
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hf"))
    monkeypatch.setattr(hub_files, "_WAITS", (0, 0, 0))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        point_at(server.server_port)
        state.go_down = lambda: point_at(free_port())
        yield state
        server.shutdown()


def test_estimating_downloads_only_the_config_and_then_asks_for_nothing(hub, invoke):
    arguments = "estimate", "us/tiny", *SMALL_FLAGS, "--max-batch-size", 4
    assert invoke(*arguments).returncode == 0
    assert [name for method, name in hub.asked if method == "GET" and "." in name] == ["config.json"]
    hub.asked.clear()
    assert (invoke(*arguments).returncode, hub.asked) == (0, [])


def test_gated_unknown_and_unreachable_models(hub, invoke):
    assert_refused(invoke("estimate", "us/gated"), 2, "gated", "hf auth login")
    assert_refused(invoke("estimate", "meta/Llama-3.1-8"), 2, "no folder or Hub model", "llama-3.1-8b")
    hub.go_down()
    assert_refused(invoke("estimate", "us/tiny"), 2, "network")


@pytest.mark.parametrize("status", [403, 429, 500, 503])
@pytest.mark.parametrize("name", ["generation_config.json", "chat_template.jinja", "adapter_config.json"])
def test_only_not_found_means_absent_and_what_may_pass_is_retried(name, status, hub):
    def read():
        checkpoint = locate("us/tiny").current()
        return checkpoint.generation_config().get("temperature"), checkpoint.tokenizer().template

    edit_json(hub.folder / "generation_config.json", temperature=0.3)
    (hub.folder / "chat_template.jinja").write_text("from the file")
    hub.faults[name] = [status] * (1 if status == 403 else 4 + 3)
    with pytest.raises(AutotuneError, match=f"{name} of us/tiny .the Hub answers {status}"):
        read()
    assert read() == (0.3, "from the file")


def test_offline_and_with_the_network_down_what_is_not_seen_is_named(hub, monkeypatch):
    hub_files.HubFiles("us/tiny").get("config.json")
    hub.go_down()
    with pytest.warns(AutotuneWarning, match="quantization file of us/tiny is not seen"):
        checkpoint = locate("us/tiny")
    with pytest.raises(AutotuneError, match="generation_config.json.*HF_HUB_OFFLINE"):
        checkpoint.generation_config()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.warns(AutotuneWarning, match="generation_config.json of us/tiny is not in the Hub's cache"):
        assert locate("us/tiny").generation_config().values == {}


def test_a_format_in_a_file_of_its_own_is_seen_on_the_hub(hub):
    edit_json(hub.folder / "hf_quant_config.json", quantization={"quant_algo": "FP8"})
    assert make_spec(locate("us/tiny").config).weights_name == "fp8"


@pytest.mark.parametrize("name", ["tied_but_has_head", "adapter_beside"])
def test_a_stored_head_and_an_adapter_are_seen_on_the_hub(name, hub):
    hub.folder = CHECKPOINTS / name
    remote, local = (autotune.load(model)._weights for model in ("us/tiny", hub.folder))
    assert jax.tree.all(jax.tree.map(np.array_equal, remote, local))
    assert locate("us/tiny").config.notes == locate(hub.folder).config.notes != ()
