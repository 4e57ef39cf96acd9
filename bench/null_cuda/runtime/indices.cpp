#include "indices.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "counts.h"
#include "ggml-cpu.h"
#include "ggml-impl.h"
#include "memory.h"
#include "routing.h"

namespace null_cuda {

namespace {

using Tensors = std::unordered_set<const ggml_tensor *>;

constexpr int64_t MAX_INDEX_ELEMENTS = 1 << 20;  // room for the ids of a chunk of 32,768 tokens
constexpr int64_t MAX_LOGIT_ROWS = 16;
constexpr size_t MAX_KEPT_PLANS = 4096;

bool is_view(const ggml_tensor * node) {
    return ggml_op_is_empty(node->op);
}

bool is_launched(const ggml_tensor * node) {
    return !is_view(node) && !ggml_is_empty(node) && (node->flags & GGML_TENSOR_FLAG_COMPUTE);
}

bool is_integer(const ggml_tensor * tensor) {
    return tensor->type == GGML_TYPE_I32 || tensor->type == GGML_TYPE_I64;
}

// Whether the tensor outlasts the graph, as a pool, a table or a cache does.
bool is_stored(const ggml_tensor * tensor) {
    return (tensor->view_src ? tensor->view_src : tensor)->op == GGML_OP_NONE;
}

// The operands whose values a node reads. CPY and SET_ROWS also list their targets as sources.
std::vector<const ggml_tensor *> operands(const ggml_tensor * node) {
    const int count = node->op == GGML_OP_CPY ? 1 : node->op == GGML_OP_SET_ROWS ? 2 : GGML_MAX_SRC;
    std::vector<const ggml_tensor *> result;
    std::copy_if(node->src, node->src + count, std::back_inserter(result),
                 [](auto * x) { return x; });
    return result;
}

// A tensor of which a node uses only the slices that `ids` name.
struct Indexed {
    const ggml_tensor * tensor = nullptr;
    const ggml_tensor * ids = nullptr;
};

Indexed indexed_by(const ggml_tensor * node) {
    switch (node->op) {
        case GGML_OP_MUL_MAT_ID: return {node->src[0], node->src[2]};
        case GGML_OP_ADD_ID: return {node->src[1], node->src[2]};
        case GGML_OP_GET_ROWS: return {node->src[0], node->src[1]};
        case GGML_OP_SET_ROWS: return {node, node->src[1]};
        default: return {};
    }
}

int64_t id_at(const ggml_tensor * ids, int64_t i0, int64_t i1, int64_t i2) {
    const void * at =
        static_cast<char *>(ids->data) + i0 * ids->nb[0] + i1 * ids->nb[1] + i2 * ids->nb[2];
    return ids->type == GGML_TYPE_I64 ? *static_cast<const int64_t *>(at)
                                      : *static_cast<const int32_t *>(at);
}

// Adds the experts that a product's ids name. CUDA's kernels need a token's ids to be valid and
// distinct.
void add_experts(const ggml_tensor * node, std::vector<Range> & ranges) {
    const auto [stack, ids] = indexed_by(node);
    const int axis = node->op == GGML_OP_MUL_MAT_ID ? 2 : 1;
    const std::string name = ggml_op_name(node->op);
    std::vector<int64_t> last_token(stack->ne[axis], -1);
    for (int64_t token = 0; token < ids->ne[1]; token++) {
        for (int64_t choice = 0; choice < ids->ne[0]; choice++) {
            const int64_t id = id_at(ids, choice, token, 0);
            if (id < 0 || id >= stack->ne[axis]) {
                report_fault("bad id: " + name + " is given a slot outside its stack",
                             std::to_string(id) + " of " + std::to_string(stack->ne[axis]));
                continue;
            }
            if (last_token[id] == token && node->op == GGML_OP_MUL_MAT_ID) {
                report_fault("bad id: " + name + " is given a slot twice for one token",
                             std::to_string(id));
            }
            if (last_token[id] < 0) {
                const char * expert = static_cast<char *>(stack->data) + id * stack->nb[axis];
                ranges.emplace_back(expert, stack->nb[axis], ggml_op_name(node->op));
            }
            last_token[id] = token;
        }
    }
}

// Adds the rows that the ids of a GET_ROWS or a SET_ROWS name, and returns whether all of them
// exist.
bool add_rows(const ggml_tensor * node, std::vector<Range> & ranges) {
    const auto [tensor, ids] = indexed_by(node);
    const size_t row_bytes = ggml_row_size(tensor->type, tensor->ne[0]);
    for (int64_t i3 = 0; i3 < tensor->ne[3]; i3++) {
        for (int64_t i2 = 0; i2 < tensor->ne[2]; i2++) {
            const char * matrix =
                static_cast<char *>(tensor->data) + i2 * tensor->nb[2] + i3 * tensor->nb[3];
            for (int64_t at = 0; at < ids->ne[0]; at++) {
                const int64_t row = id_at(ids, at, i2 % ids->ne[1], i3 % ids->ne[2]);
                if (row < 0 || row >= tensor->ne[1]) {
                    report_fault(std::string("bad id: ") + ggml_op_name(node->op) +
                                     " is given a row outside its tensor",
                                 std::to_string(row) + " of " + std::to_string(tensor->ne[1]));
                    return false;
                }
                ranges.emplace_back(matrix + row * tensor->nb[1], row_bytes,
                                    ggml_op_name(node->op));
            }
        }
    }
    return true;
}

// One of Evener's own kernels that gives indices. `triton_kernels.py` works them out.
bool is_index_kernel(const ggml_tensor * node) {
    return node->op == GGML_OP_CUSTOM && is_integer(node);
}

// Runs one node with ggml's CPU kernels, which can reach the null device's memory.
void evaluate(ggml_tensor * node) {
    ggml_cgraph graph = {};
    graph.size = graph.n_nodes = 1;
    graph.nodes = &node;
    ggml_cplan plan = ggml_graph_plan(&graph, 1, nullptr);
    std::vector<uint8_t> scratch(plan.work_size);
    plan.work_data = scratch.data();
    GGML_ASSERT(ggml_graph_compute(&graph, &plan) == GGML_STATUS_SUCCESS);
}

// Stale ids in an output would read as NaN, and Evener takes logits that are all zero for a fault.
void make_plausible(ggml_tensor * output) {
    memory::fill(output->data, 0, ggml_nbytes(output));
    if (output->type == GGML_TYPE_F32 && ggml_nrows(output) <= MAX_LOGIT_ROWS) {
        for (int64_t row = 0; row < ggml_nrows(output); row++) {
            static_cast<float *>(output->data)[row * output->ne[0]] = 1;
        }
    }
}

bool is_index_arithmetic(const ggml_tensor * node) {
    switch (node->op) {
        case GGML_OP_ADD:
        case GGML_OP_SUB:
        case GGML_OP_MUL:
        case GGML_OP_DIV:
        case GGML_OP_SCALE:
        case GGML_OP_CLAMP:
        case GGML_OP_UNARY:
        case GGML_OP_SUM_ROWS:
        case GGML_OP_CUMSUM:
        case GGML_OP_CPY:
        case GGML_OP_CONT:
        case GGML_OP_DUP:
        case GGML_OP_CONCAT:
        case GGML_OP_REPEAT:
        case GGML_OP_GET_ROWS:
        case GGML_OP_SET_ROWS:
        case GGML_OP_ARANGE:
        case GGML_OP_FILL:
            return ggml_nelements(node) <= MAX_INDEX_ELEMENTS && !ggml_is_quantized(node->type);
        default: return false;
    }
}

// Follows values through a graph. Whatever comes from outside it is taken to hold real values.
class Values {
  public:
    explicit Values(const ggml_cgraph & graph) {
        for (int i = 0; i < graph.n_nodes; i++) {
            trace(graph.nodes[i]);
        }
        for (int i = graph.n_nodes - 1; i >= 0; i--) {
            if (const ggml_tensor * node = graph.nodes[i];
                is_needed(node) && !router_weights(node)) {
                for (const ggml_tensor * operand : operands(node)) {
                    if (!is_index_kernel(node) || is_integer(operand)) {
                        needed_.insert(operand);
                    }
                }
            }
        }
    }

