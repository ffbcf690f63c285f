/* A stand-in for NVIDIA's driver, built as both libnvidia-ml.so.1 and libcuda.so.1.
 *
 * Its whole state is the folder $STANDIN_GPUS, so that all processes share it and tests can change it:
 *
 *   count                     how many cards there are; MIG instances are numbered after them
 *   fail/FUNCTION             the error code that this function returns; it hangs while that is -1, and crashes at -2
 *   N/fail/FUNCTION           the same for one GPU
 *   starts                    a line for each start of the GPUs, which stop when no process has the driver open
 *   N/lost, N/error           all of its functions answer "GPU is lost", or this error code
 *   N/FIELD                   uuid, name, memory, speed, mode, numa, nvlink, parent, ...
 *   N/graphics, N/unlisted    the bytes of a desktop, and those that no listed process holds
 *   N/reserved, N/numa_node   the bytes that the driver keeps for itself; its number, if it is a NUMA node
 *   N/context                 what a process holds as soon as it opens the GPU
 *   N/pid_offset, N/as_pid    the process list as in a container; or all use under one id, as under MPS and gVisor
 *   N/use/PID                 the bytes that a process holds; it counts while that process locks the file
 *   events                    lines of "GPU TYPE DATA" to deliver
 *   records                   lines of "TIME PID GPU EVENT HELD OTHERS", written here
 */
#define _GNU_SOURCE
#include <dirent.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <time.h>
#include <unistd.h>

typedef unsigned long long u64;
enum { MOST = 64, TEXT = 96, CONTEXT_BYTES = 300000000, DESKTOP_PID = 4999999, HANG = -1, CRASH = -2 };
enum { NOT_SUPPORTED = 3, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7, TIMEOUT = 10, GPU_IS_LOST = 15 };
enum { CU_OUT_OF_MEMORY = 2, CU_NOT_INITIALIZED = 3, CU_UNAVAILABLE = 46, CU_NO_DEVICE = 100,
       CU_INVALID_DEVICE = 101, CU_INVALID_CONTEXT = 201, CU_UNKNOWN = 999 };

/* The folder */

static int open_at(int flags, const char *format, ...) {
    char path[4096];
    const char *root = getenv("STANDIN_GPUS");
    int length = snprintf(path, sizeof path, "%s/", root ? root : "/nonexistent");
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(path + length, sizeof path - length, format, arguments);
    va_end(arguments);
    return open(path, flags | O_CLOEXEC, 0666);
}

static int read_text(int fd, char *text) {
    ssize_t length = fd < 0 ? 0 : pread(fd, text, TEXT - 1, 0);
    text[length > 0 ? length : 0] = 0;
    if (fd >= 0) close(fd);
    return length > 0;
}

static long long read_number(int fd, long long otherwise) {
    char text[TEXT];
    return read_text(fd, text) ? atoll(text) : otherwise;
}

static int text_of(int gpu, const char *name, char *text) { return read_text(open_at(O_RDONLY, "%d/%s", gpu, name), text); }
static long long field(int gpu, const char *name, long long otherwise) { return read_number(open_at(O_RDONLY, "%d/%s", gpu, name), otherwise); }
static int card_count(void) { return read_number(open_at(O_RDONLY, "count"), 0); }
static int exists(int gpu) { return field(gpu, "memory", -1) >= 0; }

static int failure(int gpu, const char *function) {
    int code;
    while ((code = read_number(open_at(O_RDONLY, "fail/%s", function), 0)) == HANG) usleep(10000);
    if (code == CRASH) raise(SIGSEGV);
    if (code || gpu < 0) return code;
    if (field(gpu, "lost", 0)) return GPU_IS_LOST;
    return field(gpu, "error", 0) ?: read_number(open_at(O_RDONLY, "%d/fail/%s", gpu, function), 0);
}

#define MAY_FAIL(gpu) do { int code = failure(gpu, __func__); if (code) return code; } while (0)

/* As without persistence mode. Closing the descriptor closes the driver. */
static int open_driver(void) {
    int fd = open_at(O_RDWR | O_APPEND, "starts");
    if (fd >= 0 && !flock(fd, LOCK_EX | LOCK_NB)) dprintf(fd, "%d\n", getpid());
    flock(fd, LOCK_SH);
    return fd;
}

