#include "memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <map>

#include "counts.h"

namespace null_cuda::memory {

namespace {

struct Block {
    size_t nbytes;
    int card;
};

// Indices are never larger. A stack of experts is, and may begin with stale ids of a lent slot.
constexpr size_t MAX_COPIED_BYTES = 128 << 20;

const size_t page_bytes = sysconf(_SC_PAGESIZE);
std::map<const char *, Block> blocks;  // by their first byte
size_t peak_bytes[CARDS];

}  // namespace

void * allocate(size_t nbytes, int card) {
    if (card != PINNED && nbytes > free_bytes(card)) {
        return nullptr;
    }
    nbytes = std::max<size_t>(nbytes, 1);
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    void * data = mmap(nullptr, nbytes, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (data == MAP_FAILED) {
        return nullptr;
    }
    madvise(data, nbytes, MADV_NOHUGEPAGE);  // or each small write would take 2 MiB
    blocks[static_cast<char *>(data)] = {nbytes, card};
    if (card != PINNED) {
        peak_bytes[card] = std::max(peak_bytes[card], CARD_BYTES - free_bytes(card));
    }
    return data;
}

void release(void * data) {
    if (const auto block = blocks.extract(static_cast<char *>(data))) {
        munmap(data, block.mapped().nbytes);
    }
}

size_t free_bytes(int card) {
    size_t result = CARD_BYTES;
    for (const auto & [data, block] : blocks) {
        result -= block.card == card ? block.nbytes : 0;
    }
    return result;
}

void pin(void * data, size_t nbytes) {
    blocks[static_cast<char *>(data)] = {nbytes, PINNED};
}

void unpin(void * data) {
    blocks.erase(static_cast<char *>(data));
}

bool is_pageable(const void * data) {
    const char * byte = static_cast<const char *>(data);
    const auto next = blocks.upper_bound(byte);
    return next == blocks.begin() ||
           byte >= std::prev(next)->first + std::prev(next)->second.nbytes;
}

void copy_to_card(void * target, const void * source, size_t nbytes) {
    const char * first = static_cast<const char *>(source);
    // A step's inputs come in one copy, which may start with some pages of a mask.
    const auto starts_with_zeros = [&] {
        return *first == 0 && std::memcmp(first, first + 1, MAX_SMALL_BYTES / 4) == 0;
    };
    if (nbytes <= MAX_SMALL_BYTES || (nbytes <= MAX_COPIED_BYTES && !starts_with_zeros())) {
        std::memmove(target, source, nbytes);
    }
}

void fill(void * target, int value, size_t nbytes) {
    if (value != 0 || nbytes <= MAX_SMALL_BYTES) {
        std::memset(target, value, nbytes);
        return;
    }
    // Whole pages go back to the system, and then read as zero.
    char * begin = static_cast<char *>(target);
    const size_t head = -reinterpret_cast<uintptr_t>(begin) % page_bytes;
    const size_t tail = (nbytes - head) % page_bytes;
    std::memset(begin, 0, head);
    madvise(begin + head, nbytes - head - tail, MADV_DONTNEED);
    std::memset(begin + nbytes - tail, 0, tail);
}

extern "C" size_t null_cuda_peak_bytes(int card) {
    Call call;
    return peak_bytes[card];
}

}  // namespace null_cuda::memory
