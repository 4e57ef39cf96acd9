"""Against llama.cpp's own converter and vocabulary tests, fetched from its source distribution."""

import random
import shutil
import subprocess
import sys

import pytest

from evener.checkpoint import open_checkpoint
from evener.checkpoint.gguf_file import read_header
from gateway.text.tokenizer import tokenizer_from_gguf
from tests.support.models.settings import VARIANTS
from tests.support.stages import Stages, assert_matches
from worker_svc.hardware import Cpu
from worker_svc.setup.source import llama_cpp_source

pytestmark = pytest.mark.converter

# The converter knows tokenizers by their hashes, so it is told to leave out the tiny one.
CONVERT = """
import runpy, sys
source = sys.argv.pop(1)
sys.path[:0] = [source, source + "/gguf-py"]
from conversion import base, llama, qwen
for kind in llama.LlamaModel, qwen.Qwen2Model, qwen.Qwen3Model, qwen.Qwen3MoeModel, base.TextModel:
    kind.set_vocab = lambda self: None
runpy.run_path(source + "/convert_hf_to_gguf.py", run_name="__main__")
"""


def convert(folder, *flags):
    path = folder.with_suffix(".gguf")
    command = (
        "-c",
        CONVERT,
        llama_cpp_source(),
        folder,
        "--outtype",
        "f32",
        "--outfile",
        path,
        *flags,
    )
    done = subprocess.run([sys.executable, *command], capture_output=True, text=True)
    assert not done.returncode, done.stderr[-3000:]
    return path


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_gguf_from_the_converter_gives_the_logits_of_its_safetensors(tiny, tmp_path, variant):
    model, tokens = tiny(variant), random.Random(0).choices([*range(258), *[1] * 30], k=70)
    folder = shutil.copytree(model.path, tmp_path / "model")
    path = convert(folder, *["--no-mtp"] * ("layer_types" in VARIANTS[variant]))
    checkpoints = [open_checkpoint(str(source), "none") for source in (path, folder)]
    theirs, ours = (Stages(Cpu(1), each).logits((0, 0, tokens)) for each in checkpoints)
    assert_matches(theirs, ours)
    assert_matches(theirs, model.logits(tokens))
    assert checkpoints[0].shape.layers == checkpoints[1].shape.layers


@pytest.mark.parametrize(
    "name", ["gpt-2", "llama-bpe", "llama-spm", "qwen2", "qwen35", "refact", "starcoder"]
)
def test_a_tokenizer_from_gguf_gives_the_ids_that_llama_cpp_expects(name):
    path = llama_cpp_source() / "models" / f"ggml-vocab-{name}.gguf"
    tokenizer = tokenizer_from_gguf(read_header(path).metadata, name)
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    assert len(lines) > 40
    for text, line in zip(texts, lines, strict=False):
        assert tokenizer.encode(text).ids == [*map(int, line.split())], text
