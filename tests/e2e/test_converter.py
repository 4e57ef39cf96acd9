"""Against llama.cpp's own converter, quantiser and vocabularies, from its source distribution."""

import ctypes
import functools
import random
import shutil
import subprocess
import sys

import llama_cpp
import numpy as np
import pytest

from evener.checkpoint import open_checkpoint
from evener.checkpoint.convert import write_gguf
from evener.checkpoint.draft import DraftSearch
from evener.checkpoint.gguf_file import read_header
from evener.models import FAMILIES
from gateway.text.codec import load_codec
from gateway.text.tokenizer import adds_bos, encode, tokenizer_from_gguf
from testbed.libllama import errors_beside_libllama
from testbed.models.deepseek import as_published
from testbed.models.random_gguf import FAMILY_CONFIGS
from testbed.models.settings import VARIANTS, settings_of
from testbed.models.tiny import make_tiny, with_draft_layer
from testbed.stages import Stages, assert_matches
from worker_svc.backends.storage import read_bytes
from worker_svc.hardware.devices import Cpu
from worker_svc.setup.source import llama_cpp_source

pytestmark = pytest.mark.converter

# The converter knows tokenizers by their hashes, so it is given a vocabulary of bare numbers.
# It takes seconds to start, and keeps some flags in its classes, so each model gets a fork of it.
CONVERT = """
import os, runpy, sys
source = sys.argv.pop(1)
sys.path[:0] = [source, source + "/gguf-py"]
from conversion import base

def numbers(model):
    model.gguf_writer.add_tokenizer_model("none")
    model.gguf_writer.add_vocab_size(model.hparams["vocab_size"])

write = base.ModelBase.write
def write_with_numbers(model):
    model.set_vocab = lambda: numbers(model)
    write(model)

base.ModelBase.write = write_with_numbers
from transformers import AutoConfig
for line in sys.stdin:
    sys.argv[1:] = line.split()
    if child := os.fork():
        print("failed" if os.waitpid(child, 0)[1] else "converted", flush=True)
    else:
        runpy.run_path(source + "/convert_hf_to_gguf.py", run_name="__main__")
        os._exit(0)
"""
# The narrowest that k-quants' blocks divide.
WIDE = {"hidden_size": 256, "intermediate_size": 256, "moe_intermediate_size": 256}
AS_LLAMA_CPP_NEEDS = {
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "ple_embed_dim": 256,
}
USUAL_FORMATS = {"gpt_oss": ["MXFP4_MOE", "Q8_0"]}


@pytest.fixture(scope="module")
def convert(tmp_path_factory):
    log = tmp_path_factory.mktemp("converter") / "log"
    command = sys.executable, "-c", CONVERT, llama_cpp_source()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}

    def run(folder, *flags):
        path = folder.with_suffix(".gguf")
        print(folder, "--outtype f32 --outfile", path, *flags, file=converter.stdin, flush=True)
        assert converter.stdout.readline() == "converted\n", log.read_text()[-3000:]
        return path

    with log.open("w") as errors, subprocess.Popen(command, stderr=errors, **pipes) as converter:
        yield run


def converted(variants):
    """Leave out Qwen4 MoE, whose name the converter does not know, and DeepSeek V4 and V4.1.

    It takes those two only in their makers' layout.
    """
    return [x for x in variants if x not in ("qwen4_moe", "deepseek_v4", "deepseek_v41")]


def flags_for(variant):
    """Tiny models have no draft layer, whatever their configs say by default."""
    has_drafts = "linear_key_head_dim" in settings_of(variant) or variant.startswith("glm")
    return ["--no-mtp"] if has_drafts else []


def assert_same_logits(path, model):
    tokens = random.Random(0).choices([*range(258), *[1] * 30], k=70)
    checkpoints = [open_checkpoint(str(source), "none") for source in (path, model.path)]
    theirs, ours = (Stages(Cpu(1), each, chunk=128).logits((0, 0, tokens)) for each in checkpoints)
    assert_matches(theirs, ours)
    assert_matches(theirs, model.logits(tokens))
    assert checkpoints[0].shape.layers == checkpoints[1].shape.layers