struct process { unsigned pid; u64 bytes; unsigned instance, compute_instance; };

/* The live processes that have the GPU open. The kernel drops a lock when its holder exits. */
static int holders(int gpu, struct process *found, int skip_pid) {
    int count = 0;
    DIR *folder = fdopendir(open_at(O_RDONLY, "%d/use", gpu));
    for (struct dirent *entry; folder && count < MOST && (entry = readdir(folder));) {
        int pid = atoi(entry->d_name);
        if (pid <= 0 || pid == skip_pid) continue;
        int fd = open_at(O_RDONLY, "%d/use/%d", gpu, pid);
        struct flock lock = {.l_type = F_WRLCK};
        if (fd < 0) continue;
        if (!fcntl(fd, F_OFD_GETLK, &lock) && lock.l_type != F_UNLCK) {
            found[count++] = (struct process){.pid = pid, .bytes = read_number(fd, 0)};
        } else {
            close(fd);
            if (skip_pid) unlinkat(dirfd(folder), entry->d_name, 0); /* Only under the lock of change() */
        }
    }
    if (folder) closedir(folder);
    return count;
}

static u64 used_by(int gpu, const struct process *found, int count) {
    u64 used = field(gpu, "graphics", 0) + field(gpu, "unlisted", 0);
    for (int i = 0; i < count; i++) used += found[i].bytes;
    return used;
}

#ifdef NVML

#define GPU(handle) ((int)(long)(handle) - 1)
#define HANDLE(gpu) ((void *)(long)((gpu) + 1))

static int starts, driver_fd;

int nvmlInitWithFlags(unsigned flags) {
    (void)flags;
    MAY_FAIL(-1);
    if (!getenv("STANDIN_GPUS")) return 12;
    if (!starts++) driver_fd = open_driver();
    return 0;
}

int nvmlInit_v2(void) { return nvmlInitWithFlags(0); }
int nvmlInit(void) { return nvmlInitWithFlags(0); }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { snprintf(text, size, "stand-in"); return 0; }
int nvmlSystemGetCudaDriverVersion_v2(int *version) { *version = 13000; return 0; }
int nvmlShutdown(void) { MAY_FAIL(-1); if (!--starts) close(driver_fd); return 0; }
const char *nvmlErrorString(int code) { (void)code; return "stand-in error"; }
int nvmlDeviceGetCount_v2(unsigned *count) { MAY_FAIL(-1); *count = card_count(); return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned gpu, void **handle) { MAY_FAIL((int)gpu); *handle = HANDLE(gpu); return 0; }
int nvmlDeviceGetUUID(void *h, char *text, unsigned size) { (void)size; MAY_FAIL(GPU(h)); text_of(GPU(h), "uuid", text); return 0; }
int nvmlDeviceGetName(void *h, char *text, unsigned size) { (void)size; MAY_FAIL(GPU(h)); text_of(GPU(h), "name", text); return 0; }
int nvmlDeviceGetComputeMode(void *h, int *mode) { MAY_FAIL(GPU(h)); *mode = field(GPU(h), "mode", 0); return 0; }
int nvmlDeviceGetMaxMigDeviceCount(void *h, unsigned *count) { MAY_FAIL(GPU(h)); *count = 7; return 0; }
int nvmlDeviceGetComputeInstanceId(void *h, unsigned *id) { MAY_FAIL(GPU(h)); *id = 0; return 0; }

int nvmlDeviceGetNumaNodeId(void *h, int *node) {
    MAY_FAIL(GPU(h));
    return (*node = field(GPU(h), "numa_node", -1)) < 0 ? NOT_SUPPORTED : 0;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, void **handle) {
    char text[TEXT];
    for (int gpu = 0; text_of(gpu, "uuid", text); gpu++)
        if (!strcmp(text, uuid)) { MAY_FAIL(gpu); *handle = HANDLE(gpu); return 0; }
    return NOT_FOUND;
}

static u64 used(int gpu) {
    struct process found[MOST];
    return used_by(gpu, found, holders(gpu, found, 0));
}

int nvmlDeviceGetMemoryInfo(void *h, u64 *memory) {
    MAY_FAIL(GPU(h));
    memory[0] = field(GPU(h), "memory", 0);
    memory[2] = used(GPU(h)) + field(GPU(h), "reserved", 0);
    memory[1] = memory[0] - memory[2];
    return 0;
}

