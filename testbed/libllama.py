"""llama.cpp's own library serves as an oracle. It shares only ggml's kernels with Evener."""

import ctypes
import re

import llama_cpp
import numpy as np

from testbed.stages import Stages, prompt
from worker_svc.hardware.devices import Cpu

PROMPT, DECODED = 60, 8


def llama_logits(path, tokens):
    """Return libllama's logits at every one of `tokens`, for the GGUF at `path`, with f32 KV."""
    f32 = llama_cpp.GGML_TYPE_F32
    options = {
        "n_ctx": max(256, len(tokens)),
        "n_threads": 1,
        "n_threads_batch": 1,
        "type_k": f32,
        "type_v": f32,
    }
    model = llama_cpp.Llama(str(path), logits_all=True, verbose=False, **options)
    model.eval(tokens)
    logits = model.scores[: len(tokens)].copy()
    model.close()
    return logits


def errors_beside_libllama(model):
    """Return the relative error of Evener's logits against libllama's, for each token.

    Evener runs a prefill and then some decode steps on the CPU. `model` is an open checkpoint.
    """
    stages, tokens = Stages(Cpu(1), model), prompt(PROMPT + DECODED)
    rows = [(0, 0, tokens[:PROMPT]), *((0, at, [tokens[at]]) for at in range(PROMPT, len(tokens)))]
    ours = np.concatenate([stages.logits(row) for row in rows])
    theirs = llama_logits(model.tensors["token_embd.weight"].path, tokens)
    return np.linalg.norm(ours - theirs, axis=1) / np.linalg.norm(theirs, axis=1)


def llama_kv_bytes(path, context):
    """Return the size of the f16 KV caches that llama-server would give one slot of `context`.

    The size is read from libllama's log, and nothing is allocated.
    """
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


def llama_draft_logits(path, tokens, chained):
    """Return the logits of libllama's draft (MTP) layer, at each of `tokens` but the last.

    A row follows for each draft token in `chained`, which the layer is fed with its own last hidden
    state in place of the model's.
    """
    loading = llama_cpp.llama_model_default_params()
    loading.load_mtp = True
    model = llama_cpp.llama_model_load_from_file(bytes(path), loading)
    assert model
    vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
    width = llama_cpp.llama_model_n_embd_out(model)

    def context(kind):
        options = llama_cpp.llama_context_default_params()
        options.n_ctx, options.n_threads, options.n_threads_batch = 256, 1, 1
        options.type_k = options.type_v = llama_cpp.GGML_TYPE_F32
        options.ctx_type, options.flash_attn_type = kind, 0
        made = llama_cpp.llama_init_from_model(model, options)
        llama_cpp.llama_set_embeddings_nextn(made, True, False)
        return made

    def step(context, position, token, state=None):
        """Decode one token, with a hidden `state` if given. Return the new state and the logits."""
        batch = llama_cpp.llama_batch_ext_init(context)
        llama_cpp.llama_batch_ext_add_token(batch, 0, token)
        llama_cpp.llama_batch_ext_set_pos(batch, 0, (ctypes.c_int32 * 4)(*[position] * 4))
        llama_cpp.llama_batch_ext_set_output_logits(batch, 0, True)
        if state is not None:
            given = llama_cpp.llama_embd(np.ctypeslib.as_ctypes(state), 1, width)
            assert llama_cpp.llama_batch_ext_set_embd_state(batch, 0, given)
        assert not llama_cpp.llama_process(context, llama_cpp.LLAMA_PROCESS_TYPE_DECODE, batch)
        state = np.array(llama_cpp.llama_get_embeddings_nextn_ith(context, 0)[:width], np.float32)
        logits = np.array(llama_cpp.llama_get_logits_ith(context, 0)[:vocabulary])
        llama_cpp.llama_batch_ext_free(batch)
        return state, logits

    main, draft, logits = context(0), context(llama_cpp.LLAMA_CONTEXT_TYPE_MTP), []
    for position, token in enumerate([*tokens[1:], *chained]):
        if position < len(tokens) - 1:
            state, _ = step(main, position, tokens[position])
        state, scores = step(draft, position, token, state)
        logits.append(scores)
    for each in main, draft:
        llama_cpp.llama_free(each)
    llama_cpp.llama_model_free(model)
    return np.array(logits)
