/* A stand-in for the CUDA runtime, on top of driver.c. With LD_PRELOAD, PyTorch's CUDA build runs on it.
 *
 * "Device" memory is host memory that is booked with the stand-in driver. So PyTorch's own allocator, caps and
 * copies are the real ones. Kernels do nothing.
 */
#define _GNU_SOURCE
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

typedef unsigned long long u64;

/* The driver's error codes that matter here have the same numbers as the runtime's. */
int cuInit(unsigned flags);
int cuDeviceGet(int *device, int ordinal);
int cuDeviceGetCount(int *count);
int cuDeviceTotalMem_v2(u64 *bytes, int device);
int cuDevicePrimaryCtxRetain(void **context, int device);
int cuCtxSetCurrent(void *context);
int cuMemAlloc_v2(u64 *address, u64 bytes);
int cuMemFree_v2(u64 address);

/* Devices */

static int current;

static cudaError_t open_context(void) {
    void *context;
    return cuInit(0) ?: cuDevicePrimaryCtxRetain(&context, current) ?: cuCtxSetCurrent(context);
}

cudaError_t cudaGetDeviceCount(int *count) { *count = 0; return cuInit(0) ?: cuDeviceGetCount(count); }
cudaError_t cudaGetDevice(int *device) { *device = current; return cuInit(0); }
cudaError_t cudaSetDevice(int device) { return cuInit(0) ?: cuDeviceGet(&device, device) ?: (current = device, open_context()); }
cudaError_t cudaDriverGetVersion(int *version) { *version = 13000; return cudaSuccess; }
cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr which, int device) { *value = 1; return cudaSuccess; }
cudaError_t cudaDeviceGetPCIBusId(char *id, int size, int device) { snprintf(id, size, "0000:%02x:00.0", device); return cudaSuccess; }

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
    *properties = (struct cudaDeviceProp){
        .name = "Stand-in", .major = 8, .multiProcessorCount = 108, .warpSize = 32, .sharedMemPerBlock = 48 << 10,
        .maxThreadsPerBlock = 1024, .maxThreadsPerMultiProcessor = 2048,
        .maxThreadsDim = {1024, 1024, 64}, .maxGridSize = {0x7FFFFFFF, 65535, 65535},
    };
    return cuInit(0) ?: cuDeviceTotalMem_v2((u64 *)&properties->totalGlobalMem, device);
}

/* Memory. Its pages are not touched here, so a large allocation costs no RAM. */

struct allocation { void *address; size_t size; struct allocation *next; };
static struct allocation *allocations;
static pthread_mutex_t allocations_lock = PTHREAD_MUTEX_INITIALIZER;

cudaError_t cudaMemGetInfo(size_t *free, size_t *total) {
    cudaError_t error = open_context() ?: cuDeviceTotalMem_v2((u64 *)total, current);
    *free = *total;
    return error;
}

cudaError_t cudaMalloc(void **address, size_t size) {
    u64 booking;
    cudaError_t error = open_context() ?: cuMemAlloc_v2(&booking, size);
    if (error) return error;
    *address = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    struct allocation *made = malloc(sizeof *made);
    pthread_mutex_lock(&allocations_lock);
    *made = (struct allocation){*address, size, allocations};
    allocations = made;
    pthread_mutex_unlock(&allocations_lock);
    return cudaSuccess;
}

cudaError_t cudaFree(void *address) {
    pthread_mutex_lock(&allocations_lock);
    struct allocation **link = &allocations;
    while (*link && (*link)->address != address) link = &(*link)->next;
    struct allocation *found = *link;
    if (found) *link = found->next;
    pthread_mutex_unlock(&allocations_lock);
    if (!found) return open_context(); /* Programs free NULL to open a context. */
    munmap(address, found->size);
    cuMemFree_v2(found->size);
    free(found);
    return cudaSuccess;
}

cudaError_t cudaHostAlloc(void **address, size_t size, unsigned flags) { *address = calloc(1, size + 1); return cudaSuccess; }
cudaError_t cudaFreeHost(void *address) { free(address); return cudaSuccess; }
cudaError_t cudaMemsetAsync(void *to, int value, size_t size, cudaStream_t stream) { memset(to, value, size); return cudaSuccess; }

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind kind, cudaStream_t stream) {
    memmove(to, from, size);
    return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *address) {
    *attributes = (struct cudaPointerAttributes){.type = cudaMemoryTypeUnregistered};
    return cudaSuccess;
}

/* Streams and kernels */

#define SUCCEEDS(function, ...) cudaError_t function(__VA_ARGS__) { return cudaSuccess; }

SUCCEEDS(cudaGetLastError, void)
SUCCEEDS(cudaPeekAtLastError, void)
SUCCEEDS(cudaDeviceSynchronize, void)
SUCCEEDS(cudaStreamSynchronize, cudaStream_t stream)
SUCCEEDS(cudaThreadExchangeStreamCaptureMode, enum cudaStreamCaptureMode *mode)
SUCCEEDS(cudaLaunchKernel, const void *kernel, dim3 grid, dim3 block, void **arguments, size_t shared, cudaStream_t stream)
SUCCEEDS(cudaLaunchKernelExC, const cudaLaunchConfig_t *config, const void *kernel, void **arguments)
SUCCEEDS(__cudaGetKernel, void)
SUCCEEDS(__cudaLaunchKernel, void)
SUCCEEDS(__cudaPushCallConfiguration, void)
SUCCEEDS(__cudaPopCallConfiguration, void)

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) { *least = 0; *greatest = -3; return cudaSuccess; }

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
    *status = cudaStreamCaptureStatusNone;
    return cudaSuccess;
}

/* PyTorch asks for many of the driver's functions at once, and calls few of them. */

static int not_supported(void) { return cudaErrorNotSupported; }

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version, u64 flags,
                                             enum cudaDriverEntryPointQueryResult *result) {
    *function = dlsym(RTLD_DEFAULT, name) ?: (void *)not_supported;
    if (result) *result = cudaDriverEntryPointSuccess;
    return cudaSuccess;
}
