"""Decide whether to refuse or to ignore a field that a request's API does not have."""

import functools
import itertools
import re
from collections.abc import Iterable, Mapping
from typing import Any

import structlog

from evener.errors import InputError

# These would change the reply. Each maps to the values at which it would not.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    # Fields of one of our APIs, which are refused only in the others.
    "add_generation_prompt": (True,),
    "chat_template_kwargs": ({},),
    "continue_final_message": (False,),
    "echo": (False,),
    "enable_thinking": (),
    "grammar": ("",),
    "input": (),
    "instructions": ("",),
    "json_schema": (),
    "logprobs": (False,),
    "max_completion_tokens": (),
    "max_output_tokens": (),
    "max_tokens": (),
    "messages": ([],),
    "n": (1,),
    "n_cmpl": (1,),
    "n_indent": (0,),
    "n_probs": (0,),
    "output_config": ({},),
    "output_format": (),
    "post_sampling_probs": (False,),
    "previous_response_id": (),
    "prompt": (),
    "reasoning": (),
    "reasoning_effort": (),
    "response_format": ({"type": "text"},),
    "stop": ([],),
    "stop_sequences": ([],),
    "suffix": ("",),
    "system": ("", []),
    "t_max_predict_ms": (0, -1),
    "thinking": (),
    "tool_choice": ("auto", "none"),
    "tools": ([],),
    "top_logprobs": (0,),
    # OpenAI's and Anthropic's.
    "audio": (),
    "background": (False,),
    "best_of": (1,),
    "compaction": (),
    "container": (),
    "conversation": (),
    "function_call": ("none",),
    "functions": ([],),
    "mcp_servers": ([],),
    "modalities": (["text"],),
    "moderation": (),
    "thread": (),
    "web_search_options": (),
    # llama-server's.
    "adaptive_target": (-1,),
    "dynatemp_range": (0,),
    "grammar_lazy": (False,),
    "lora": ([],),
    "min_keep": (0, 1),
    "mirostat": (0,),
    "reasoning_budget_message": ("",),
    "reasoning_format": ("auto", "deepseek", "parsed"),
    # vLLM's and SGLang's.
    "allowed_token_ids": (),
    "bad_words": ([],),
    "chat_template": (),
    "custom_logit_processor": (),
    "documents": ([],),
    "ebnf": (),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "include_stop_str_in_output": (False,),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "lora_path": (),
    "min_new_tokens": (0,),
    "min_tokens": (0,),
    "no_stop_trim": (False,),
    "prompt_embeds": (),
    "prompt_logprobs": (),
    "regex": (),
    "separate_reasoning": (True,),
    "skip_special_tokens": (True,),
    "stop_regex": ([],),
    "stop_token_ids": ([],),
    "structural_tag": (),
    "structured_outputs": (),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
    # Ollama's, and other servers' samplers.
    "banned_strings": ([],),
    "format": ("",),
    "mirostat_mode": (0,),
    "no_repeat_ngram_size": (0,),
    "options": ({},),
    "smoothing_factor": (0,),
    "tfs_z": (1,),
    "top_a": (0,),
}
# These are for a provider's records and caches, so ignoring them is not worth a warning.
_BOOKKEEPING = {
    "cache_control",
    "client_metadata",
    "metadata",
    "prompt_cache_key",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
}

log = structlog.get_logger()


def check_other_fields(fields: Mapping[str, Any]) -> None:
    """Raise for an unsupported field that would change the reply, and warn of unknown ones.

    `fields` are those of a body that its route does not define. An unsupported field passes if its
    value changes nothing, as `n: 1` does. So does bookkeeping such as `user`, with no warning.
    """
    others = {name: value for name, value in fields.items() if value is not None}
    for name in sorted(others.keys() & _UNSUPPORTED.keys()):
        if others[name] not in _UNSUPPORTED[name]:
            raise InputError(f"Evener does not support '{name}' on this route. Leave it out.")
    ignored = others.keys() - _UNSUPPORTED.keys() - _BOOKKEEPING
    _log_names("a request has fields that Evener ignores", ignored)


def log_left_out_tools(kinds: Iterable[str]) -> None:
    """Warn that the model is not offered a request's tools of these types."""
    _log_names("a request has types of tools that the model is not offered", set(kinds))


def _log_names(event: str, names: Iterable[str]) -> None:
    """Log the warning `event` with up to 32 of the names, unless that would be a repeat."""
    # A name may be anything, and a client's own text stays out of the log.
    some = itertools.islice(names, 32)
    if plain := sorted(name for name in some if re.fullmatch(r"[a-z][a-z_0-9]{0,39}", name)):
        _warn_once(event, ", ".join(plain))


@functools.lru_cache(maxsize=256)
def _warn_once(event: str, names: str) -> None:
    """Log a warning. The cache on this function drops repeats."""
    log.warning(event, names=names)
