// The experts that each token chooses. They depend only on its layer and its position, so two
// engines that run the same tokens get the same routing.
#pragma once

#include "ggml.h"

namespace null_cuda {

// If `node` picks a layer's experts, returns the router's weights, and otherwise null.
const ggml_tensor * router_weights(const ggml_tensor * node);

// Writes the ids of that layer's next tokens to `node`.
void route(const ggml_tensor * node, const ggml_tensor * weights);

}  // namespace null_cuda
