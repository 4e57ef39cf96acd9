// The calls of CUDA's runtime and of cuBLAS that matter to the counts, for two H100s.

#include <cuda_runtime_api.h>

#include <cstdio>
#include <cstring>
#include <set>

#include "counts.h"
#include "downloads.h"
#include "graphs.h"
#include "launch.h"
#include "memory.h"
#include "streams.h"

using namespace null_cuda;

namespace {

thread_local int current_card;
thread_local const char * kernel_name;

Stream & stream_of(cudaStream_t handle) {
    if (handle && handle != cudaStreamPerThread) {
        return *reinterpret_cast<Stream *>(handle);
    }
    thread_local Stream * defaults[CARDS];
    Stream *& stream = defaults[current_card];
    return *(stream ? stream : stream = Stream::create(current_card));
}

Clock & clock_of(cudaEvent_t event) {
    return *reinterpret_cast<Clock *>(event);
}

template <class GraphHandle> Work & work_of(GraphHandle graph) {
    return *reinterpret_cast<Work *>(graph);
}

// Queues an operation, and returns where it is to be counted.
Work & queue_work(Stream & stream) {
    if (stream.capture) {
        return *stream.capture;
    }
    stream.enqueue();
    return counts.eager;
}

void count_kernel(const char * name, cudaStream_t stream) {
    Call call;
    queue_work(stream_of(stream)).kernels[name]++;
}

// One row unless the copy is two-dimensional.
struct Rows {
    char * data;
    size_t pitch;
    size_t width;
    size_t count;

    Rows(const void * data, size_t pitch, size_t width, size_t count)
        : data(static_cast<char *>(const_cast<void *>(data))),
          pitch(pitch),
          width(width),
          count(count) {}

    char * operator[](size_t row) const { return data + row * pitch; }

    // CUDA is done with pageable memory when the call returns, so that cannot race.
    std::vector<Range> ranges(const char * user) const {
        std::vector<Range> result;
        for (size_t row = 0; row < count && !memory::is_pageable(data); row++) {
            result.emplace_back((*this)[row], width, user);
        }
        return result;
    }
};

void transfer(Rows target, Rows source, cudaMemcpyKind kind, Stream & stream) {
    const bool is_upload = kind == cudaMemcpyHostToDevice;
    const bool is_download = kind == cudaMemcpyDeviceToHost;
    const char * user = is_upload ? "an upload" : is_download ? "a download" : "a device copy";
    stream.enqueue(std::make_shared<Footprint>(source.ranges(user), target.ranges(user)));
    for (size_t row = 0; row < source.count; row++) {
        if (is_download) {
            std::memcpy(target[row], source[row], source.width);
        } else {
            memory::copy_to_card(target[row], source[row], source.width);
        }
    }
    if (is_upload && source.width <= memory::MAX_SMALL_BYTES && !memory::is_pageable(source.data)) {
        stream.expect_unchanged(source.data, source.width);
    }
    if (is_download && memory::is_pageable(target.data)) {
        Stream::synchronize(stream.clock());
    } else if (is_download) {
        downloads::guard(target.data, target.width, stream.clock());
    }
}

cudaError_t copy(Rows target, Rows source, cudaMemcpyKind kind, cudaStream_t handle) {
    Call call;
    Stream & stream = stream_of(handle);
    const size_t nbytes = source.width * source.count;
    if (kind == cudaMemcpyDeviceToDevice) {
        Work & work = queue_work(stream);
        work.device_copies++;
        work.device_copy_bytes += nbytes;
        if (is_in_graph) {  // it is a node, which indices.cpp accounts for
            return cudaSuccess;
        }
    } else {
        counts.link_copies++;
        (kind == cudaMemcpyHostToDevice ? counts.upload_bytes
                                        : counts.download_bytes)[stream.card] += nbytes;
    }
    transfer(target, source, kind, stream);
    return cudaSuccess;
}

cudaError_t allocate(void ** data, size_t nbytes, int card) {
    Call call;
    counts.allocated_bytes += card == memory::PINNED ? 0 : nbytes;
    *data = memory::allocate(nbytes, card);
    return *data ? cudaSuccess : cudaErrorMemoryAllocation;
}

}  // namespace

