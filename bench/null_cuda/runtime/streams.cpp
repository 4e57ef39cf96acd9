#include "streams.h"

#include <algorithm>
#include <cstring>
#include <sstream>

#include "downloads.h"
#include "tasks.h"

namespace null_cuda {

thread_local Stream * last_stream;

namespace {

std::vector<Stream *> streams;  // never freed, since a destroyed stream's work still has to end

Clock ended;  // all that any thread has waited for

std::vector<Range> merged(std::vector<Range> ranges) {
    std::sort(ranges.begin(), ranges.end(), [](auto & a, auto & b) { return a.begin < b.begin; });
    std::vector<Range> result;
    for (const Range & range : ranges) {
        if (!result.empty() && range.begin < result.back().end) {
            result.back().end = std::max(result.back().end, range.end);
        } else if (range.begin < range.end) {
            result.push_back(range);
        }
    }
    return result;
}

// Returns a range of each list such that the two overlap, or two null pointers.
std::pair<const Range *, const Range *> overlap(const std::vector<Range> & left,
                                                const std::vector<Range> & right) {
    if (left.size() > right.size()) {
        const auto [of_right, of_left] = overlap(right, left);
        return {of_left, of_right};
    }
    for (const Range & range : left) {
        const auto lies_before = [&](const Range & other) { return other.end <= range.begin; };
        const auto next = std::partition_point(right.begin(), right.end(), lies_before);
        if (next != right.end() && next->begin < range.end) {
            return {&range, &*next};
        }
    }
    return {};
}

std::string describe(const Range & range, size_t stream) {
    std::ostringstream text;
    text << range.end - range.begin << " bytes at " << static_cast<const void *>(range.begin)
         << " on stream " << stream;
    return text.str();
}

}  // namespace

uint64_t Clock::advance(size_t stream) {
    times_.resize(std::max(times_.size(), stream + 1));
    return ++times_[stream];
}

bool Clock::has_passed(const Clock & point) const {
    for (size_t stream = 0; stream < point.times_.size(); stream++) {
        if (at(stream) < point.at(stream)) {
            return false;
        }
    }
    return true;
}

void Clock::join(const Clock & other) {
    times_.resize(std::max(times_.size(), other.times_.size()));
    for (size_t stream = 0; stream < times_.size(); stream++) {
        times_[stream] = std::max(times_[stream], other.at(stream));
    }
}

Footprint::Footprint(std::vector<Range> reads, std::vector<Range> writes)
    : reads(merged(std::move(reads))), writes(merged(std::move(writes))) {}

Stream * Stream::create(int card) {
    return streams.emplace_back(new Stream(card, streams.size()));
}

void Stream::enqueue() {
    clock_.join(tasks::current_clock());
    clock_.advance(index_);
    last_stream = this;
}

void Stream::enqueue(std::shared_ptr<const Footprint> footprint) {
    enqueue();
    for (const Stream * other : streams) {
        if (other != this) {
            check(*footprint, *other);
        }
    }
    pending_.push_back({clock_.at(index_), std::move(footprint)});
}

void Stream::expect_unchanged(const void * data, size_t nbytes) {
    uploads_.push_back(
        {clock_.at(index_), data, std::string(static_cast<const char *>(data), nbytes)});
}

void Stream::check(const Footprint & mine, const Stream & other) const {
    const auto compare = [&](auto & later, const char * does, auto & earlier, const char * did) {
        if (const auto [second, first] = overlap(later, earlier); first) {
            report_fault(std::string("race: ") + second->user + does + " what " + first->user +
                             did + " on another stream, with no event or wait between them",
                         describe(*second, index_) + ", after " + describe(*first, other.index_));
        }
    };
    const uint64_t ordered_time = clock_.at(other.index_);
    for (auto each = other.pending_.rbegin(); each != other.pending_.rend(); ++each) {
        if (each->time <= ordered_time) {
            break;
        }
        compare(mine.reads, " reads", each->footprint->writes, " writes");
        compare(mine.writes, " writes", each->footprint->reads, " reads");
        compare(mine.writes, " writes", each->footprint->writes, " writes");
    }
}

bool Stream::writes_to(const Range & range) const {
    return std::any_of(pending_.begin(), pending_.end(), [&](const Pending & each) {
        return overlap({range}, each.footprint->writes).first != nullptr;
    });
}

void Stream::check_ended_uploads() {
    for (; !uploads_.empty() && uploads_.front().time <= ended.at(index_); uploads_.pop_front()) {
        const auto & [time, source, bytes] = uploads_.front();
        if (std::memcmp(source, bytes.data(), bytes.size()) == 0) {
            continue;
        }
        // A download may have written there. If that was not ordered, `check` has said so.
        const Range range(source, bytes.size(), "");
        if (std::none_of(streams.begin(), streams.end(),
                         [&](auto * x) { return x->writes_to(range); })) {
            report_fault("race: the host changes pinned memory before it has waited for its upload",
                         describe(range, index_));
        }
    }
}

void Stream::retire() {
    const uint64_t time = tasks::known_to_all(index_);
    while (!pending_.empty() && pending_.front().time <= time) {
        pending_.pop_front();
    }
}

void Stream::synchronize(const Clock & point) {
    if (tasks::current_clock().has_passed(point)) {
        return;
    }
    count_wait();
    tasks::current_clock().join(point);
    ended.join(point);
    downloads::release(ended);
    for (Stream * stream : streams) {
        stream->check_ended_uploads();
    }
    for (Stream * stream : streams) {
        stream->retire();
    }
}

void Stream::synchronize_all() {
    Clock all;
    for (const Stream * stream : streams) {
        all.join(stream->clock_);
    }
    synchronize(all);
}

}  // namespace null_cuda
