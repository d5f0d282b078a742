// cuDNN. It answers MXNet's questions about sizes and algorithms, and records dropout's seeds.
#include <stdlib.h>

#include "simulation.h"

size_t cudnnGetVersion(void) { return 8906; }
const char *cudnnGetErrorString(void) { return "an error of the simulated cuDNN"; }
int cudnnCreate(void **handle) { return new_handle(handle); }

// Convolutions: one algorithm, which needs no workspace.

typedef struct {
    int algorithm, status;
    float milliseconds;
    size_t memory;
    int determinism, math_type, reserved[3];
} Performance;

static int one_algorithm(int *found, Performance *results) {
    *found = 1;
    results[0] = (Performance){.algorithm = 1, .determinism = 1};
    return SUCCESS;
}

#define OPERANDS void *handle, void *a, void *b, void *convolution, void *c
#define SEARCH(name) \
    int name(OPERANDS, int wanted, int *found, Performance *results) { \
        return one_algorithm(found, results); \
    }
#define CONVOLUTION(pass) \
    SEARCH(cudnnFindConvolution##pass##Algorithm) \
    SEARCH(cudnnGetConvolution##pass##Algorithm_v7) \
    int cudnnGetConvolution##pass##AlgorithmMaxCount(void *handle, int *count) { \
        *count = 2; \
        return SUCCESS; \
    } \
    int cudnnGetConvolution##pass##WorkspaceSize(OPERANDS, int algorithm, size_t *bytes) { \
        *bytes = 0; \
        return SUCCESS; \
    }

CONVOLUTION(Forward)
CONVOLUTION(BackwardData)
CONVOLUTION(BackwardFilter)

// Dropout

int cudnnDropoutGetStatesSize(void *handle, size_t *bytes) { *bytes = 1024; return SUCCESS; }
int cudnnDropoutGetReserveSpaceSize(void *input, size_t *bytes) { *bytes = 0; return SUCCESS; }

// Dropout layers and LSTMs both call these: the first to seed a device's generator, which happens
// once, and the second to go on with it.
int cudnnSetDropoutDescriptor(
    void *descriptor, void *handle, float rate, void *states, size_t bytes,
    unsigned long long seed) {
    if (rate > 0) record("dropout", "\"rate\": %g, \"seed\": %llu", rate, seed);
    return SUCCESS;
}

int cudnnRestoreDropoutDescriptor(
    void *descriptor, void *handle, float rate, void *states, size_t bytes,
    unsigned long long seed) {
    return cudnnSetDropoutDescriptor(descriptor, handle, rate, states, bytes, seed);
}

// LSTMs. MXNet checks cuDNN's count of the parameters against its own. This one holds for inputs
// that are as wide as the state, in float32.

typedef struct { int width, layers; } Lstm;

int cudnnCreateRNNDescriptor(Lstm **lstm) { *lstm = malloc(sizeof(Lstm)); return SUCCESS; }
int cudnnDestroyRNNDescriptor(Lstm *lstm) { free(lstm); return SUCCESS; }

int cudnnSetRNNDescriptor_v6(void *handle, Lstm *lstm, int width, int layers) {
    *lstm = (Lstm){width, layers};
    return SUCCESS;
}

int cudnnGetRNNParamsSize(void *handle, Lstm *lstm, void *input, size_t *bytes) {
    // Each of 4 gates has a matrix and a bias for the input, and the same for the state.
    *bytes = sizeof(float) * lstm->layers * 4 * 2 * lstm->width * (lstm->width + 1);
    return SUCCESS;
}

int cudnnGetRNNWorkspaceSize(void *handle, Lstm *lstm, int steps, void *inputs, size_t *bytes) {
    *bytes = 64;
    return SUCCESS;
}

int cudnnGetRNNTrainingReserveSize(
    void *handle, Lstm *lstm, int steps, void *inputs, size_t *bytes) {
    return cudnnGetRNNWorkspaceSize(handle, lstm, steps, inputs, bytes);
}
