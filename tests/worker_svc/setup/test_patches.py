"""The changes to llama.cpp's real source. `test_real_builds.py` compiles them."""

import re

import pytest

from worker_svc.setup.hook import HOOKED_FILE
from worker_svc.setup.patches import patched_headers, patched_source
from worker_svc.setup.source import llama_cpp_source


def head_sizes(tree, files, pattern):
    texts = (path.read_text() for path in tree.glob(f"ggml/src/ggml-cuda/{files}"))
    return {int(size) for text in texts for size in re.findall(pattern, text)}


@pytest.mark.templates
@pytest.mark.parametrize("backend", ["cuda", "hip"])
def test_the_heads_that_are_offered_are_those_that_are_compiled(tmp_path, backend):
    source = llama_cpp_source()
    copy = patched_source(source, backend, tmp_path / "copy")
    kept = {64, 72, 128, 256, 512, 576}
    for kind in "mma", "tile":
        assert head_sizes(copy, f"*/fattn-{kind}*.cu", r"DECL_FATTN_\w+\((\d+)") == kept
    for name in "fattn.cu", "fattn-tile.cu":
        assert head_sizes(copy, name, r"case +(\d+):") == kept
    assert ("doorbell" in (copy / HOOKED_FILE).read_text()) == (backend == "cuda")
    assert "doorbell" not in (source / HOOKED_FILE).read_text()


@pytest.mark.parametrize(
    ("glibc", "patched"),
    [((2, 40), None), ((2, 41), ["cospi", "sinpif"]), ((2, 43), ["cospi", "sinpif", "rsqrt"])],
)
def test_a_copy_of_the_header_agrees_with_what_glibc_declares(tmp_path, glibc, patched):
    header = tmp_path / "include/crt/math_functions.h"
    header.parent.mkdir(parents=True)
    (tmp_path / "include/cuda_runtime.h").touch()
    functions = "cospi(double x)", "sinpif(float x)", "rsqrt(double x)", "rcbrt(double x)"
    header.write_text("".join(f"extern double {function};\n" for function in functions))
    copy = patched_headers(tmp_path / "include", glibc, tmp_path / "copy")
    text = copy and (copy / "crt/math_functions.h").read_text()
    assert (text and re.findall(r"(\w+)\(\w+ x\) noexcept", text)) == patched
    assert "noexcept" not in header.read_text()