void null_cuda::name_kernel(const char * name) {
    kernel_name = name;
}

void null_cuda::launch(dim3, dim3, size_t, cudaStream_t stream) {
    count_kernel(kernel_name, stream);
}

extern "C" {

// These two are for `triton_kernels.py`.
void null_cuda_launch(const char * name, cudaStream_t stream) {
    static std::set<std::string> names;  // counts keep a name by its address
    count_kernel(names.emplace(name).first->c_str(), stream);
}

void null_cuda_count_upload(int card, size_t nbytes) {
    Call call;
    counts.upload_bytes[card] += nbytes;
}

// Cards

cudaError_t cudaGetDeviceCount(int * count) {
    *count = CARDS;
    return cudaSuccess;
}

cudaError_t cudaGetDevice(int * card) {
    *card = current_card;
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int card) {
    current_card = card;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp * properties, int card) {
    *properties = {};
    std::strcpy(properties->name, "null H100");
    properties->major = 9;
    properties->pciBusID = card + 1;
    properties->totalGlobalMem = memory::CARD_BYTES;
    properties->l2CacheSize = 50 << 20;
    properties->multiProcessorCount = 132;
    properties->warpSize = 32;
    properties->maxThreadsPerBlock = 1024;
    properties->maxThreadsPerMultiProcessor = 2048;
    properties->sharedMemPerBlock = 48 << 10;
    properties->sharedMemPerBlockOptin = 227 << 10;
    properties->sharedMemPerMultiprocessor = 228 << 10;
    return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int * value, cudaDeviceAttr attribute, int) {
    *value = attribute == cudaDevAttrCooperativeLaunch;
    return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char * text, int size, int card) {
    std::snprintf(text, size, "0000:%02x:00.0", card + 1);
    return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int * version) {
    *version = CUDART_VERSION;
    return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int * blocks, const void *, int,
                                                                   size_t, unsigned) {
    *blocks = 2;
    return cudaSuccess;
}

const char * cudaGetErrorString(cudaError_t error) {
    return error == cudaErrorMemoryAllocation ? "out of memory"
                                              : "not supported by the null device";
}

// Memory

cudaError_t cudaMemGetInfo(size_t * free_bytes, size_t * total_bytes) {
    Call call;
    *free_bytes = memory::free_bytes(current_card);
    *total_bytes = memory::CARD_BYTES;
    return cudaSuccess;
}

cudaError_t cudaMalloc(void ** data, size_t nbytes) {
    return allocate(data, nbytes, current_card);
}

cudaError_t cudaMallocHost(void ** data, size_t nbytes) {
    return allocate(data, nbytes, memory::PINNED);
}

cudaError_t cudaHostAlloc(void ** data, size_t nbytes, unsigned) {
    return cudaMallocHost(data, nbytes);
}

// Freeing memory waits for the whole device, as it does in CUDA.
cudaError_t cudaFree(void * data) {
    Call call;
    Stream::synchronize_all();
    memory::release(data);
    return cudaSuccess;
}

cudaError_t cudaFreeHost(void * data) {
    return cudaFree(data);
}

// Only a kernel could copy through mapped memory. When that is refused, ggml uses plain copies.
cudaError_t cudaHostRegister(void * data, size_t nbytes, unsigned flags) {
    if (flags & cudaHostRegisterMapped) {
        return cudaErrorNotSupported;
    }
    Call call;
    memory::pin(data, nbytes);
    return cudaSuccess;
}

cudaError_t cudaHostUnregister(void * data) {
    Call call;
    Stream::synchronize_all();
    memory::unpin(data);
    return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void * target, const void * source, size_t nbytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
    return copy({target, 0, nbytes, 1}, {source, 0, nbytes, 1}, kind, stream);
}

cudaError_t cudaMemcpy2DAsync(void * target, size_t target_pitch, const void * source,
                              size_t source_pitch, size_t width, size_t height, cudaMemcpyKind kind,
                              cudaStream_t stream) {
    return copy({target, target_pitch, width, height}, {source, source_pitch, width, height}, kind,
                stream);
}

// It goes down one card's link and up the other's.
cudaError_t cudaMemcpyPeerAsync(void * target, int target_card, const void * source,
                                int source_card, size_t nbytes, cudaStream_t stream) {
    Call call;
    counts.link_copies++;
    counts.download_bytes[source_card] += nbytes;
    counts.upload_bytes[target_card] += nbytes;
    transfer({target, 0, nbytes, 1}, {source, 0, nbytes, 1}, cudaMemcpyDeviceToDevice,
             stream_of(stream));
    return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void * target, int value, size_t nbytes, cudaStream_t handle) {
    Call call;
    Stream & stream = stream_of(handle);
    queue_work(stream).device_copies++;
    if (!is_in_graph) {
        const std::vector<Range> written = {{target, nbytes, "a memset"}};
        stream.enqueue(std::make_shared<Footprint>(std::vector<Range>(), written));
        memory::fill(target, value, nbytes);
    }
    return cudaSuccess;
}

// Streams and events

cudaError_t cudaStreamCreateWithFlags(cudaStream_t * stream, unsigned) {
    Call call;
    *stream = reinterpret_cast<cudaStream_t>(Stream::create(current_card));
    return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    Call call;
    Stream::synchronize(stream_of(stream).clock());
    return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
    Call call;
    Stream::synchronize_all();
    return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t * event, unsigned) {
    *event = reinterpret_cast<cudaEvent_t>(new Clock);
    return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    delete &clock_of(event);
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    Call call;
    clock_of(event) = stream_of(stream).clock();
    return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
    Call call;
    stream_of(stream).wait_for(clock_of(event));
    return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    Call call;
    Stream::synchronize(clock_of(event));
    return cudaSuccess;
}

// CUDA graphs

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
    Call call;
    counts.graph_captures++;
    stream_of(stream).capture = std::make_unique<Work>();
    return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus * status) {
    Call call;
    *status =
        stream_of(stream).capture ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t * graph) {
    Call call;
    *graph = reinterpret_cast<cudaGraph_t>(stream_of(stream).capture.release());
    return cudaSuccess;
}

