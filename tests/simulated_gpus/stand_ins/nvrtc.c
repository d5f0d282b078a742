// NVRTC, CUDA's run-time compiler, needs no GPU. These record a call and pass it to the real one.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#include "simulation.h"

#define REAL(name) ((typeof(&name))dlsym(dlopen("libnvrtc.so.11.2", RTLD_LAZY), #name))

// MXNet compiles a program in the thread that has just created it.
static __thread char *latest_source;

int nvrtcCreateProgram(
    void **program, const char *source, const char *name, int count, const char **headers,
    const char **header_names) {
    free(latest_source);
    latest_source = json_string(source);
    return REAL(nvrtcCreateProgram)(program, source, name, count, headers, header_names);
}

int nvrtcCompileProgram(void *program, int count, const char **options) {
    char *listed;
    size_t size;
    FILE *list = open_memstream(&listed, &size);
    for (int i = 0; i < count; i++) {
        char *option = json_string(options[i]);
        fprintf(list, i ? ", %s" : "%s", option);
        free(option);
    }
    fclose(list);
    record("compile", "\"options\": [%s], \"source\": %s", listed, latest_source);
    free(listed);
    return REAL(nvrtcCompileProgram)(program, count, options);
}