int nvmlDeviceGetMemoryInfo_v2(void *h, u64 *memory) {
    MAY_FAIL(GPU(h));
    memory[1] = field(GPU(h), "memory", 0);
    memory[2] = field(GPU(h), "reserved", 0);
    memory[4] = used(GPU(h));
    memory[3] = memory[1] - memory[2] - memory[4];
    return 0;
}

int nvmlDeviceGetUtilizationRates(void *h, unsigned *rates) {
    MAY_FAIL(GPU(h));
    rates[0] = rates[1] = field(GPU(h), "utilisation", 0);
    return 0;
}

static int computing(void *h, unsigned *count, struct process *out) {
    struct process found[MOST];
    unsigned room = *count;
    *count = holders(GPU(h), found, 0);
    if (field(GPU(h), "as_pid", 0) && *count) {
        for (; *count > 1; --*count) found[0].bytes += found[*count - 1].bytes;
        found[0].pid = field(GPU(h), "as_pid", 0);
    }
    if (*count > room) return INSUFFICIENT_SIZE;
    for (unsigned i = 0; i < *count; i++) {
        out[i] = found[i];
        out[i].pid += field(GPU(h), "pid_offset", 0); /* As in a container */
    }
    return 0;
}

static int drawing(void *h, unsigned *count, struct process *out) {
    unsigned room = *count;
    *count = field(GPU(h), "graphics", 0) > 0;
    if (*count > room) return INSUFFICIENT_SIZE;
    if (*count) out[0] = (struct process){.pid = DESKTOP_PID, .bytes = field(GPU(h), "graphics", 0)};
    return 0;
}

#define LIST(name, list) int name(void *h, unsigned *count, struct process *out) { MAY_FAIL(GPU(h)); return list(h, count, out); }
LIST(nvmlDeviceGetComputeRunningProcesses_v2, computing)
LIST(nvmlDeviceGetComputeRunningProcesses_v3, computing)
LIST(nvmlDeviceGetGraphicsRunningProcesses_v2, drawing)
LIST(nvmlDeviceGetGraphicsRunningProcesses_v3, drawing)

