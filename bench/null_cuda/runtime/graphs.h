#pragma once

namespace null_cuda {

// Is set while ggml-cuda launches a graph's nodes on this thread.
extern thread_local bool is_in_graph;

}  // namespace null_cuda