@pytest.mark.parametrize(
    "variant", [*converted(VARIANTS), "glm4_moe-air", "glm4_moe_lite", "gemma4-dense"]
)
def test_a_gguf_from_the_converter_gives_the_logits_of_its_safetensors(
    tiny, convert, tmp_path, variant
):
    folder = shutil.copytree(tiny(variant).path, tmp_path / "model")
    assert_same_logits(convert(folder, *flags_for(variant)), tiny(variant))


def test_deepseek_v4_from_its_makers_layout_gives_the_logits_of_its_safetensors(
    tiny, convert, tmp_path
):
    """The converter would round FP8 to Q8_0, and ggml the inputs of the experts in MXFP4."""
    settings = settings_of("deepseek_v4")
    model = as_published(tiny("deepseek_v4"), settings, tmp_path / "model", has_fp8=False)
    checkpoint = open_checkpoint(str(convert(model.path)), "none")
    tokens = random.Random(0).choices(range(258), k=140)
    logits = Stages.reference(checkpoint, chunk=256).logits((0, 0, tokens))
    assert_matches(logits, model.logits(tokens))


@pytest.mark.parametrize("variant", ["glm4_moe", "gpt_oss", "qwen3_5_moe"])
def test_the_converters_fused_layouts_give_the_same_logits(tiny, convert, tmp_path, variant):
    folder = shutil.copytree(tiny(variant).path, tmp_path / "model")
    fused = "--fuse-qkv" if variant in ("glm4_moe", "gpt_oss") else "--fuse-gate-up-exps"
    path = convert(folder, fused, *flags_for(variant))
    role = "attn_qkv.bias" if fused == "--fuse-qkv" else "ffn_gate_up_exps.weight"
    assert f"blk.1.{role}" in read_header(path).tensors
    assert_same_logits(path, tiny(variant))


@pytest.mark.parametrize(
    "variant", ["glm4_moe", "glm5_next", "qwen3_next", "qwen3_5_moe", "qwen4_exp"]
)
def test_the_converters_side_file_holds_the_draft_layer_of_the_safetensors(
    tiny, convert, tmp_path, variant
):
    folder = shutil.copytree(tiny(variant).path, tmp_path / "model")
    with_draft_layer(folder)
    model = open_checkpoint(str(folder), "none")
    search = DraftSearch(str(folder), model.family, model.config, "none")
    ours, theirs = (search.open(x).tensors for x in ("auto", str(convert(folder, "--mtp"))))
    assert ours.keys() == theirs.keys()
    for name in ours:
        assert np.array_equal(read_bytes(ours[name]), read_bytes(theirs[name])), name


@pytest.mark.parametrize("family", converted(FAMILIES))
def test_a_converted_and_quantised_gguf_gives_libllamas_logits(convert, tmp_path, family):
    settings = settings_of(family)
    changes = dict(WIDE)
    changes |= {key: size for key, size in AS_LLAMA_CPP_NEEDS.items() if key in settings}
    if "truncate" in (rope := settings.get("rope_parameters", {})):  # which llama.cpp ignores
        changes["rope_parameters"] = rope | {"truncate": True}
    for budget in settings.keys() & {"indexer_budget", "index_topk"}:
        changes[budget] = 128  # or rounding would change which keys a query reads
    model = make_tiny(family, tmp_path / "model", **changes)
    source = convert(model.path, *flags_for(family))
    assert errors_beside_libllama(open_checkpoint(str(source), "none")).max() < 2e-3
    for kind in USUAL_FORMATS.get(family, ["Q4_K_M", "Q8_0"]):
        path, options = tmp_path / f"{kind}.gguf", llama_cpp.llama_model_quantize_default_params()
        options.ftype, options.nthread = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}"), 1
        assert not llama_cpp.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(options))
        errors = errors_beside_libllama(open_checkpoint(str(path), "none"))
        # Both round each product's input to 8 bits. Once a last bit tips that, they round apart,
        # and tokens with a near tie go to other experts.
        assert np.median(errors) < 0.05


