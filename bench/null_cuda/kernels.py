"""Rewrites CUDA source as plain C++, with the same host code and with empty kernels."""

import re

_STRING = r'"(?:\\.|[^"\\\n])*"'
_STRING_OR_COMMENT = re.compile(rf"{_STRING}|//[^\n]*|/\*.*?\*/", re.DOTALL)
_QUALIFIER = re.compile(r"\b__(global|device)__\b")
_END_OF_HEAD = re.compile(r"[;{]")
_LAUNCH = re.compile(r"<<<(.*?)>>>[\s\\]*\(", re.DOTALL)
# Without this macro, ggml launches every kernel with the angle brackets.
_NVCC_ONLY = re.compile(r"#\s*(include <cooperative_groups[^>]*>|define GGML_CUDA_USE_PDL)")
_BODIES = {"global": "null_cuda::name_kernel(__PRETTY_FUNCTION__);", "device": "__builtin_trap();"}


def without_kernels(source: str) -> str:
    """Return CUDA source as C++ for g++, with empty kernels and with launches as plain calls.

    Its lines keep their numbers, for ggml's assertions.
    """
    source = _STRING_OR_COMMENT.sub(_blank_comment, source)
    return _NVCC_ONLY.sub("", _replace_launches(_empty_bodies(source)))


def _blank_comment(match: re.Match[str]) -> str:
    """Return a matched string literal as it is, and of a matched comment only its newlines."""
    return match[0] if match[0].startswith('"') else "\n" * match[0].count("\n")


def _empty_bodies(source: str) -> str:
    """Replace the body of each function that runs only on the card, and keep the line count.

    A `__global__` kernel then only reports its name, and a `__device__` function traps.
    """
    pieces: list[str] = []
    copied_to = 0
    for qualifier in _QUALIFIER.finditer(source):
        end_of_head = _END_OF_HEAD.search(source, qualifier.end())
        if qualifier.start() < copied_to or not end_of_head or end_of_head[0] != "{":
            continue
        opening = end_of_head.start()
        head = source[source.rfind("\n", 0, qualifier.start()) + 1 : opening]
        if not _is_device_function(head):
            continue
        closing = _closing_bracket(source, opening)
        newline = "\\\n" if "\\\n" in head else "\n"  # the former continues a macro
        newlines = newline * source.count("\n", opening, closing)
        pieces += source[copied_to : opening + 1], _BODIES[qualifier[1]], newlines
        copied_to = closing
    return "".join(pieces) + source[copied_to:]


def _is_device_function(head: str) -> bool:
    """Return whether the text before a brace begins a function that the host cannot call."""
    name, parenthesis, _ = head.partition("(")
    is_function = bool(parenthesis) and not head.rstrip().endswith("=")
    is_for_host = "__host__" in name or "constexpr" in name
    return is_function and not is_for_host and not head.lstrip().startswith("#")


def _replace_launches(source: str) -> str:
    """Rewrite each `kernel<<<config>>>(args)` as `kernel(args), null_cuda::launch(config)`."""
    while launch := _LAUNCH.search(source):
        opening = launch.end() - 1
        end = _closing_bracket(source, opening) + 1
        call = f"{source[opening:end]}, null_cuda::launch({launch[1]})"
        source = source[: launch.start()] + call + source[end:]
    return source


def _closing_bracket(source: str, opening: int) -> int:
    """Return the index of the bracket that closes the brace or parenthesis at `opening`.

    Brackets in strings do not count, and nor do those in any branch of an #if but the first.
    """
    pair = "{}" if source[opening] == "{" else "()"
    tokens = re.compile(rf"^[ \t]*#[ \t]*(if|elif|else|endif)|{_STRING}|[{pair}]", re.MULTILINE)
    is_past_first_branch: list[bool] = []  # for each #if that is open
    depth = 0
    for token in tokens.finditer(source, opening):
        if token[1] == "if":
            is_past_first_branch.append(False)
        elif token[1] and is_past_first_branch:
            is_past_first_branch.pop()
            if token[1] != "endif":
                is_past_first_branch.append(True)
        elif token[0] in pair and not any(is_past_first_branch):
            depth += 1 if token[0] == pair[0] else -1
            if not depth:
                return token.start()
    raise ValueError(f"This bracket is never closed: {source[opening : opening + 200]}")
