/* A program that knows nothing of Python. It loads the library privately, and does what its second argument says. */
#include <NeuralNetworks.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void* library;
#define NN(name) ((__typeof__(ANeuralNetworks##name)*)dlsym(library, "ANeuralNetworks" #name))
#define OK(call) \
    if ((code = (call)) != 0) return code

static ANeuralNetworksCompilation* compilation;

static int compile_negation(void) {
    const uint32_t size = 2, x = 0, y = 1;
    const ANeuralNetworksOperandType type = {ANEURALNETWORKS_TENSOR_FLOAT32, 1, &size, 0, 0};
    ANeuralNetworksModel* model;
    int code;
    OK(NN(Model_create)(&model));
    OK(NN(Model_addOperand)(model, &type));
    OK(NN(Model_addOperand)(model, &type));
    OK(NN(Model_addOperation)(model, ANEURALNETWORKS_NEG, 1, &x, 1, &y));
    OK(NN(Model_identifyInputsAndOutputs)(model, 1, &x, 1, &y));
    OK(NN(Model_finish)(model));
    OK(NN(Compilation_create)(model, &compilation));
    NN(Model_free)(model);
    return NN(Compilation_finish)(compilation);
}

static int compute(int rounds) {
    for (int round = 0, code; round < rounds; round++) {
        float x[2] = {(float)round, 1}, y[2];
        ANeuralNetworksExecution* execution;
        ANeuralNetworksEvent* event = NULL;
        OK(NN(Execution_create)(compilation, &execution));
        OK(NN(Execution_setInput)(execution, 0, NULL, x, sizeof x));
        OK(NN(Execution_setOutput)(execution, 0, NULL, y, sizeof y));
        OK(round % 100 ? NN(Execution_compute)(execution) : NN(Execution_startCompute)(execution, &event));
        NN(Execution_free)(execution);
        NN(Event_free)(event);
        if (y[0] != -x[0] || y[1] != -1) return 100;
    }
    return 0;
}

static long resident_pages(void) {
    long pages = -1;
    FILE* file = fopen("/proc/self/statm", "r");
    if (fscanf(file, "%*d %ld", &pages) != 1) exit(101);
    fclose(file);
    return pages;
}

static void* count_devices(void* count) {
    NN(_getDeviceCount)(count);
    return NULL;
}

int main(int argc, char** argv) {
    int code;
    if (argc != 3 || !(library = dlopen(argv[1], RTLD_NOW | RTLD_LOCAL))) return 102;
    if (!strcmp(argv[2], "race")) { /* the first calls come from several threads, which then end */
        pthread_t threads[4];
        uint32_t counts[4] = {0};
        for (int at = 0; at < 4; at++) pthread_create(&threads[at], NULL, count_devices, &counts[at]);
        for (int at = 0; at < 4; at++) {
            if (pthread_join(threads[at], NULL) || !counts[at]) return 103;
        }
    }
    OK(compile_negation());
    OK(compute(1000));
    if (!strcmp(argv[2], "repeat")) {
        long before = resident_pages();
        OK(compute(100000));
        printf("%ld\n", resident_pages() - before);
    }
    NN(Compilation_free)(compilation);
    return dlclose(library);
}