cudaError_t cudaGraphGetNodes(cudaGraph_t, cudaGraphNode_t *, size_t * count) {
    *count = 0;
    return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t * instance, cudaGraph_t graph,
                                 unsigned long long) {
    *instance = reinterpret_cast<cudaGraphExec_t>(new Work(work_of(graph)));
    return cudaSuccess;
}

cudaError_t cudaGraphExecUpdate(cudaGraphExec_t instance, cudaGraph_t graph,
                                cudaGraphExecUpdateResultInfo *) {
    work_of(instance) = work_of(graph);
    return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t instance, cudaStream_t stream) {
    Call call;
    counts.graph_launches++;
    counts.replayed.add(work_of(instance));
    stream_of(stream).enqueue();
    return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
    delete &work_of(graph);
    return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t instance) {
    delete &work_of(instance);
    return cudaSuccess;
}

cudaError_t cudaLaunchCooperativeKernel(const void *, dim3, dim3, void **, size_t,
                                        cudaStream_t stream) {
    count_kernel("cooperative_kernel()", stream);
    return cudaSuccess;
}

// cuBLAS. A handle holds only its stream, and the arguments that go unused are not declared.

int cublasCreate_v2(cudaStream_t ** handle) {
    *handle = new cudaStream_t();
    return 0;
}

int cublasDestroy_v2(cudaStream_t * handle) {
    delete handle;
    return 0;
}

int cublasSetStream_v2(cudaStream_t * handle, cudaStream_t stream) {
    *handle = stream;
    return 0;
}

#define COUNTS_AS_ONE_KERNEL(function)         \
    int function(cudaStream_t * handle) {      \
        count_kernel(#function "()", *handle); \
        return 0;                              \
    }

COUNTS_AS_ONE_KERNEL(cublasGemmBatchedEx)
COUNTS_AS_ONE_KERNEL(cublasGemmEx)
COUNTS_AS_ONE_KERNEL(cublasGemmStridedBatchedEx)
COUNTS_AS_ONE_KERNEL(cublasSgemmBatched)
COUNTS_AS_ONE_KERNEL(cublasSgemmStridedBatched)
COUNTS_AS_ONE_KERNEL(cublasSgemm_v2)
COUNTS_AS_ONE_KERNEL(cublasStrsmBatched)

}  // extern "C"
