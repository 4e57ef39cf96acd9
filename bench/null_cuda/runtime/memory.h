// The cards' memory is the host's, and takes no RAM until it is written. Weights are all zero, so
// that their copies can be left out, while ids, tables and positions really move.
#pragma once

#include <cstddef>

namespace null_cuda::memory {

constexpr size_t CARD_BYTES = size_t{80} << 30;
constexpr size_t MAX_SMALL_BYTES = 256 << 10;  // a copy of this size is always carried out
constexpr int PINNED = -1;                     // stands in place of a card's number

// Returns null if the card has no room.
void * allocate(size_t nbytes, int card);
void release(void * data);
size_t free_bytes(int card);

void pin(void * data, size_t nbytes);
void unpin(void * data);
bool is_pageable(const void * data);

// Leaves out a large copy whose first page is zero.
void copy_to_card(void * target, const void * source, size_t nbytes);
void fill(void * target, int value, size_t nbytes);

}  // namespace null_cuda::memory
