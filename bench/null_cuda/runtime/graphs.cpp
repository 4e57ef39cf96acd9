// Wraps the `graph_compute` of the cards' back end and of the CPU's.

#include "graphs.h"

#include <algorithm>

#include "counts.h"
#include "ggml-backend-impl.h"
#include "ggml-cpu.h"
#include "ggml-cuda.h"
#include "ggml-impl.h"
#include "indices.h"
#include "streams.h"

namespace null_cuda {

thread_local bool is_in_graph;

namespace {

using Compute = ggml_status (*)(ggml_backend_t, ggml_cgraph *);

ggml_status compute_on_card(Compute real, ggml_backend_t backend, ggml_cgraph * graph) {
    Untimed untimed;
    const Footprints footprints = compute_indices(*graph);
    last_stream = nullptr;
    is_in_graph = true;
    const ggml_status status = real(backend, graph);
    is_in_graph = false;
    if (Stream * stream = last_stream) {
        Call call;
        stream->enqueue(footprints[0]);
        stream->enqueue(footprints[1]);
    }
    return status;
}

// The CPU's products with experts are free too.
ggml_status compute_on_cpu(Compute real, ggml_backend_t backend, ggml_cgraph * graph) {
    const auto is_product = [](const ggml_tensor * node) { return node->op == GGML_OP_MUL_MAT_ID; };
    const bool has_experts = std::any_of(graph->nodes, graph->nodes + graph->n_nodes, is_product);
    return has_experts ? GGML_STATUS_SUCCESS : real(backend, graph);
}

// Makes each back end that this device creates from now on run its graphs through `wrapper`.
template <ggml_status (*wrapper)(Compute, ggml_backend_t, ggml_cgraph *)>
void wrap(ggml_backend_dev_t device) {
    static const auto real_init = device->iface.init_backend;
    device->iface.init_backend = [](ggml_backend_dev_t device, const char * options) {
        ggml_backend_t backend = real_init(device, options);
        static const Compute real_compute = backend->iface.graph_compute;
        backend->iface.graph_compute = [](ggml_backend_t backend, ggml_cgraph * graph) {
            return wrapper(real_compute, backend, graph);
        };
        return backend;
    };
}

}  // namespace

}  // namespace null_cuda

// ggml calls this when it loads the library.
extern "C" ggml_backend_reg_t ggml_backend_init() {
    using namespace null_cuda;
    for (int card = 0; card < CARDS; card++) {
        wrap<compute_on_card>(ggml_backend_reg_dev_get(ggml_backend_cuda_reg(), card));
    }
    wrap<compute_on_cpu>(ggml_backend_reg_dev_get(ggml_backend_cpu_reg(), 0));
    return ggml_backend_cuda_reg();
}
