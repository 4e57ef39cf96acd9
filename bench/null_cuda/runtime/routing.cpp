#include "routing.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <vector>

#include "counts.h"

namespace null_cuda {

namespace {

// In decode, the expert of rank r among n weighs (r / n + OFFSET) ^ -SKEW, and each choice holds
// for RUN_TOKENS tokens. SKEW is chosen so that caches of half of the experts hit about as often as
// one did for the wide random model on an H100, 89%.
constexpr double SKEW = 1.3;
constexpr double OFFSET = 0.02;
constexpr int64_t RUN_TOKENS = 2;

// SplitMix64, which needs no warming up and is the same in every standard library.
class Random {
  public:
    Random(uint64_t layer, uint64_t draw) : state_(layer << 40 ^ draw) {}

    double uniform() {
        uint64_t bits = state_ += 0x9e3779b97f4a7c15;
        bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
        bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
        return std::ldexp((bits ^ bits >> 31) >> 11, -53);
    }

  private:
    uint64_t state_;
};

struct Layer {
    size_t index;
    std::vector<int32_t> by_rank;
    std::vector<double> cumulative_weight;
    int64_t routed_tokens = 0;  // in this step

    Layer(size_t index, int64_t experts) : index(index), by_rank(experts) {
        std::iota(by_rank.begin(), by_rank.end(), 0);
        Random random(index, UINT32_MAX);
        double total = 0;
        for (int64_t rank = 0; rank < experts; rank++) {
            std::swap(by_rank[rank], by_rank[rank + int64_t(random.uniform() * (experts - rank))]);
            total += std::pow(double(rank) / experts + OFFSET, -SKEW);
            cumulative_weight.push_back(total);
        }
    }

    int32_t any_expert(Random & random) const { return random.uniform() * by_rank.size(); }

    int32_t popular_expert(Random & random) const {
        const double weight = random.uniform() * cumulative_weight.back();
        const auto found =
            std::lower_bound(cumulative_weight.begin(), cumulative_weight.end(), weight);
        return by_rank[found - cumulative_weight.begin()];
    }
};

struct {
    int top_k = 0;
    int64_t position = 0;
    bool is_decode = false;
} step;

// Layers are told apart by their routers' addresses, and numbered as they are first seen.
std::map<const void *, Layer> layers;

void choose(const Layer & layer, int64_t position, int32_t * ids) {
    for (int choice = 0; choice < step.top_k; choice++) {
        const int64_t run = step.is_decode ? (position + choice) / RUN_TOKENS : position;
        Random random(layer.index, run * step.top_k + choice);
        do {
            ids[choice] = step.is_decode ? layer.popular_expert(random) : layer.any_expert(random);
        } while (std::find(ids, ids + choice, ids[choice]) != ids + choice);
    }
}

bool keeps_scores_apart(ggml_op op) {
    return op == GGML_OP_SOFT_MAX || op == GGML_OP_UNARY || op == GGML_OP_ADD ||
           op == GGML_OP_SQRT || op == GGML_OP_SCALE || op == GGML_OP_RESHAPE ||
           op == GGML_OP_VIEW || op == GGML_OP_CONT;
}

}  // namespace

// A router sorts scores that come from a product with a weight. Sparse attention's come from keys.
const ggml_tensor * router_weights(const ggml_tensor * node) {
    if (node->op != GGML_OP_ARGSORT && node->op != GGML_OP_TOP_K) {
        return nullptr;
    }
    const ggml_tensor * scores = node->src[0];
    while (keeps_scores_apart(scores->op)) {
        scores = scores->src[0];
    }
    const bool is_router = scores->op == GGML_OP_MUL_MAT && scores->src[0]->op == GGML_OP_NONE;
    return is_router ? scores->src[0] : nullptr;
}

void route(const ggml_tensor * node, const ggml_tensor * weights) {
    GGML_ASSERT(0 < step.top_k && step.top_k <= node->ne[0]);
    Layer & layer =
        layers.try_emplace(weights->data, layers.size(), node->src[0]->ne[0]).first->second;
    for (int64_t token = 0; token < ggml_nrows(node); token++) {
        auto * ids =
            reinterpret_cast<int32_t *>(static_cast<char *>(node->data) + token * node->nb[1]);
        choose(layer, step.position + layer.routed_tokens++, ids);
    }
}

// Each router takes the tokens that it sees from now on to follow each other from `position`.
extern "C" void null_cuda_begin_step(int top_k, int64_t position, bool is_decode) {
    Call call;
    step = {top_k, position, is_decode};
    for (auto & [address, layer] : layers) {
        layer.routed_tokens = 0;
    }
}

}  // namespace null_cuda
