"""`org/repo:QUANT`, against a stand-in for the hub on loopback."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest
from filelock import FileLock

from evener.checkpoint.locate import locate
from evener.errors import InputError
from testbed.models.tiny import write_gguf
from testbed.stages import family_model

COMMIT = "1" * 40


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.answer(with_body=False)

    def do_GET(self):
        self.answer(with_body=True)

    def answer(self, with_body):
        files, path = self.server.files, unquote(urlsplit(self.path).path)
        if "/resolve/" in path and self.server.is_gated:
            self.send_response(401)
            self.send_header("X-Error-Code", "GatedRepo")
            self.send_header("Content-Length", "0")
            self.end_headers()
            return
        if "/resolve/" in path:
            name = path.split("/", 5)[5]
            body = files[name]
            if with_body:
                self.server.fetched.append((name, "Range" in self.headers))
        elif "/tree/" in path:
            entries = [
                {"type": "file", "path": k, "size": len(v), "oid": "0"} for k, v in files.items()
            ]
            body = json.dumps(entries).encode()
        else:
            siblings = [{"rfilename": name} for name in files]
            body = json.dumps({"id": "org/repo", "sha": COMMIT, "siblings": siblings}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        self.wfile.write(body if with_body else b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tiny, tmp_path):
    shards = write_gguf(tiny(), tmp_path / "Tiny-8B-Q8_0.gguf", "q8_0", shards=2)
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        others = (
            "Tiny-8B-UD-Q8_0.gguf",
            "Tiny-8B-IQ3_S.gguf",
            "Tiny.mmproj-Q8_0.gguf",
            "dflash-Tiny-8B-Q8_0.gguf",
            "mtp-Tiny-8B-Q8_0.gguf",
            "README.md",
        )
        server.files = {f"Q8_0/{path.name}": path.read_bytes() for path in shards}
        server.files |= dict.fromkeys(others, b"never wanted")
        server.fetched = []
        server.is_gated = False
        server.environment = os.environ | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "hf"),
            "HF_HUB_CACHE": str(tmp_path / "hf" / "hub"),
            "EVENER_CACHE_DIR": str(tmp_path / "evener"),
        }
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def run(hub, expression):
    """In a process of its own, since the hub's client reads its address on import."""
    imports = "from evener.checkpoint import *; from evener.checkpoint.hub import fetch_draft"
    code = f"{imports}; print({expression})"
    done = subprocess.run(
        [sys.executable, "-c", code], env=hub.environment, capture_output=True, text=True
    )
    return done.stdout.strip() or done.stderr.splitlines()[-1]


def test_planning_reads_headers_and_serving_fetches_only_that_quantisation_once(hub):
    wanted = sorted(name for name in hub.files if name.startswith("Q8_0/"))
    for expression, is_ranged in (
        ("len(read_shape('org/repo:q8_0', 'none').layers)", True),
        ("open_checkpoint('org/repo:Q8_0', 'none').config.layers", False),
    ):
        hub.fetched.clear()
        assert run(hub, expression) == run(hub, expression) == "4"
        assert sorted(hub.fetched) == [(name, is_ranged) for name in wanted]


def test_a_cached_draft_is_not_the_model_and_a_dynamic_file_needs_no_prefix(hub, tiny, tmp_path):
    snapshot = tmp_path / "hf" / "hub" / "models--org--repo" / "snapshots" / COMMIT
    snapshot.mkdir(parents=True)
    (draft,) = write_gguf(tiny(num_hidden_layers=1), snapshot / "dflash-Tiny-8B-Q8_0.gguf")
    hub.files["Tiny-8B-UD-Q4_K_XL.gguf"] = draft.read_bytes()
    layers = "[len(read_shape(f'org/repo:{x}', 'none').layers) for x in ('Q8_0', 'Q4_K_XL')]"
    assert run(hub, layers) == "[4, 1]"


def test_of_several_snapshots_the_one_that_main_names_is_served(hub, tiny, tmp_path):
    repo = tmp_path / "hf" / "hub" / "models--org--repo"
    (repo / "refs").mkdir(parents=True)
    commits = "a" * 40, "b" * 40
    for commit in commits:
        (repo / "snapshots" / commit).mkdir(parents=True)
        for name in "Tiny-Q8_0.gguf", "mtp-Tiny-Q8_0.gguf":
            write_gguf(tiny(), repo / "snapshots" / commit / name)
    draft = "fetch_draft('org/repo:Q8_0', True)"
    found = f"locate('org/repo:Q8_0', weights=True).parent.name, {draft}.parent.name"
    for commit in commits:
        (repo / "refs" / "main").write_text(commit)
        assert run(hub, found) == f"{commit} {commit}"
    assert not hub.fetched


