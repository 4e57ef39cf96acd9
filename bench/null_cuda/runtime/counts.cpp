#include "counts.h"

#include <time.h>

#include <algorithm>
#include <atomic>
#include <set>
#include <sstream>
#include <utility>
#include <vector>

namespace null_cuda {

Counts counts;

namespace {

std::mutex state_mutex;
void (*on_fault)(const char * message);
std::set<std::string> reported_kinds;
std::atomic<int64_t> untimed_ns[2];  // of helper threads, and of the compute thread

thread_local bool is_compute_thread;
thread_local int untimed_depth;
thread_local std::vector<std::string> undelivered_faults;

int64_t thread_cpu_ns() {
    timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec * 1'000'000'000LL + now.tv_nsec;
}

// Reading this clock is a system call, and of each pair of readings one call's worth lies outside.
const int64_t clock_cost_ns = [] {
    std::vector<int64_t> costs(1001);
    for (int64_t & cost : costs) {
        const int64_t start = thread_cpu_ns();
        cost = thread_cpu_ns() - start;
    }
    std::sort(costs.begin(), costs.end());
    return costs[costs.size() / 2];
}();

int64_t total_kernels(const Work & work) {
    int64_t total = 0;
    for (const auto & [name, count] : work.kernels) {
        total += count;
    }
    return total;
}

std::string as_json(const Counts & taken) {
    Work all = taken.eager;
    all.add(taken.replayed);
    std::ostringstream json;
    const auto field = [&](const std::string & name, int64_t value) {
        json << '"' << name << "\": " << value << ", ";
    };
    field("kernels", total_kernels(all));
    field("eager_kernels", total_kernels(taken.eager));
    field("device_copies", all.device_copies);
    field("device_copy_bytes", all.device_copy_bytes);
    field("graph_launches", taken.graph_launches);
    field("graph_captures", taken.graph_captures);
    field("allocated_bytes", taken.allocated_bytes);
    field("link_copies", taken.link_copies);
    field("waits", taken.waits);
    field("helper_waits", taken.helper_waits);
    for (int card = 0; card < CARDS; card++) {
        field("upload_bytes_" + std::to_string(card), taken.upload_bytes[card]);
        field("download_bytes_" + std::to_string(card), taken.download_bytes[card]);
    }
    field("untimed_helper_ns", untimed_ns[false].exchange(0));
    field("untimed_ns", untimed_ns[true].exchange(0));

    json << "\"by_signature\": [";
    const char * separator = "";
    for (const auto & [name, count] : all.kernels) {
        json << std::exchange(separator, ", ") << "[\"" << name << "\", " << count << "]";
    }
    return "{" + json.str() + "]}";
}

}  // namespace

void Work::add(const Work & other) {
    for (const auto & [name, count] : other.kernels) {
        kernels[name] += count;
    }
    device_copies += other.device_copies;
    device_copy_bytes += other.device_copy_bytes;
}

void count_wait() {
    (is_compute_thread ? counts.waits : counts.helper_waits)++;
}

void report_fault(const std::string & kind, const std::string & detail) {
    if (reported_kinds.insert(kind).second) {
        undelivered_faults.push_back(kind + " (" + detail + ")");
    }
}

Untimed::Untimed() {
    if (untimed_depth++ == 0) {
        start_ns_ = thread_cpu_ns();
    }
}

Untimed::~Untimed() {
    if (--untimed_depth > 0) {
        return;
    }
    // Python's handler takes the GIL, so it runs only here, where no lock is held.
    for (const std::string & message : std::exchange(undelivered_faults, {})) {
        on_fault(message.c_str());
    }
    untimed_ns[is_compute_thread] += thread_cpu_ns() - start_ns_ + clock_cost_ns;
}

bool Untimed::is_active() {
    return untimed_depth > 0;
}

Callback::Callback() {
    state_mutex.unlock();
}

Callback::~Callback() {
    state_mutex.lock();
}

Call::Call() : lock_(state_mutex) {}

// The calling thread becomes the compute thread.
extern "C" void null_cuda_attach(void (*fault_handler)(const char *)) {
    is_compute_thread = true;
    on_fault = fault_handler;
}

extern "C" void null_cuda_forget_faults() {
    Call call;
    reported_kinds.clear();
}

// Returns the counts since the last call, as JSON that stays valid until the next.
extern "C" const char * null_cuda_take_counts() {
    static std::string json;
    std::lock_guard<std::mutex> lock(state_mutex);
    json = as_json(std::exchange(counts, {}));
    return json.c_str();
}

}  // namespace null_cuda
