// Float16 storage. CUDA's own header is not among the files that MXNet's wheels install.

struct __half {
    unsigned short bits;
};

__device__ inline float widen(__half value) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
    return wide;
}

__device__ inline void narrow(float value, __half& out) {
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(out.bits) : "f"(value));
}
