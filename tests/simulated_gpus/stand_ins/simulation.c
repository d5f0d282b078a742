// The simulated cards, and the log of what MXNet asks of them.
#define _GNU_SOURCE
#include "simulation.h"

#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

__thread int current_device;
static int log_file = -1;

__attribute__((constructor)) static void open_log(void) {
    log_file = open(getenv("SIMULATED_GPUS_LOG"), O_WRONLY | O_APPEND | O_CREAT, 0644);
}

int architecture(void) { return atoi(getenv("SIMULATED_GPUS_SM")); }

int can_launch(dim3 grid, dim3 block, size_t shared_bytes) {
    size_t threads = (size_t)block.x * block.y * block.z;
    int grid_fits = grid.x < 1u << 31 && grid.y <= 65535 && grid.z <= 65535;
    int block_fits = threads <= 1024 && block.z <= 64 && shared_bytes <= 48 * 1024;
    return grid.x && grid.y && grid.z && threads && grid_fits && block_fits;
}

void record(const char *kind, const char *fields, ...) {
    char *filled, *line;
    va_list values;
    va_start(values, fields);
    if (vasprintf(&filled, fields, values) < 0) abort();
    va_end(values);
    int size = asprintf(
        &line, "{\"kind\": \"%s\", \"device\": %d, %s}\n", kind, current_device, filled);
    // One write, so that the lines of threads and processes do not mix.
    if (size < 0 || write(log_file, line, size) != size) abort();
    free(filled);
    free(line);
}

char *json_string(const char *text) {
    char *quoted = malloc(6 * strlen(text) + 3), *end = quoted;
    *end++ = '"';
    for (const unsigned char *c = (const unsigned char *)text; *c; c++) {
        if (*c < ' ' || *c == '"' || *c == '\\') end += sprintf(end, "\\u%04x", *c);
        else *end++ = *c;
    }
    strcpy(end, "\"");
    return quoted;
}

int new_handle(void **handle) {
    *handle = malloc(1);
    return SUCCESS;
}
