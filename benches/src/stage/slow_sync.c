// Preloaded into the daemon, this gives it a disk on which every sync takes 50 ms more.
#include <sys/syscall.h>
#include <unistd.h>

static int slowly(long call, int file) {
    usleep(50 * 1000);
    return syscall(call, file);
}

int fsync(int file) { return slowly(SYS_fsync, file); }
int fdatasync(int file) { return slowly(SYS_fdatasync, file); }