/* PyTorch insists that these exist. It uses them only to word an out-of-memory error. */
int nvmlDeviceGetHandleByPciBusId_v2(const char *id, void **handle) { (void)id; *handle = HANDLE(0); return 0; }
int nvmlDeviceGetComputeRunningProcesses(void *h, unsigned *count, void *out) { (void)h; (void)out; *count = 0; return 0; }
int nvmlDeviceGetNvLinkRemoteDeviceType(void) { return NOT_SUPPORTED; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2(void) { return NOT_SUPPORTED; }

int nvmlDeviceGetMigMode(void *h, unsigned *current, unsigned *pending) {
    MAY_FAIL(GPU(h));
    *current = *pending = field(GPU(h), "mig", 0);
    return *current ? 0 : NOT_SUPPORTED;
}

int nvmlDeviceGetMigDeviceHandleByIndex(void *h, unsigned slot, void **handle) {
    MAY_FAIL(GPU(h));
    for (int gpu = card_count(); exists(gpu); gpu++)
        if (field(gpu, "parent", -1) == GPU(h) && !slot--) { *handle = HANDLE(gpu); return 0; }
    return NOT_FOUND;
}

int nvmlDeviceGetDeviceHandleFromMigDeviceHandle(void *h, void **card) { MAY_FAIL(GPU(h)); *card = HANDLE(field(GPU(h), "parent", -1)); return 0; }
int nvmlDeviceGetGpuInstanceId(void *h, unsigned *id) { MAY_FAIL(GPU(h)); *id = GPU(h); return field(GPU(h), "parent", -1) < 0 ? NOT_SUPPORTED : 0; }

static int share(void *a, void *b, const char *name) { return field(GPU(a), name, -1) == field(GPU(b), name, -2); }

int nvmlDeviceGetP2PStatus(void *a, void *b, int kind, int *status) {
    MAY_FAIL(GPU(a));
    *status = kind == 2 && share(a, b, "nvlink") ? 0 : 5;
    return 0;
}

int nvmlDeviceGetTopologyCommonAncestor(void *a, void *b, int *level) {
    MAY_FAIL(GPU(a));
    *level = share(a, b, "switch") ? 10 : share(a, b, "numa") ? 40 : 50;
    return 0;
}

struct event_set { off_t offset; u64 kinds[MOST]; };
struct event { void *device; u64 kind, data; unsigned instance, compute_instance; };

int nvmlEventSetCreate(struct event_set **set) {
    MAY_FAIL(-1);
    int fd = open_at(O_RDONLY, "events");
    *set = calloc(1, sizeof **set);
    (*set)->offset = lseek(fd, 0, SEEK_END); /* There is no history. */
    close(fd);
    return 0;
}

int nvmlDeviceRegisterEvents(void *h, u64 kinds, struct event_set *set) { MAY_FAIL(GPU(h)); set->kinds[GPU(h)] |= kinds; return 0; }

int nvmlEventSetWait_v2(struct event_set *set, struct event *event, unsigned milliseconds) {
    (void)milliseconds;
    MAY_FAIL(-1);
    for (;;) {
        char line[TEXT] = {0};
        int gpu, fd = open_at(O_RDONLY, "events");
        ssize_t length = pread(fd, line, TEXT - 1, set->offset);
        close(fd);
        if (length <= 0 || sscanf(line, "%d %llu %llu", &gpu, &event->kind, &event->data) != 3) return TIMEOUT;
        set->offset += strcspn(line, "\n") + 1;
        int card = field(gpu, "parent", gpu);
        event->device = HANDLE(card);
        event->instance = card == gpu ? 0xFFFFFFFF : (unsigned)gpu;
        if (set->kinds[card] & event->kind) return 0;
    }
}

#else /* CUDA */

static int visible[MOST], visible_count = -1, current = -1, use_fd[MOST];
static u64 held[MOST];
static pid_t owner;

static int by_speed(const void *a, const void *b) {
    int first = *(const int *)a, second = *(const int *)b;
    long long faster = field(second, "speed", 0) - field(first, "speed", 0);
    return faster ? (int)faster : first - second;
}

static int by_uuid(const char *prefix) {
    char text[TEXT];
    int match = -1;
    size_t length = strlen(prefix); /* What follows a whole UUID is ignored. */
    for (int gpu = 0; length > 4 && text_of(gpu, "uuid", text); gpu++)
        if (!strncasecmp(text, prefix, length < strlen(text) ? length : strlen(text))) { if (match >= 0) return -1; match = gpu; }
    return match;
}

/* Returns whether the mask names a GPU twice. */
static int read_mask(void) {
    int all[MOST], total = 0;
    const char *order = getenv("CUDA_DEVICE_ORDER"), *mask = getenv("CUDA_VISIBLE_DEVICES");
    for (int gpu = 0; gpu < card_count(); gpu++) /* A card that was lost while in service keeps its number. */
        if (field(gpu, "fail/nvmlDeviceGetHandleByIndex_v2", 0) == 0) all[total++] = gpu;
    if (!order || strcmp(order, "PCI_BUS_ID")) qsort(all, total, sizeof *all, by_speed);
    memcpy(visible, all, sizeof all);
    visible_count = mask ? 0 : total;
    char *rest = mask ? strdup(mask) : NULL, *entry, *end;
    int uuids = mask && (!strncmp(mask, "GPU-", 4) || !strncmp(mask, "MIG-", 4));
    while ((entry = strsep(&rest, ","))) {
        long ordinal = strtol(entry, &end, 10);
        int gpu = uuids ? by_uuid(entry) : end != entry && ordinal >= 0 && ordinal < total ? all[ordinal] : -1;
        if (gpu < 0) break;
        for (int i = 0; i < visible_count; i++)
            if (visible[i] == gpu) { visible_count = 0; return 1; }
        visible[visible_count++] = gpu;
    }
    return 0;
}

static void *idle(void *nothing) {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, NULL);
    for (;;) pause();
    return nothing;
}

int cuInit(unsigned flags) {
    (void)flags;
    MAY_FAIL(-1);
    if (visible_count > 0) return owner == getpid() ? 0 : CU_NOT_INITIALIZED;
    /* After a start that found no GPU, the real one started in a fork, but crashed in a runner. Why is not known. */
    if (visible_count < 0) open_driver();
    else if (owner != getpid() && owner != getppid()) raise(SIGSEGV);
    owner = getpid();
    int code = read_mask() ? CU_INVALID_DEVICE : visible_count ? 0 : CU_NO_DEVICE;
    pthread_t thread; /* The real one leaves it, even if it has found no GPU. */
    if (code && !pthread_create(&thread, NULL, idle, NULL)) pthread_setname_np(thread, "cuda00001400006");
    return code;
}

