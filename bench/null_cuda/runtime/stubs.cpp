// The calls that mean nothing to a device that computes nothing. Their arguments go unused.

#include "ggml.h"

#define SUCCEEDS(function)      \
    extern "C" int function() { \
        return 0;               \
    }

SUCCEEDS(cublasSetMathMode)
SUCCEEDS(cublasSetWorkspace_v2)
SUCCEEDS(cudaFuncSetAttribute)
SUCCEEDS(cudaGetLastError)
SUCCEEDS(cudaSetDeviceFlags)
SUCCEEDS(cudaStreamDestroy)

// The linker binds every other missing function to this one.
extern "C" void null_cuda_unsupported() {
    GGML_ABORT(
        "the null device lacks a CUDA call or a kernel variant: see KERNEL_VARIANTS in "
        "bench/null_cuda/build.py, and `unsupported.txt` beside the library");
}
