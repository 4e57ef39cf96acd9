"""llama.cpp's own library as an oracle. It shares only ggml's kernels with Evener."""

import re

import llama_cpp
import numpy as np

from tests.support.stages import Stages, prompt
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


def errors_beside_libllama(model):
    """Of each token's logits, by their norm, over a prefill and some decode steps."""
    stages, tokens = Stages(Cpu(1), model), prompt(PROMPT + DECODED)
    rows = [(0, 0, tokens[:PROMPT]), *((0, at, [tokens[at]]) for at in range(PROMPT, len(tokens)))]
    ours = np.concatenate([stages.logits(row) for row in rows])
    theirs = llama_logits(model.tensors["token_embd.weight"].path, tokens)
    return np.linalg.norm(ours - theirs, axis=1) / np.linalg.norm(theirs, axis=1)


def llama_kv_bytes(path, context):
    """Of the f16 caches that llama-server would allocate for one slot. This allocates nothing."""
    lines = []
    log = llama_cpp.llama_log_callback(lambda level, text, _: lines.append(text.decode()))
    llama_cpp.llama_log_set(log, None)
    try:
        loading = llama_cpp.llama_model_default_params()
        loading.no_alloc, loading.load_mode = True, llama_cpp.LLAMA_LOAD_MODE_NONE
        loading.use_extra_bufts = False
        model = llama_cpp.llama_model_load_from_file(bytes(path), loading)
        assert model, lines[-5:]
        options = llama_cpp.llama_context_default_params()
        options.n_ctx, options.swa_full = context, False
        llama_cpp.llama_free(llama_cpp.llama_init_from_model(model, options))
        llama_cpp.llama_model_free(model)
    finally:
        llama_cpp.llama_log_set(llama_cpp._logger.llama_log_callback, None)
    sizes = re.findall(r"llama_kv_cache: size = +([\d.]+) MiB", "".join(lines))
    return sum(map(float, sizes)) * 2**20