/* After a cuInit that failed, CUDA is as good as never started. */
static int is_started(void) { return visible_count > 0 && owner == getpid(); }

static int check(int ordinal) { return !is_started() ? CU_NOT_INITIALIZED : ordinal < visible_count ? 0 : CU_INVALID_DEVICE; }

static u64 usable(int gpu) { return field(gpu, "memory", 0) - field(gpu, "reserved", 0); }

int cuDeviceGetCount(int *count) { *count = is_started() ? visible_count : 0; return check(0); }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return check(ordinal); }
int cuDeviceTotalMem_v2(u64 *bytes, int device) { return check(device) ?: (*bytes = usable(visible[device]), 0); }

int cuDeviceGetUuid(unsigned char *bytes, int device) {
    char text[TEXT], *digit = text + 4;
    text_of(visible[device], "uuid", text);
    for (int i = 0; i < 16; i++, digit += 2) sscanf(digit += *digit == '-', "%2hhx", &bytes[i]);
    return 0;
}

/* Make this process hold `bytes` on the GPU, if they fit, and record who else is there. */
static int change(int gpu, const char *event, u64 bytes) {
    struct process others[MOST];
    struct timespec now;
    int code = 0, records = open_at(O_WRONLY | O_APPEND, "records");
    flock(records, LOCK_EX);
    int count = holders(gpu, others, getpid());
    if (field(gpu, "lost", 0) || field(gpu, "error", 0)) code = CU_UNKNOWN;
    else if (count && field(gpu, "mode", 0) == 3 && !field(gpu, "as_pid", 0)) code = CU_UNAVAILABLE;
    else if (bytes > held[gpu] && used_by(gpu, others, count) + bytes > usable(gpu)) code = CU_OUT_OF_MEMORY;
    if (!code) {
        char text[TEXT];
        struct flock lock = {.l_type = F_WRLCK};
        if (!use_fd[gpu]) use_fd[gpu] = open_at(O_RDWR | O_CREAT, "%d/use/%d", gpu, getpid());
        if (pwrite(use_fd[gpu], text, sprintf(text, "%20llu", held[gpu] = bytes), 0) < 0) abort();
        fcntl(use_fd[gpu], F_OFD_SETLK, &lock);
    }
    clock_gettime(CLOCK_MONOTONIC, &now);
    dprintf(records, "%ld.%09ld %d %d %s %llu %d\n", now.tv_sec, now.tv_nsec, getpid(), gpu, code ? "refused" : event, held[gpu], count);
    flock(records, LOCK_UN);
    close(records);
    return code;
}

int cuCtxSetCurrent(void *context) { current = (int)(long)context - 1; return 0; }

int cuCtxGetCurrent(void **context) { *context = (void *)(long)(current + 1); return 0; }

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
    *flags = 0;
    *active = !check(device) && held[visible[device]];
    return check(device);
}

int cuDevicePrimaryCtxRetain(void **context, int device) {
    if (check(device)) return check(device);
    int gpu = visible[device];
    *context = (void *)(long)(gpu + 1);
    return change(gpu, "open", held[gpu] ?: (u64)field(gpu, "context", CONTEXT_BYTES));
}

static int check_context(void) { return !is_started() ? CU_NOT_INITIALIZED : current < 0 ? CU_INVALID_CONTEXT : 0; }

/* The "address" of an allocation is its size. */
int cuMemAlloc_v2(u64 *address, u64 bytes) { *address = bytes; return check_context() ?: change(current, "alloc", held[current] + bytes); }
/* A launch returns at once. If `fails`, the next call that waits for the GPU says so, and all after it. */
static int kernel_error;
int standinLaunch(int fails) { kernel_error = fails ? 700 : kernel_error; return 0; }
int cuCtxSynchronize(void) { return check_context() ?: kernel_error; }
int cuGetErrorString(int code, const char **text) { *text = code == 700 ? "an illegal memory access was encountered" : "unknown error"; return 0; }

int cuMemFree_v2(u64 address) { return check_context() ?: change(current, "free", held[current] - address); }

#endif
