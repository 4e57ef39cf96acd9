#include "downloads.h"

#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>

namespace null_cuda::downloads {

namespace {

const uintptr_t page_bytes = sysconf(_SC_PAGESIZE);

// The signal handler can take no lock, so it reads only atomics, in an array that never moves.
struct Guard {
    std::atomic<uintptr_t> begin;
    std::atomic<uintptr_t> end;
    std::atomic<bool> is_pending;
    std::atomic<bool> was_used;
    Clock end_time;

    uintptr_t first_page() const { return begin - begin % page_bytes; }
    uintptr_t end_page() const { return end + -end % page_bytes; }

    void protect(int protection) const {
        mprotect(reinterpret_cast<void *>(first_page()), end_page() - first_page(), protection);
    }
};

Guard guards[256];
struct sigaction earlier_handler;

void on_segmentation_fault(int, siginfo_t * info, void *) {
    const auto address = reinterpret_cast<uintptr_t>(info->si_addr);
    bool is_ours = false;
    for (Guard & guard : guards) {
        is_ours |= guard.first_page() <= address && address < guard.end_page();
        if (guard.is_pending && guard.begin <= address && address < guard.end &&
            !Untimed::is_active()) {
            guard.was_used = true;
        }
    }
    void * page = reinterpret_cast<void *>(address - address % page_bytes);
    if (!is_ours || mprotect(page, page_bytes, PROT_READ | PROT_WRITE) != 0) {
        sigaction(SIGSEGV, &earlier_handler, nullptr);  // the access then fails again, to that one
    }
}

bool install_handler() {
    struct sigaction handler = {};
    handler.sa_sigaction = on_segmentation_fault;
    handler.sa_flags = SA_SIGINFO;
    return sigaction(SIGSEGV, &handler, &earlier_handler) == 0;
}

}  // namespace

void guard(void * target, size_t nbytes, const Clock & end) {
    static const bool has_handler = install_handler();
    for (Guard & guard : guards) {
        if (has_handler && !guard.is_pending) {
            guard.begin = reinterpret_cast<uintptr_t>(target);
            guard.end = guard.begin + nbytes;
            guard.end_time = end;
            guard.is_pending = true;
            guard.protect(PROT_NONE);
            return;
        }
    }
}

void release(const Clock & host_clock) {
    for (Guard & guard : guards) {
        if (guard.is_pending && host_clock.has_passed(guard.end_time)) {
            guard.is_pending = false;
            guard.protect(PROT_READ | PROT_WRITE);
            if (guard.was_used.exchange(false)) {
                report_fault(
                    "race: the host uses pinned memory before it has waited for its download",
                    std::to_string(guard.end - guard.begin) + " bytes, found at this later wait");
            }
        }
    }
}

}  // namespace null_cuda::downloads
