// What the cards were given, what went wrong, and how much CPU time the null device itself took.
#pragma once

#include <cstdint>
#include <mutex>
#include <string>
#include <unordered_map>

namespace null_cuda {

constexpr int CARDS = 2;

// The work that a CUDA graph can hold.
struct Work {
    std::unordered_map<const char *, int64_t> kernels;  // by name
    int64_t device_copies = 0;
    int64_t device_copy_bytes = 0;

    void add(const Work & other);
};

struct Counts {
    Work eager;     // launched call by call
    Work replayed;  // launched as part of a CUDA graph
    int64_t graph_launches = 0;
    int64_t graph_captures = 0;
    int64_t allocated_bytes = 0;  // of a card's memory
    int64_t link_copies = 0;
    int64_t upload_bytes[CARDS] = {};
    int64_t download_bytes[CARDS] = {};
    int64_t waits = 0;         // of the compute thread
    int64_t helper_waits = 0;  // of every other thread
};

extern Counts counts;  // guarded by `Call`

void count_wait();

// Notes something that would go wrong on a card. Python hears once of each distinct `kind`.
void report_fault(const std::string & kind, const std::string & detail);

// While one exists, this thread's CPU time is the null device's and not the engine's.
class Untimed {
  public:
    Untimed();
    ~Untimed();

    static bool is_active();

  private:
    int64_t start_ns_ = 0;
};

// Every entry point holds one of these while it uses the device's state.
class Call {
  public:
    Call();

  private:
    Untimed untimed_;
    std::lock_guard<std::mutex> lock_;
};

// Within a `Call`, this frees the state for Python, since a thread with the GIL may be waiting for it.
class Callback {
  public:
    Callback();
    ~Callback();
};

}  // namespace null_cuda