    bool is_known(const ggml_tensor * tensor) const { return !unknown_.count(tensor); }
    bool is_needed(const ggml_tensor * tensor) const { return needed_.count(tensor); }
    bool is_output(const ggml_tensor * tensor) const { return outputs_.count(tensor); }

  private:
    void trace(const ggml_tensor * node) {
        if (node->flags & GGML_TENSOR_FLAG_OUTPUT) {
            outputs_.insert(node->view_src ? node->view_src : node);
        }
        if (router_weights(node) || is_index_kernel(node)) {
            needed_.insert(node);
            return;
        }
        bool is_computable = is_view(node) || is_index_arithmetic(node);
        bool follows_from_ids = false;
        for (const ggml_tensor * operand : operands(node)) {
            is_computable &= is_known(operand);
            follows_from_ids |= is_integer(operand) || from_ids_.count(operand);
        }
        if (!is_computable) {
            unknown_.insert(node);
            return;
        }
        if (follows_from_ids) {
            from_ids_.insert(node);
        }
        // Floats are needed for themselves only if the host or a later graph may read them.
        const bool is_kept = is_stored(node) || (node->flags & GGML_TENSOR_FLAG_OUTPUT);
        if (!is_view(node) && (is_integer(node) || (follows_from_ids && is_kept))) {
            needed_.insert(node);
        }
    }

