import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub as hub
import pytest
import torch
from safetensors.torch import load_file, save

from specpipe import UserError
from specpipe.model.info import ModelInfo

COMMIT, REPOSITORY = "c" * 40, "owner/model"
SHARDS = ("model-1.safetensors", "model-2.safetensors")


class MockHubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        name, server = self.path.rpartition("/")[2], self.server
        content, headers = server.files.get(name, b""), {"X-Repo-Commit": COMMIT}
        status, error_code = server.errors.get(name, (200, None) if content else (404, "EntryNotFound"))
        if self.command == "GET":
            server.downloads.append(name)
        headers |= {"ETag": hashlib.sha256(content).hexdigest(), "Content-Length": len(content) * (status == 200)}
        self.send_response(status)
        for key, value in (headers | ({"X-Error-Code": error_code} if error_code else {})).items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET" and status == 200 and name not in server.truncated_names:
            self.wfile.write(content)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def mock_hub(tiny, tmp_path, monkeypatch):
    """Serves `tiny` in two shards on loopback, to an empty hub cache."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), MockHubHandler)
    tensors = load_file(f"{tiny}/model.safetensors")
    weight_map = {name: SHARDS[index % 2] for index, name in enumerate(tensors)}
    server.files = {
        shard: save({name: tensors[name] for name in tensors if weight_map[name] == shard}) for shard in SHARDS
    }
    server.files["config.json"] = json.dumps(ModelInfo(str(tiny)).checkpoint.config).encode()
    server.files["generation_config.json"] = b'{"stop_strings": ["END"]}'
    server.files["model.safetensors.index.json"] = json.dumps({"weight_map": weight_map}).encode()
    server.errors, server.truncated_names, server.downloads = {}, set(), []
    endpoint = f"http://127.0.0.1:{server.server_port}"
    for name, value in {
        "ENDPOINT": endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "hub"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }.items():
        monkeypatch.setattr(hub.constants, name, value)
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # the backoff between retries
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def test_sharded_model_loads_offline_without_cached_absences(mock_hub, tiny, monkeypatch):
    for name in mock_hub.files:
        hub.hf_hub_download(REPOSITORY, name)
    monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", True)
    model_info = ModelInfo(REPOSITORY)
    assert torch.equal(model_info.final_norm_weight, ModelInfo(str(tiny)).final_norm_weight)
    assert model_info.checkpoint.find_file("chat_template.jinja") is None
    model_info.checkpoint.weight_files[1].unlink()
    with pytest.raises(UserError, match=r"safetensors in the hub cache, and HF_HUB_OFFLINE is set"):
        ModelInfo(REPOSITORY).checkpoint.hash_weights()


def test_interrupted_download_is_one_line_and_a_rerun_continues(mock_hub):
    mock_hub.truncated_names.add(SHARDS[1])
    with pytest.raises(UserError, match=f"downloading {SHARDS[1]} failed .* run again") as error:
        ModelInfo(REPOSITORY).checkpoint.hash_weights()
    assert "\n" not in str(error.value)
    mock_hub.truncated_names, mock_hub.downloads = set(), []
    assert ModelInfo(REPOSITORY).checkpoint.weight_files[1].read_bytes() == mock_hub.files[SHARDS[1]]
    assert mock_hub.downloads == [SHARDS[1]]


@pytest.mark.parametrize("response", [(401, "RepoNotFound"), (401, None), (403, "GatedRepo"), (403, None)])
def test_private_or_gated_repository_gets_a_login_hint(mock_hub, response):
    mock_hub.errors["config.json"] = response
    with pytest.raises(UserError, match="hf auth login"):
        ModelInfo(REPOSITORY)


@pytest.mark.parametrize("status", [429, 500, 503])
def test_failed_request_for_an_optional_file_is_not_an_absence(mock_hub, status):
    mock_hub.errors["generation_config.json"] = status, None
    with pytest.raises(UserError, match=r"downloading generation_config\.json failed"):
        ModelInfo(REPOSITORY)
    mock_hub.errors.clear()
    assert ModelInfo(REPOSITORY).generation_config.get_stop_strings() == ["END"]
