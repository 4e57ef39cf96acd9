// Preloaded, this makes the host pose as one with 256 GiB of RAM, so that an engine pins its
// experts as it would beside a card. It also keeps a model file's hole from ever taking any of the
// real RAM.

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstdarg>
#include <cstdio>
#include <cstring>

namespace {

constexpr long RAM_KIB = 256L << 20;
constexpr off_t MIN_HOLE_BYTES = 1 << 30;

template <class Function> Function * real(const char * name) {
    return reinterpret_cast<Function *>(dlsym(RTLD_NEXT, name));
}

// Returns where the file's hole starts, if that is a large one, and otherwise -1.
off_t hole_of(int file) {
    struct stat status;
    if (file < 0 || fstat(file, &status) != 0 ||
        status.st_size - 512 * status.st_blocks < MIN_HOLE_BYTES) {
        return -1;
    }
    const off_t position = lseek(file, 0, SEEK_CUR);
    const off_t hole = lseek(file, 0, SEEK_HOLE);
    lseek(file, position, SEEK_SET);
    return hole;
}

int open_meminfo() {
    const int file = memfd_create("meminfo", MFD_CLOEXEC);
    for (const char * name : {"MemTotal", "MemFree", "MemAvailable"}) {
        dprintf(file, "%s: %ld kB\n", name, RAM_KIB);
    }
    for (const char * name : {"Buffers", "Cached", "Shmem", "Active", "Inactive"}) {
        dprintf(file, "%s: 0 kB\n", name);
    }
    lseek(file, 0, SEEK_SET);
    return file;
}

}  // namespace

// Anonymous pages take the hole's place, since all of those read from one shared page of zeros.
extern "C" void * mmap(void * address, size_t nbytes, int protection, int flags, int file,
                       off_t offset) {
    static const auto map = real<decltype(mmap)>("mmap");
    const off_t hole = hole_of(file);
    if (hole < 0) {
        return map(address, nbytes, protection, flags, file, offset);
    }
    void * data = map(address, nbytes, protection, flags & ~MAP_POPULATE, file, offset);
    const size_t header_bytes = std::max<off_t>(0, hole - offset);
    if (data != MAP_FAILED && header_bytes < nbytes) {
        const int zeros = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED;
        map(static_cast<char *>(data) + header_bytes, nbytes - header_bytes, protection, zeros, -1,
            0);
    }
    return data;
}

extern "C" void * mmap64(void * address, size_t nbytes, int protection, int flags, int file,
                         off64_t offset) {
    return mmap(address, nbytes, protection, flags, file, offset);
}

extern "C" int open64(const char * path, int flags, ...) {
    static const auto open_file = real<int(const char *, int, ...)>("open64");
    if (std::strcmp(path, "/proc/meminfo") == 0) {
        return open_meminfo();
    }
    va_list rest;
    va_start(rest, flags);
    const mode_t mode = va_arg(rest, mode_t);
    va_end(rest);
    // With no cgroup there is no limit on memory.
    return open_file(std::strcmp(path, "/proc/self/cgroup") == 0 ? "/dev/null" : path, flags, mode);
}
