// Just enough of CUDA to run the engine's kernels on a CPU. Each thread of a block is a coroutine,
// which gives way to the next wherever threads wait for each other.
#include <math.h>
#include <setjmp.h>
#include <string.h>
#include <ucontext.h>

#define __global__
#define __device__
#define __shared__ static
#define __launch_bounds__(threads)
#define __expf expf
#define int64_t kernel_int64_t

struct Dimension {
    unsigned x;
};
static Dimension threadIdx, blockIdx, blockDim, gridDim;

// In place of half.cuh, whose conversions are GPU instructions.
typedef _Float16 __half;
inline float widen(__half value) { return value; }
inline void narrow(float value, __half& out) { out = value; }

inline float rsqrtf(float value) { return 1 / sqrtf(value); }

inline float __int_as_float(unsigned bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

namespace emulation {

constexpr int MOST_THREADS = 1024, STACK_BYTES = 1 << 15;
static char stacks[MOST_THREADS][STACK_BYTES];
static jmp_buf scheduler, threads[MOST_THREADS];
static bool started[MOST_THREADS], finished[MOST_THREADS];
static void (*kernel)();

// `swapcontext` would make a system call each time.
static void give_way() {
    if (!_setjmp(threads[threadIdx.x])) _longjmp(scheduler, 1);
}

static void serve_kernels() {
    for (;;) {
        kernel();
        finished[threadIdx.x] = true;
        give_way();
    }
}

static void resume(unsigned thread) {
    threadIdx.x = thread;
    if (_setjmp(scheduler)) return;
    if (started[thread]) _longjmp(threads[thread], 1);
    started[thread] = true;
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {stacks[thread], 0, STACK_BYTES};
    makecontext(&context, serve_kernels, 0);
    setcontext(&context);
}

static void launch(unsigned blocks, unsigned size, void (*body)()) {
    gridDim.x = blocks, blockDim.x = size, kernel = body;
    for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
        memset(finished, 0, size);
        for (unsigned running = size; running;)
            for (unsigned thread = 0; thread < size; ++thread)
                if (!finished[thread]) resume(thread), running -= finished[thread];
    }
}

struct Barrier {
    unsigned arrived, round;

    void wait(unsigned size) {
        const unsigned mine = round;
        if (++arrived == size) arrived = 0, ++round;
        while (round == mine) give_way();
    }
};
static Barrier block_barrier, warp_barriers[MOST_THREADS / 32];

}  // namespace emulation

inline void __syncthreads() { emulation::block_barrier.wait(blockDim.x); }
inline void __syncwarp() { emulation::warp_barriers[threadIdx.x / 32].wait(32); }

inline float __shfl_xor_sync(unsigned, float value, int distance) {
    // Two sets of slots, since a lane may begin the next exchange before another has read this one.
    static float slots[2][emulation::MOST_THREADS];
    auto& barrier = emulation::warp_barriers[threadIdx.x / 32];
    float* offered = slots[barrier.round % 2];
    offered[threadIdx.x] = value;
    barrier.wait(32);
    return offered[threadIdx.x ^ distance];
}
