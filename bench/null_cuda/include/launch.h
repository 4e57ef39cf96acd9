// `kernel<<<grid, block, bytes, stream>>>(x)` becomes `kernel(x), launch(grid, block, bytes, stream)`,
// and the kernel's body becomes a call of `name_kernel`.
#pragma once

#include <cuda_runtime_api.h>

namespace null_cuda {

// `name` must be a string literal, since it is kept and compared by its address.
void name_kernel(const char * name);

// Counts the kernel that this thread named last.
void launch(dim3 grid, dim3 block, size_t shared_bytes = 0, cudaStream_t stream = nullptr);

}  // namespace null_cuda