    Tensors unknown_;
    Tensors from_ids_;
    Tensors needed_;
    Tensors outputs_;
};

// What has to be done at each launch of one graph.
class Plan {
  public:
    explicit Plan(const ggml_cgraph & graph) {
        const Values values(graph);
        std::vector<Range> reads;
        std::vector<Range> writes;
        for (int i = 0; i < graph.n_nodes; i++) {
            ggml_tensor * node = graph.nodes[i];
            if (!is_launched(node)) {
                continue;
            }
            const Action action = action_for(node, values);
            if (action.is_indexed || action.is_evaluated || action.is_output) {
                actions_.push_back(action);
            }
            const ggml_tensor * sliced = action.is_indexed ? indexed_by(node).tensor : nullptr;
            for (const ggml_tensor * operand : operands(node)) {
                if (operand != sliced) {
                    reads.emplace_back(operand->data, ggml_nbytes(operand), ggml_op_desc(node));
                }
            }
            if (node != sliced) {
                writes.emplace_back(node->data, ggml_nbytes(node), ggml_op_desc(node));
            }
        }
        fixed_footprint = std::make_shared<Footprint>(std::move(reads), std::move(writes));
    }

    std::shared_ptr<const Footprint> fixed_footprint;

    // Returns the rest of the footprint, which depends on this launch's ids.
    std::shared_ptr<const Footprint> run() const {
        std::vector<Range> reads;
        std::vector<Range> writes;
        for (const auto & [node, router, is_indexed, is_evaluated, is_output] : actions_) {
            bool has_valid_ids = true;
            if (is_indexed && (node->op == GGML_OP_MUL_MAT_ID || node->op == GGML_OP_ADD_ID)) {
                add_experts(node, reads);
            } else if (is_indexed) {
                has_valid_ids = add_rows(node, node->op == GGML_OP_SET_ROWS ? writes : reads);
            }
            if (router) {
                route(node, router);
            } else if (is_index_kernel(node)) {
                Callback callback;
                evaluate(node);
            } else if (is_evaluated && has_valid_ids) {
                evaluate(node);
            } else if (is_output) {
                make_plausible(node);
            }
        }
        return std::make_shared<Footprint>(std::move(reads), std::move(writes));
    }

  private:
    struct Action {
        ggml_tensor * node;
        const ggml_tensor * router;  // its weights, if the node is one
        bool is_indexed;
        bool is_evaluated;
        bool is_output;
    };

    static Action action_for(ggml_tensor * node, const Values & values) {
        const auto [tensor, ids] = indexed_by(node);
        const bool has_known_ids = ids && values.is_known(ids);
        if (node->op == GGML_OP_MUL_MAT_ID && !has_known_ids) {
            report_fault("unknown ids: the null device cannot work out those of a MUL_MAT_ID",
                         "see is_index_arithmetic and router_weights in bench/null_cuda/runtime");
        }
        const bool is_evaluated = values.is_needed(node);
        const bool is_indexed =
            has_known_ids && (is_evaluated || is_stored(tensor) || node->op == GGML_OP_MUL_MAT_ID);
        return {node, router_weights(node), is_indexed, is_evaluated, values.is_output(node)};
    }

    std::vector<Action> actions_;
};

// ggml-cuda too takes two graphs with one uid to be the same. A uid of 0 says nothing.
const Plan & plan_for(const ggml_cgraph & graph) {
    static std::unordered_map<uint64_t, Plan> plans;
    if (plans.size() >= MAX_KEPT_PLANS) {
        plans.clear();
    }
    plans.erase(0);
    return plans.try_emplace(graph.uid, graph).first->second;
}

}  // namespace

Footprints compute_indices(const ggml_cgraph & graph) {
    Call call;
    const Plan & plan = plan_for(graph);
    return {plan.fixed_footprint, plan.run()};
}

}  // namespace null_cuda
