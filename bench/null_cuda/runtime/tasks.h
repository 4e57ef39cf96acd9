// What each part of the host knows to have ended on the cards.
//
// A task of a thread pool starts with what its submitter knew, and passes on what it has learnt
// only through its future. All other threads share one clock, since their locks and queues cannot
// be seen.
#pragma once

#include "streams.h"

namespace null_cuda::tasks {

// Returns the clock of the task that this thread is running, or else the shared one.
Clock & current_clock();

// Returns how many of this stream's operations every thread and unfinished task knows to have
// ended.
uint64_t known_to_all(size_t stream);

}  // namespace null_cuda::tasks
