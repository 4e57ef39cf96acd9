import json
import shutil

from evener.checkpoint import open_checkpoint


def test_an_edited_config_replaces_its_own_quantised_copy_and_no_other(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("EVENER_CACHE_DIR", str(tmp_path / "cache"))
    edited = shutil.copytree(tiny().path, tmp_path / "first/model")
    namesake = shutil.copytree(tiny().path, tmp_path / "second/model")

    def copy_of(folder, quantize="q8_0"):
        return open_checkpoint(str(folder), quantize).tensors["token_embd.weight"].path

    others = {copy_of(namesake), copy_of(edited, "none")}
    config = json.loads((edited / "config.json").read_text())
    for context in 1024, 2048, 4096:
        changed = config | {"max_position_embeddings": context}
        (edited / "config.json").write_text(json.dumps(changed))
        latest = copy_of(edited)
        assert set((tmp_path / "cache").glob("*.gguf")) == others | {latest}
