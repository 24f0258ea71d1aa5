/* Calls a model in a loop through TensorFlow Lite's C interface. Prints a hash of its outputs, and a call's time. */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "tensorflow/lite/c/c_api.h"

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e6 + time.tv_nsec / 1e3;
}

int main(int count, char** arguments) {
    if (count < 3) return fprintf(stderr, "usage: %s MODEL CALLS [xnnpack]\n", arguments[0]), 2;
    TfLiteInterpreterOptions* options = TfLiteInterpreterOptionsCreate();
    if (count > 3) TfLiteInterpreterOptionsAddDelegate(options, TfLiteXNNPackDelegateCreate(NULL));
    TfLiteModel* model = TfLiteModelCreateFromFile(arguments[1]);
    TfLiteInterpreter* interpreter = model ? TfLiteInterpreterCreate(model, options) : NULL;
    if (!interpreter || TfLiteInterpreterAllocateTensors(interpreter) != kTfLiteOk) return 1;

    TfLiteTensor* input = TfLiteInterpreterGetInputTensor(interpreter, 0);
    const TfLiteTensor* output = TfLiteInterpreterGetOutputTensor(interpreter, 0);
    size_t input_bytes = TfLiteTensorByteSize(input), output_bytes = TfLiteTensorByteSize(output);
    unsigned char *x = malloc(input_bytes), *y = calloc(1, output_bytes);
    for (size_t at = 0; at < input_bytes; at++) x[at] = 56 + at * at % 7; /* as floats, these are small and normal */

    double least = 1e30;
    for (int round = 0, calls = atoi(arguments[2]); round < 10; round++) {
        double start = now();
        for (int call = 0; call < calls; call++) {
            if (TfLiteTensorCopyFromBuffer(input, x, input_bytes) || TfLiteInterpreterInvoke(interpreter) ||
                TfLiteTensorCopyToBuffer(output, y, output_bytes)) return 1;
        }
        double each = (now() - start) / calls;
        if (each < least) least = each;
    }
    unsigned hash = 0;
    for (size_t at = 0; at < output_bytes; at++) hash = hash * 31 + y[at];
    printf("%08x %.3f us\n", hash, least);

    free(x), free(y);
    TfLiteInterpreterDelete(interpreter);
    TfLiteInterpreterOptionsDelete(options);
    TfLiteModelDelete(model);
}
