// Declares what nvcc would, so that g++ compiles ggml-cuda once its kernels are empty.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <cmath>
#include <type_traits>

#include "launch.h"

#undef __launch_bounds__
#define __launch_bounds__(...)
#undef __maxnreg__
#define __maxnreg__(...)
#undef __grid_constant__
#define __grid_constant__

template <class A, class B> constexpr std::common_type_t<A, B> min(A a, B b) {
    return a < b ? a : b;
}

template <class A, class B> constexpr std::common_type_t<A, B> max(A a, B b) {
    return a > b ? a : b;
}

inline float rsqrtf(float x) {
    return 1 / sqrtf(x);
}

template <class... Arguments>
cudaError_t cudaFuncSetAttribute(void (*)(Arguments...), cudaFuncAttribute, int) {
    return cudaSuccess;
}