@functools.cache
def vocabulary(name):
    """Its metadata, and llama.cpp's test texts with the ids that they should get."""
    path = llama_cpp_source() / "models" / f"ggml-vocab-{name}.gguf"
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    assert len(lines) > 40
    ids = ([*map(int, line.split())] for line in lines)
    return read_header(path).metadata, dict(zip(texts, ids, strict=False))


@pytest.mark.parametrize(
    "name",
    [
        *("gemma-4", "gpt-2", "llama-bpe", "llama-spm", "qwen2", "qwen35", "refact", "starcoder"),
        *("command-r", "deepseek-coder", "deepseek-llm", "falcon", "mpt"),  # left to libllama
    ],
)
def test_a_tokenizer_from_gguf_gives_the_ids_that_llama_cpp_expects(name):
    metadata, expected = vocabulary(name)
    tokenizer = tokenizer_from_gguf(metadata, name)
    for text, ids in expected.items():
        assert encode(tokenizer, text) == ids, text


def test_llama_3_gets_its_ids_and_its_bos_from_a_gguf_that_names_no_pre_tokenizer():
    metadata, expected = vocabulary("llama-bpe")
    unsaid = "tokenizer.ggml.pre", "tokenizer.ggml.add_bos_token"
    metadata = {key: value for key, value in metadata.items() if key not in unsaid}
    tokenizer = tokenizer_from_gguf(metadata, "old")
    assert all(tokenizer.encode(text).ids == ids for text, ids in expected.items())
    assert adds_bos(metadata)


PIECES = [
    *(
        "word",
        "Word",
        "WORD",
        "naïve",
        "слово",
        "中文",
        "かな",
        "it's",
        "WE'LL",
        "7",
        "123456",
        "٣",
    ),
    *(" ", "  ", "\n", "\r\n", "\t", ".", "://", "_", "$", "(", "—", "😀", "get", "Element"),
]
ENDS = ["<|return|>", "<|call|>", "<|end|>", "<|observation|>", "[e~[", "[EOS]", "<|im_end|>"]


@pytest.mark.parametrize(
    "pre",
    [
        *("gpt-4o", "glm4", "glm5", "chatglm-bpe", "deepseek-v3", "joyai-llm", "kimi-k2"),
        *("minimax-m2", "tekken", "pixtral", "flint", "tekken-num3", "seed-coder"),
    ],
)
def test_a_pre_tokenizer_gives_libllamas_ids_and_end_tokens(tmp_path, pre):
    """llama.cpp ships no vocabulary of these families, so both cut text for Llama 3's."""
    whole, expected = vocabulary("llama-bpe")
    tokens = [*whole["tokenizer.ggml.tokens"][: -len(ENDS)], *ENDS]
    metadata = {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": tuple(tokens),
        "tokenizer.ggml.merges": tuple(whole["tokenizer.ggml.merges"]),
        "tokenizer.ggml.token_type": list(whole["tokenizer.ggml.token_type"]),
        "tokenizer.ggml.bos_token_id": tokens.index("<|begin_of_text|>"),
        "tokenizer.ggml.eos_token_id": tokens.index("<|end_of_text|>"),
        "tokenizer.ggml.eom_token_id": tokens.index("<|observation|>"),
    }
    write_gguf(path := tmp_path / "vocabulary.gguf", FAMILY_CONFIGS["llama"], [], metadata)
    theirs = llama_cpp.Llama(str(path), vocab_only=True, verbose=False)
    codec, rng = load_codec(str(path)), random.Random(0)

    texts = [*expected, *("".join(rng.choices(PIECES, k=8)) for _ in range(500))]
    if pre in ("kimi-k2", "flint"):  # llama.cpp ends no word at a capital, as their makers do
        texts = [text.lower() for text in texts]
    for text in texts:
        assert codec.encode_text(text) == theirs.tokenize(text.encode(), special=True), text
    is_end = functools.partial(llama_cpp.llama_vocab_is_eog, theirs._model.vocab)
    assert codec.stop_tokens == set(filter(is_end, range(len(tokens))))
