/* Preloaded into a daemon, this makes its storage misbehave. While the folder $DCPD_TEST_FAULTS
 * holds a file named after a call, that call fails with the errno written in the file, or waits for
 * the file to go if that is 0. Text after the number confines this to paths that contain it.
 * A call that waits creates the file "CALL.stalled" there, which the test can wait for. */
#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

static int fault(const char *call, int descriptor) {
    char path[PATH_MAX], target[PATH_MAX] = "";
    snprintf(path, sizeof path, "/proc/self/fd/%d", descriptor);
    if (readlink(path, target, sizeof target - 1) < 0)
        return 0;
    snprintf(path, sizeof path, "%s/%s", getenv("DCPD_TEST_FAULTS"), call);
    for (FILE *rule; (rule = fopen(path, "re")); usleep(2000)) {
        char text[256] = "", *pattern;
        (void)!fgets(text, sizeof text, rule);
        fclose(rule);
        int code = (int)strtol(text, &pattern, 10);
        if (!strstr(target, pattern + strspn(pattern, " ")))
            return 0;
        if (code)
            return errno = code;
        char notice[PATH_MAX + 16];
        snprintf(notice, sizeof notice, "%s.stalled", path);
        (void)mknod(notice, S_IFREG | 0600, 0);
    }
    return 0;
}

ssize_t pwrite(int descriptor, const void *data, size_t size, off_t offset) {
    return fault("pwrite", descriptor) ? -1 : syscall(SYS_pwrite64, descriptor, data, size, offset);
}

ssize_t pread(int descriptor, void *data, size_t size, off_t offset) {
    return fault("pread", descriptor) ? -1 : syscall(SYS_pread64, descriptor, data, size, offset);
}

int fsync(int descriptor) {
    return fault("fsync", descriptor) ? -1 : (int)syscall(SYS_fsync, descriptor);
}

int renameat(int folder, const char *from, int to_folder, const char *to) {
    return fault("renameat", folder) ? -1
                                     : (int)syscall(SYS_renameat2, folder, from, to_folder, to, 0);
}

int linkat(int folder, const char *from, int to_folder, const char *to, int flags) {
    return fault("linkat", folder) ? -1
                                   : (int)syscall(SYS_linkat, folder, from, to_folder, to, flags);
}

int fallocate(int descriptor, int mode, off_t offset, off_t size) {
    return fault("fallocate", descriptor)
               ? -1
               : (int)syscall(SYS_fallocate, descriptor, mode, offset, size);
}

int flock(int descriptor, int operation) {
    return fault("flock", descriptor) ? -1 : (int)syscall(SYS_flock, descriptor, operation);
}

int fchmod(int descriptor, mode_t mode) {
    return fault("fchmod", descriptor) ? -1 : (int)syscall(SYS_fchmod, descriptor, mode);
}

int fchmodat(int folder, const char *name, mode_t mode, int flags) {
    (void)flags;
    return fault("fchmod", folder) ? -1 : (int)syscall(SYS_fchmodat, folder, name, mode);
}
