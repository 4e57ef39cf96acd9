// The only values that the null device computes are the routers' ids and the indices that follow
// from them. They decide which memory a graph uses.
#pragma once

#include <array>
#include <memory>

#include "ggml.h"
#include "streams.h"

namespace null_cuda {

// The first part is the same at each launch of a graph, and the second depends on the ids.
using Footprints = std::array<std::shared_ptr<const Footprint>, 2>;

// Computes the graph's indices on the CPU, and returns the memory that it would use on a card.
Footprints compute_indices(const ggml_cgraph & graph);

}  // namespace null_cuda
