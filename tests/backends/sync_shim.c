/* Preloaded, this reports on standard output when a marked body is written and when its file is
   synced. Syncs are slowed, so that a confirmation that does not wait for one overtakes it. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <string.h>
#include <unistd.h>

static int marked_file = -1;

static void report(const char *line) { write(1, line, strlen(line)); }

ssize_t pwrite64(int file, const void *data, size_t size, off64_t offset) {
    ssize_t (*real)(int, const void *, size_t, off64_t) = dlsym(RTLD_NEXT, "pwrite64");
    if (memmem(data, size, "MARKED", 6)) {
        marked_file = file;
        report("written\n");
    }
    return real(file, data, size, offset);
}

ssize_t pwrite(int file, const void *data, size_t size, off_t offset) {
    return pwrite64(file, data, size, offset);
}

static int slow_sync(const char *name, int file) {
    int (*real)(int) = dlsym(RTLD_NEXT, name);
    usleep(20000);
    int result = real(file);
    if (file == marked_file) report("synced\n");
    return result;
}

int fsync(int file) { return slow_sync("fsync", file); }
int fdatasync(int file) { return slow_sync("fdatasync", file); }
