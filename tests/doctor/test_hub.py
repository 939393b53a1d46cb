"""Hub ids, through huggingface_hub and a loopback server that counts what it sends."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest

from ckptsync.doctor import gguf_files
from tests.support.exports import ATTENTION, Export, doctor, save_gguf


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path, folder = self.path.partition("?")[0], self.server.folder
        if "/acme/tiny" not in path:
            self.answer(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        elif "/resolve/" in path:
            start, last = map(int, re.findall(r"\d+", self.headers["Range"]))
            content = (folder / path.rpartition("/")[2]).read_bytes()[start : last + 1]
            self.server.sent.append(len(content))
            self.answer(206, content)
        elif "/tree/" in path:
            files = [dict(type="file", path=file.name, size=file.stat().st_size, oid="0") for file in folder.iterdir()]
            self.answer(200, json.dumps(files).encode())
        else:
            self.answer(200, b'{"id": "acme/tiny"}')

    def answer(self, status, body, headers=None):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture
def sent(tmp_path, monkeypatch):
    """Serves `tmp_path` as acme/tiny, and lists the sizes of the ranges that were asked for."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder, server.sent = tmp_path, []
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        constants, endpoint = huggingface_hub.constants, f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        huggingface_hub.HfFileSystem.clear_instance_cache()
        yield server.sent
        huggingface_hub.HfFileSystem.clear_instance_cache()
        server.shutdown()


def test_a_hub_model_reads_as_its_folder_does_from_headers_and_scales_alone(sent, tmp_path):
    export = Export("modelopt-fp8")
    export.tensors[f"{ATTENTION}.k_proj.k_scale"].zero_()
    export.save(tmp_path, shards=3)
    remote, local = doctor("acme/tiny"), doctor(tmp_path)
    assert remote[:3] == local[:3]
    assert remote.codes == {"kv-scale-zero"}
    assert sum(sent) < sum(file.stat().st_size for file in tmp_path.iterdir()) / 100
    assert "hf download" in doctor("acme/tiny", "--fix", tmp_path / "dst").text


def test_of_a_gguf_file_on_the_hub_only_the_start_is_read(sent, tmp_path, monkeypatch):
    monkeypatch.setattr(gguf_files, "HEADER_BYTES", (100, 1000))
    save_gguf(tmp_path / "m.gguf", dict(attn_q="Q8_0", attn_k="F32"))
    assert doctor("acme/tiny/m.gguf").codes == {"fused-partly-quantized"}
    assert sum(sent) < 1100


def test_a_model_that_the_hub_lacks_is_unreadable(sent):
    run = doctor("acme/absent")
    assert run.status == 2
    assert "acme/absent is not a file or folder here, and the Hub does not give it" in run.text
