// The CUDA driver, which loads and launches what NVRTC has compiled.
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "simulation.h"

enum { INVALID_PTX = 218, NOT_FOUND = 500 };

int cuGetErrorString(int error, const char **text) {
    *text = error == INVALID_PTX ? "the PTX is for a later card"
          : error == NOT_FOUND   ? "named symbol not found"
                                 : "invalid argument";
    return SUCCESS;
}

// A module is its PTX text, and a function is its name.
int cuModuleLoadData(char **module, const char *ptx) {
    const char *target = strstr(ptx, ".target sm_");
    if (!target || atoi(target + strlen(".target sm_")) > architecture()) return INVALID_PTX;
    *module = strdup(ptx);
    return SUCCESS;
}

int cuModuleLoadDataEx(char **module, const char *ptx) { return cuModuleLoadData(module, ptx); }

int cuModuleGetFunction(char **function, const char *module, const char *name) {
    char *entry;
    if (asprintf(&entry, ".entry %s(", name) < 0) abort();
    int found = strstr(module, entry) != NULL;
    free(entry);
    *function = strdup(name);
    return found ? SUCCESS : NOT_FOUND;
}

int cuLaunchKernel(
    const char *function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
    unsigned block_y, unsigned block_z, unsigned shared_bytes) {
    dim3 grid = {grid_x, grid_y, grid_z}, block = {block_x, block_y, block_z};
    if (!can_launch(grid, block, shared_bytes)) return INVALID_VALUE;
    record("kernel", "\"name\": \"%s\", \"grid\": [%u, %u, %u], \"block\": [%u, %u, %u]", function,
           grid_x, grid_y, grid_z, block_x, block_y, block_z);
    return SUCCESS;
}
