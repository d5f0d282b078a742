// What the stand-ins share. They declare only the leading arguments that they read, which the
// x86-64 calling convention allows, so they need none of NVIDIA's headers.
#pragma once
#include <stddef.h>

enum { DEVICE_COUNT = 8 };

// The status codes of both the runtime and the driver.
enum { SUCCESS = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, INVALID_DEVICE = 101 };

typedef struct { unsigned x, y, z; } dim3;

extern __thread int current_device;

// 70 for a V100, 80 for an A100.
int architecture(void);

// Whether a real card would accept a kernel with this configuration.
int can_launch(dim3 grid, dim3 block, size_t shared_bytes);

// Appends {"kind": kind, "device": current_device, fields...} to the log of calls.
void record(const char *kind, const char *fields, ...) __attribute__((format(printf, 2, 3)));

// `text` as a JSON string, with its quotes. The caller frees it.
char *json_string(const char *text);

// For the libraries' handles, which MXNet only compares with null.
int new_handle(void **handle);
