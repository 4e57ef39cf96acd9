// The order that CUDA promises between streams, as vector clocks, and the races that it leaves.
//
// Work is carried out at once, when it is queued. But it is pending until the whole host knows that
// it has ended, and until then it races with conflicting work that no event or wait orders after
// it.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <string>
#include <vector>

#include "counts.h"

namespace null_cuda {

// Holds, for each stream, how many of its operations are known to have ended.
class Clock {
  public:
    uint64_t at(size_t stream) const { return stream < times_.size() ? times_[stream] : 0; }
    uint64_t advance(size_t stream);
    bool has_passed(const Clock & point) const;
    void join(const Clock & other);

  private:
    std::vector<uint64_t> times_;
};

struct Range {
    const char * begin;
    const char * end;
    const char * user;  // the name of the operation

    Range(const void * data, size_t nbytes, const char * user)
        : begin(static_cast<const char *>(data)), end(begin + nbytes), user(user) {}
};

// The memory that one operation uses. Each list is sorted, and its ranges do not overlap.
struct Footprint {
    std::vector<Range> reads;
    std::vector<Range> writes;

    Footprint(std::vector<Range> reads, std::vector<Range> writes);
};

class Stream {
  public:
    static Stream * create(int card);

    const int card;
    std::unique_ptr<Work> capture;  // is set while a CUDA graph is being captured

    // Queues an operation whose memory is accounted for elsewhere, as a graph's kernels' is.
    void enqueue();
    // Queues an operation, and reports a race with any other stream's pending ones.
    void enqueue(std::shared_ptr<const Footprint> footprint);
    // Reports a race if these bytes of pinned memory change before the last operation has ended.
    void expect_unchanged(const void * data, size_t nbytes);

    const Clock & clock() const { return clock_; }
    void wait_for(const Clock & event) { clock_.join(event); }

    // Blocks this thread until `point`. That is no wait if it knew already that it had passed.
    static void synchronize(const Clock & point);
    static void synchronize_all();

  private:
    struct Pending {
        uint64_t time;
        std::shared_ptr<const Footprint> footprint;
    };

    struct Upload {
        uint64_t time;
        const void * source;
        std::string bytes;  // that the source held when it was queued
    };

    Stream(int card, size_t index) : card(card), index_(index) {}
    void check(const Footprint & mine, const Stream & other) const;
    bool writes_to(const Range & range) const;
    void check_ended_uploads();
    void retire();

    const size_t index_;
    Clock clock_;
    std::deque<Pending> pending_;
    std::deque<Upload> uploads_;
};

// The stream to which this thread last queued anything.
extern thread_local Stream * last_stream;

}  // namespace null_cuda