def test_a_repos_side_file_gives_the_draft_layer_and_is_fetched_once(hub, tmp_path):
    def file(**others):
        model = family_model(tmp_path, "qwen3_5_moe", **others)
        return model.tensors["token_embd.weight"].path.read_bytes()

    side = "MTP/mtp-Big-Q8_0.gguf"
    hub.files = {"Big-Q4_K_M.gguf": file(), "MTP/mtp-Big-BF16.gguf": b"never wanted"}
    hub.files[side] = file(has_draft=True)
    model = "'org/repo:Q4_K_M'"
    planned = f"read_shape({model}, 'none', 'auto').draft_layer is not None"
    search = (
        f"DraftSearch({model}, (x := open_checkpoint({model}, 'none')).family, x.config, 'none')"
    )
    served = f"len({search}.open('auto').tensors) > 0"
    for expression, is_ranged in ((planned, True), (served, False)):
        hub.fetched.clear()
        assert run(hub, f"{expression}, {expression}") == "True True"
        assert hub.fetched == [("Big-Q4_K_M.gguf", is_ranged), (side, is_ranged)]


def test_a_garbled_header_is_fetched_again(hub, tmp_path):
    expression = "read_shape('org/repo:Q8_0', 'none').trained_context"
    assert run(hub, expression) == "8192"
    first = min(tmp_path.rglob("*.head"))
    stated, garbled = (size.to_bytes(4, "little") for size in (8192, 4096))
    assert stated in first.read_bytes()
    first.write_bytes(first.read_bytes().replace(stated, garbled))
    assert run(hub, expression) == "8192"


def test_a_quantisation_that_is_not_there_lists_those_that_are(hub):
    assert "no Q4_K_M. It has IQ3_S, Q8_0, UD-Q8_0." in run(
        hub, "read_shape('org/repo:Q4_K_M', 'none')"
    )


def test_tags_are_found_however_a_publisher_spells_them(hub, tiny, tmp_path):
    (path,) = write_gguf(tiny(), tmp_path / "any.gguf")
    names = {
        "Q4_0": "model_q4_0-it.gguf",
        "NVFP4": "Tiny-NVFP4.gguf",
        "FP8": "Tiny-FP8.gguf",
        "fp16": "tiny-fp16.gguf",
        "F16": "Tiny-F16.gguf",
        "BF16": "Tiny-BF16.gguf",
        "Compact": "Tiny-APEX-Compact.gguf",
    }
    hub.files = dict.fromkeys(names.values(), path.read_bytes())
    found = f"[locate(f'org/repo:{{x}}', weights=True).name for x in {list(names)}]"
    assert run(hub, found) == str(list(names.values()))


@pytest.mark.parametrize(
    "names",
    [
        ["b-Q4_K_M.gguf", "a-Q8_0.gguf", "config.json"],
        ["b-Q8_0.gguf", "a-IQ3_S.gguf"],
        ["model.gguf", "mmproj-Q8_0.gguf"],
    ],
)
def test_a_repo_of_ggufs_needs_no_tag_even_offline(hub, tiny, tmp_path, names):
    (path,) = write_gguf(tiny(), tmp_path / "any.gguf")
    hub.files = dict.fromkeys(names, path.read_bytes())
    assert run(hub, "locate('org/repo', weights=True).name") == names[0]
    hub.environment["HF_HUB_OFFLINE"] = "1"
    assert run(hub, "locate('org/repo', weights=True).name") == names[0]
    assert hub.fetched == [(names[0], False)]


@pytest.mark.parametrize("weights", [False, True])
def test_a_gated_gguf_is_called_that(hub, weights):
    hub.is_gated = True
    assert "org/repo is gated" in run(hub, f"locate('org/repo:Q8_0', weights={weights})")


def test_a_failure_in_xet_is_explained(monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("Data processing error: CAS service error")

    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda _: ["Tiny-Q8_0.gguf"])
    monkeypatch.setattr(huggingface_hub, "snapshot_download", fail)
    with pytest.raises(InputError, match=r"CAS service error.*HF_HUB_DISABLE_XET=1"):
        locate("org/repo:Q8_0", weights=True)


def test_what_a_killed_download_left_is_deleted_and_a_running_one_is_kept(hub, tmp_path):
    cache = tmp_path / "hf" / "hub"
    blobs = cache / "models--org--repo" / "blobs"
    blobs.mkdir(parents=True)
    for name in "killed", "running":
        (blobs / f"{name}.0123abcd.incomplete").touch()
    with FileLock(cache / ".locks" / "models--org--repo" / "running.lock"):
        assert run(hub, "locate('org/repo:Q8_0', weights=True).exists()") == "True"
    assert [path.name for path in blobs.glob("*.incomplete")] == ["running.0123abcd.incomplete"]
