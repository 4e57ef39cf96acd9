"""Every family's GGUF against llama.cpp's own library, which shares only ggml's kernels."""

import llama_cpp
import numpy as np
import pytest

from evener.models import FAMILIES
from tests.support.models.random_gguf import FAMILY_CONFIGS
from tests.support.stages import Stages, family_model, prompt
from worker_svc.hardware import Cpu

PROMPT, DECODED = 60, 8


def llama_logits(path, tokens):
    f32 = llama_cpp.GGML_TYPE_F32
    options = {"n_ctx": 256, "n_threads": 1, "n_threads_batch": 1, "type_k": f32, "type_v": f32}
    model = llama_cpp.Llama(str(path), logits_all=True, verbose=False, **options)
    model.eval(tokens)
    logits = model.scores[: len(tokens)].copy()
    model.close()
    return logits


def test_every_family_has_a_model_here():
    assert FAMILY_CONFIGS.keys() == FAMILIES.keys()


# Both round the input of each quantised product to 8 bits, and a last bit can tip that rounding.
@pytest.mark.parametrize(("kind", "tolerance"), [("F32", 1e-4), ("Q8_0", 0.05)])
@pytest.mark.parametrize("family", FAMILY_CONFIGS)
def test_prefill_and_decode_give_libllamas_logits(tmp_path, family, kind, tolerance):
    model, tokens = family_model(tmp_path, family, {"": kind}), prompt(PROMPT + DECODED)
    stages = Stages(Cpu(1), model)
    rows = [(0, 0, tokens[:PROMPT]), *((0, at, [tokens[at]]) for at in range(PROMPT, len(tokens)))]
    ours = np.concatenate([stages.logits(row) for row in rows])
    theirs = llama_logits(model.tensors["token_embd.weight"].path, tokens)
    errors = np.linalg.norm(ours - theirs, axis=1) / np.linalg.norm(theirs, axis=1)
    # Tipped rounding can change a token's experts, so for Q8_0 the worst tenth is left out.
    assert np.quantile(errors, 1 if kind == "F32" else 0.9) < tolerance
