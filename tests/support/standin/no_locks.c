/* With LD_PRELOAD, files below a folder named no-locks-ERRNO take no locks, as on Lustre without flock. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int refuses(int fd) {
    char link[64], path[4096] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    char *found = readlink(link, path, sizeof path - 1) > 0 ? strstr(path, "/no-locks-") : NULL;
    if (found) errno = atoi(found + strlen("/no-locks-"));
    return found != NULL;
}

int fcntl64(int fd, int command, ...) {
    va_list arguments;
    va_start(arguments, command);
    void *argument = va_arg(arguments, void *);
    va_end(arguments);
    int is_lock = command == F_GETLK || command == F_SETLK || command == F_SETLKW ||
                  command == F_OFD_GETLK || command == F_OFD_SETLK || command == F_OFD_SETLKW;
    int (*real)(int, int, ...) = dlsym(RTLD_NEXT, "fcntl64");
    return is_lock && refuses(fd) ? -1 : real(fd, command, argument);
}

int fcntl(int fd, int command, ...) __attribute__((alias("fcntl64")));

int flock(int fd, int operation) {
    int (*real)(int, int) = dlsym(RTLD_NEXT, "flock");
    return refuses(fd) ? -1 : real(fd, operation);
}
