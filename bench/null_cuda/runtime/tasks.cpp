#include "tasks.h"

#include <algorithm>
#include <deque>
#include <set>

namespace null_cuda::tasks {

namespace {

Clock shared_clock;
std::deque<Clock> clocks;  // of every task, by its number
std::set<size_t> unfinished;
thread_local Clock * current = &shared_clock;

}  // namespace

Clock & current_clock() {
    return *current;
}

uint64_t known_to_all(size_t stream) {
    uint64_t time = shared_clock.at(stream);
    for (size_t task : unfinished) {
        time = std::min(time, clocks[task].at(stream));
    }
    return time;
}

extern "C" size_t null_cuda_submit_task() {
    Call call;
    clocks.push_back(*current);
    unfinished.insert(clocks.size() - 1);
    return clocks.size() - 1;
}

extern "C" void null_cuda_start_task(size_t task) {
    Call call;
    current = &clocks[task];
}

extern "C" void null_cuda_finish_task(size_t task) {
    Call call;
    unfinished.erase(task);
}

extern "C" void null_cuda_join_task(size_t task) {
    Call call;
    current->join(clocks[task]);
}

}  // namespace null_cuda::tasks
