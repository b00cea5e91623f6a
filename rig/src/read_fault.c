// Preloaded into the daemon, this fails reads with EIO while the file READ_FAULT_CONTROL exists.
//
// That file holds "START END SUFFIX". A file whose path ends in SUFFIX cannot be read from byte START
// up to byte END, and such a directory cannot be listed. Each failure adds a byte to READ_FAULT_TALLY.
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

struct range {
    long long start, end;
};

static bool path_ends_with(int file, const char *suffix) {
    char link[32], path[PATH_MAX];
    snprintf(link, sizeof link, "/proc/self/fd/%d", file);
    ssize_t path_bytes = readlink(link, path, sizeof path);
    ssize_t suffix_bytes = strlen(suffix);
    return path_bytes >= suffix_bytes && memcmp(path + path_bytes - suffix_bytes, suffix, suffix_bytes) == 0;
}

// Leaves errno alone, because callers of readdir tell the end of a directory from a failure by it.
static bool find_bad_range(int file, struct range *bad) {
    int errno_before = errno;
    char order[512] = "", suffix[sizeof order];
    int control = open(getenv("READ_FAULT_CONTROL"), O_RDONLY | O_CLOEXEC);
    if (control >= 0) {
        syscall(SYS_read, control, order, sizeof order - 1);
        close(control);
    }
    bool is_ordered = sscanf(order, "%lld %lld %[^\n]", &bad->start, &bad->end, suffix) == 3;
    bool is_bad = is_ordered && path_ends_with(file, suffix);
    errno = errno_before;
    return is_bad;
}

static int fail(void) {
    int tally = open(getenv("READ_FAULT_TALLY"), O_WRONLY | O_APPEND | O_CLOEXEC);
    syscall(SYS_write, tally, "x", 1);
    close(tally);
    errno = EIO;
    return -1;
}

// As in the kernel, a read that runs into the bad range is cut short, and one that begins in it fails.
static ssize_t readable_bytes(struct range bad, long long position, size_t wanted) {
    if (position >= bad.end || position + (long long)wanted <= bad.start) return wanted;
    return position < bad.start ? bad.start - position : fail();
}

ssize_t pread64(int file, void *buffer, size_t wanted, off64_t position) {
    struct range bad;
    ssize_t bytes = find_bad_range(file, &bad) ? readable_bytes(bad, position, wanted) : (ssize_t)wanted;
    return bytes < 0 ? -1 : syscall(SYS_pread64, file, buffer, bytes, position);
}

ssize_t read(int file, void *buffer, size_t wanted) {
    struct range bad;
    ssize_t bytes = wanted;
    if (find_bad_range(file, &bad)) bytes = readable_bytes(bad, lseek64(file, 0, SEEK_CUR), wanted);
    return bytes < 0 ? -1 : syscall(SYS_read, file, buffer, bytes);
}

struct dirent64 *readdir64(DIR *dir) {
    struct range bad;
    if (find_bad_range(dirfd(dir), &bad)) {
        fail();
        return NULL;
    }
    struct dirent64 *(*next)(DIR *) = dlsym(RTLD_NEXT, "readdir64");
    return next(dir);
}
