// The CUDA runtime. Device memory is the host's, copies are real, and kernels do nothing.
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "simulation.h"

enum { INVALID_CONFIGURATION = 9 };

// Errors

static __thread int last_error;

int cudaPeekAtLastError(void) { return last_error; }

int cudaGetLastError(void) {
    int error = last_error;
    last_error = SUCCESS;
    return error;
}

const char *cudaGetErrorString(int error) {
    switch (error) {
    case OUT_OF_MEMORY: return "out of memory";
    case INVALID_CONFIGURATION: return "invalid configuration argument";
    case INVALID_DEVICE: return "invalid device ordinal";
    default: return "invalid argument";
    }
}

const char *cudaGetErrorName(int error) { return cudaGetErrorString(error); }

// Devices

int cudaGetDeviceCount(int *count) { *count = DEVICE_COUNT; return SUCCESS; }
int cudaGetDevice(int *device) { *device = current_device; return SUCCESS; }
int cudaDriverGetVersion(int *version) { *version = 12000; return SUCCESS; }
int cudaStreamCreate(void **stream) { return new_handle(stream); }

int cudaDeviceCanAccessPeer(int *can, int device, int peer) {
    *can = device != peer;
    return SUCCESS;
}

int cudaSetDevice(int device) {
    if (device < 0 || device >= DEVICE_COUNT) return last_error = INVALID_DEVICE;
    current_device = device;
    return SUCCESS;
}

int cudaDeviceGetAttribute(int *value, int attribute) {
    switch (attribute) {
    case 1: *value = 1024; break;                  // threads in a block
    case 8: *value = 48 * 1024; break;             // shared memory of a block
    case 10: *value = 32; break;                   // threads in a warp
    case 16: *value = 108; break;                  // multiprocessors
    case 39: *value = 2048; break;                 // threads in a multiprocessor
    case 75: *value = architecture() / 10; break;  // compute capability, major
    case 76: *value = architecture() % 10; break;  // and minor
    case 95: *value = 1; break;                    // cooperative launches
    default: *value = 65535;
    }
    return SUCCESS;
}

typedef struct {
    char before[308];
    int warp_size;
    char between[48];
    int major, minor;
    char after[232];
} DeviceProperties;

int cudaGetDeviceProperties(DeviceProperties *properties) {
    *properties = (DeviceProperties){
        .warp_size = 32, .major = architecture() / 10, .minor = architecture() % 10};
    return SUCCESS;
}

// Memory. It starts as zeros, and a page costs the host nothing until a copy writes to it.

static atomic_size_t used[DEVICE_COUNT];

typedef struct { size_t bytes; int device; _Alignas(16) char data[]; } Allocation;

static size_t capacity(void) { return (architecture() < 80 ? 32ul : 80ul) << 30; }

int cudaMemGetInfo(size_t *available, size_t *total) {
    *total = capacity();
    *available = capacity() - used[current_device];
    return SUCCESS;
}

int cudaMalloc(void **pointer, size_t bytes) {
    int fits = bytes <= capacity() - used[current_device];
    Allocation *allocation = fits ? calloc(sizeof(Allocation) + bytes, 1) : NULL;
    if (!allocation) return last_error = OUT_OF_MEMORY;
    *allocation = (Allocation){bytes, current_device};
    used[current_device] += bytes;
    *pointer = allocation->data;
    return SUCCESS;
}

int cudaMallocPitch(void **pointer, size_t *pitch, size_t width, size_t height) {
    *pitch = width;
    return cudaMalloc(pointer, width * height);
}

int cudaFree(char *pointer) {
    if (!pointer) return SUCCESS;
    Allocation *allocation = (Allocation *)(pointer - offsetof(Allocation, data));
    used[allocation->device] -= allocation->bytes;
    free(allocation);
    return SUCCESS;
}

int cudaHostAlloc(void **pointer, size_t bytes) { *pointer = calloc(bytes, 1); return SUCCESS; }
int cudaFreeHost(void *pointer) { free(pointer); return SUCCESS; }

int cudaMemsetAsync(void *to, int value, size_t bytes) {
    memset(to, value, bytes);
    return SUCCESS;
}

int cudaMemcpy(void *to, const void *from, size_t bytes) {
    memmove(to, from, bytes);
    return SUCCESS;
}

// Arrays travel by the 2-D copy. With this one, operators read back what a kernel should have left
// in their workspace, which here still holds whatever an earlier operator copied to it.
int cudaMemcpyAsync(void *to, const void *from, size_t bytes, int kind) {
    enum { DEVICE_TO_HOST = 2 };
    if (kind == DEVICE_TO_HOST) {
        memset(to, 0, bytes);
        return SUCCESS;
    }
    return cudaMemcpy(to, from, bytes);
}

int cudaMemcpy2DAsync(
    char *to, size_t to_pitch, const char *from, size_t from_pitch, size_t width, size_t height) {
    for (size_t row = 0; row < height; row++)
        cudaMemcpy(to + row * to_pitch, from + row * from_pitch, width);
    return SUCCESS;
}

int cudaMemcpyPeerAsync(void *to, int target, const void *from, int source, size_t bytes) {
    record("peer_copy", "\"source\": %d, \"target\": %d, \"bytes\": %zu", source, target, bytes);
    return cudaMemcpy(to, from, bytes);
}

// The kernels that are compiled into MXNet

typedef struct { dim3 grid, block; size_t shared_bytes; } Configuration;

// `kernel<<<...>>>(...)` passes its configuration to cudaLaunchKernel through these two.
static __thread Configuration pushed;

int __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes) {
    pushed = (Configuration){grid, block, shared_bytes};
    return SUCCESS;
}

int __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared_bytes) {
    *grid = pushed.grid, *block = pushed.block, *shared_bytes = pushed.shared_bytes;
    return SUCCESS;
}

int cudaLaunchKernel(void *kernel, dim3 grid, dim3 block, void **arguments, size_t shared_bytes) {
    if (!can_launch(grid, block, shared_bytes)) return last_error = INVALID_CONFIGURATION;
    record("kernel", "\"name\": null");
    return SUCCESS;
}

void *__cudaRegisterFatBinary(void) { return malloc(sizeof(void *)); }

typedef struct { size_t memory[3]; int threads, registers, ptx, binary; } FunctionAttributes;

int cudaFuncGetAttributes(FunctionAttributes *attributes) {
    int sm = architecture();
    *attributes = (FunctionAttributes){.threads = 1024, .ptx = sm, .binary = sm};
    return SUCCESS;
}

int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks) {
    *blocks = 2;
    return SUCCESS;
}
