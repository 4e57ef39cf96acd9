// Catches the host using pinned memory before it has waited for a download to it. Until that wait
// the memory's pages are closed. Any use opens a page again, so a use of its other bytes can hide
// one.
#pragma once

#include <cstddef>

#include "streams.h"

namespace null_cuda::downloads {

// The download has ended once the host's clock has reached `end`.
void guard(void * target, size_t nbytes, const Clock & end);

// Opens the targets of those that have ended, and reports any that the host used before.
void release(const Clock & host_clock);

}  // namespace null_cuda::downloads
