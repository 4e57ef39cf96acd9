"""The binding, held to the headers of the installed ggml by the C++ compiler."""

import ctypes
import subprocess
import sysconfig

import pytest

from evener import ggml

PRELUDE = """
#include <cstddef>
#include <type_traits>
#include "ggml.h"
#include "ggml-alloc.h"
#include "ggml-backend.h"
#include "ggml-cpu.h"

template <class T> constexpr char code() {
    if constexpr (std::is_void_v<T>) return 'v';
    else if constexpr (std::is_same_v<T, const char *>) return 's';
    else if constexpr (std::is_pointer_v<T>) return 'p';
    else if constexpr (std::is_same_v<T, bool>) return 'b';
    else if constexpr (std::is_same_v<T, uint8_t>) return 'u';
    else if constexpr (std::is_same_v<T, int64_t>) return 'l';
    else if constexpr (std::is_same_v<T, size_t>) return 'z';
    else if constexpr (std::is_same_v<T, float>) return 'f';
    else if constexpr (std::is_same_v<T, ggml_init_params>) return 'I';
    else return sizeof(T) == sizeof(int) ? 'i' : '?';
}
template <class R, class... A> constexpr bool has(R (*)(A...), const char * letters) {
    const char actual[] = {code<R>(), ':', code<A>()..., 0};
    for (size_t i = 0; i < sizeof actual; i++) if (actual[i] != letters[i]) return false;
    return true;
}
"""
STRUCTS = {
    "ggml_init_params": ggml.InitParams,
    "ggml_tensor": ggml.TensorStruct,
    "ggml_backend_dev_props": ggml.DeviceProps,
    "ggml_type_traits": ggml.TypeTraits,
    "ggml_type_traits_cpu": ggml.CpuTypeTraits,
}


def claims():
    for signature, names in ggml.SIGNATURES.items():
        yield from (f'has(ggml_{name}, "{signature}")' for name in names.split())
    for name, struct in STRUCTS.items():
        yield f"sizeof({name}) == {ctypes.sizeof(struct)}"
        for field, _ in struct._fields_:
            yield f"offsetof({name}, {field}) == {getattr(struct, field).offset}"
    yield from (f"GGML_TYPE_{kind.name} == {kind}" for kind in ggml.Type)
    yield from (f"GGML_BACKEND_DEVICE_TYPE_{kind.name} == {kind}" for kind in ggml.DeviceType)
    for name, value in vars(ggml).items():
        if name.isupper() and isinstance(value, int):
            yield f"GGML_{name} == {value}"


def compile_errors(claims):
    source = PRELUDE + "".join(f"static_assert({claim});\n" for claim in claims)
    include = f"-I{sysconfig.get_path('platlib')}/include"
    command = "c++", "-std=c++17", "-fsyntax-only", include, "-xc++", "-"
    done = subprocess.run(command, input=source, capture_output=True, text=True)
    return done.stderr if done.returncode else ""


def test_every_signature_struct_and_constant_matches_the_headers():
    assert not compile_errors(claims())


@pytest.mark.parametrize("claim", ['has(ggml_mul_mat, "p:pp")', 'has(ggml_scale, "p:ppi")'])
def test_a_wrong_signature_is_noticed(claim):
    assert "static assertion failed" in compile_errors([claim]).replace("_assert", " assertion")
