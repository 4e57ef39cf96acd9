// Stands in for CUB, which needs nvcc. Each of its algorithms counts as one kernel.
#pragma once

#include <tuple>

#include "launch.h"

#define CCCL_MAJOR_VERSION 3
#define CCCL_MINOR_VERSION 0

// A call with no scratch memory only asks how much is needed. The stream is the last argument.
#define NULL_CUB_ALGORITHM(function)                                                     \
    template <class... Rest>                                                             \
    static cudaError_t function(void * scratch, size_t & scratch_bytes, Rest... rest) {  \
        if (!scratch) {                                                                  \
            scratch_bytes = 256;                                                         \
            return cudaSuccess;                                                          \
        }                                                                                \
        null_cuda::name_kernel("cub_" #function "()");                                   \
        null_cuda::launch(1, 1, 0, std::get<sizeof...(Rest) - 1>(std::tuple(rest...)));  \
        return cudaSuccess;                                                              \
    }

namespace cub {

struct DeviceRadixSort {
    NULL_CUB_ALGORITHM(SortPairs)
    NULL_CUB_ALGORITHM(SortPairsDescending)
};
struct DeviceSegmentedRadixSort : DeviceRadixSort {};
struct DeviceSegmentedSort : DeviceRadixSort {};

struct DeviceScan {
    NULL_CUB_ALGORITHM(InclusiveSum)
};

struct DeviceReduce {
    NULL_CUB_ALGORITHM(Sum)
};

}  // namespace cub
