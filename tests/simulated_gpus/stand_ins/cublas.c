// cuBLAS. A matrix product computes nothing, and records its sizes and its operands' type.
#include <stdlib.h>
#include <string.h>

#include "simulation.h"

enum { FLOAT32 = 0, FLOAT64 = 1, FLOAT16 = 2 };
enum { TF32_MATH = 3 };

// MXNet has one handle for each of its threads.
static __thread int math_mode, tf32_allowed;

int cublasCreate_v2(void **handle) {
    const char *override = getenv("NVIDIA_TF32_OVERRIDE");
    tf32_allowed = architecture() >= 80 && !(override && strcmp(override, "0") == 0);
    return new_handle(handle);
}

int cublasSetMathMode(void *handle, int mode) { math_mode = mode; return SUCCESS; }
int cublasGetMathMode(void *handle, int *mode) { *mode = math_mode; return SUCCESS; }

static int product(int m, int n, int k, int type) {
    const char *single = tf32_allowed && math_mode == TF32_MATH ? "tf32" : "float32";
    const char *name = type == FLOAT16 ? "float16" : type == FLOAT64 ? "float64" : single;
    record("product", "\"m\": %d, \"n\": %d, \"k\": %d, \"type\": \"%s\"", m, n, k, name);
    return SUCCESS;
}

#define SIZES void *handle, int transpose_a, int transpose_b, int m, int n, int k
#define SIZES_AND_TYPE SIZES, void *alpha, void *a, int type

int cublasSgemm_v2(SIZES) { return product(m, n, k, FLOAT32); }
int cublasDgemm_v2(SIZES) { return product(m, n, k, FLOAT64); }
int cublasSgemmStridedBatched(SIZES) { return product(m, n, k, FLOAT32); }
int cublasDgemmStridedBatched(SIZES) { return product(m, n, k, FLOAT64); }
int cublasHgemmStridedBatched(SIZES) { return product(m, n, k, FLOAT16); }
int cublasSgemmEx(SIZES_AND_TYPE) { return product(m, n, k, type); }
int cublasGemmEx(SIZES_AND_TYPE) { return product(m, n, k, type); }
int cublasGemmStridedBatchedEx(SIZES_AND_TYPE) { return product(m, n, k, type); }
