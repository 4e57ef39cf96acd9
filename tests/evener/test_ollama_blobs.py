import pytest

from evener.checkpoint import check_runnable
from evener.errors import InputError
from testbed.models.tiny import write_gguf


def test_ollamas_own_gpt_oss_is_refused_with_what_to_serve_instead(tiny, tmp_path):
    def as_ollama(metadata, _):
        for key in [key for key in metadata if key.startswith("gpt-oss.")]:
            metadata[key.replace("gpt-oss", "gptoss")] = metadata.pop(key)
        metadata["general.architecture"] = "gptoss"

    (path,) = write_gguf(tiny("gpt_oss"), tmp_path / "blob.gguf", edit=as_ollama)
    with pytest.raises(InputError, match="ggml-org/gpt-oss-20b-GGUF"):
        check_runnable(str(path.rename(tmp_path / "sha256-0123")))
