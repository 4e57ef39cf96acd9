// Two custom operations for ggml's CPU graphs, by which the CPU serves a card's running graph.
// `experts/doorbells.py` has the protocol, and this struct's layout.
#include <stdint.h>
#include <time.h>

struct ggml_tensor;

struct doorbell {
    int32_t rung;  // the card writes this, so it has its cache lines to itself
    int32_t padding[31];
    int32_t answered;
    int32_t was_heard;
    int64_t timeout_ns;
    int64_t heard_ns;
    int64_t busy_ns;
};

static int64_t doorbell_now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * (int64_t) 1000000000 + now.tv_nsec;
}

// The graph's other threads wait meanwhile in the barrier that follows each node.
void ggml_doorbell_wait(struct ggml_tensor * node, int thread, int threads, void * data) {
    struct doorbell * bell = (struct doorbell *) data;
    if (thread == 0) {
        const int64_t deadline_ns = doorbell_now_ns() + bell->timeout_ns;
        do {
            bell->was_heard = __atomic_load_n(&bell->rung, __ATOMIC_ACQUIRE);
            bell->heard_ns = doorbell_now_ns();
        } while (!bell->was_heard && bell->heard_ns < deadline_ns);
    }
}

// A wait that ran out is not answered, since the outputs were then computed from stale inputs.
void ggml_doorbell_post(struct ggml_tensor * node, int thread, int threads, void * data) {
    struct doorbell * bell = (struct doorbell *) data;
    if (thread == 0) {
        __atomic_store_n(&bell->answered, bell->was_heard, __ATOMIC_RELEASE);
        bell->busy_ns = doorbell_now_ns() - bell->heard_ns;
    }
}
