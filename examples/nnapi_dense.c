/* One fully connected layer with a ReLU, through NNAPI.
 *
 *     nnkiln nnapi-lib -o build/nnapi
 *     cc examples/nnapi_dense.c -Ibuild/nnapi -Lbuild/nnapi -lneuralnetworks -Wl,-rpath,"$PWD/build/nnapi" -o build/dense
 *     build/dense
 */
#include <NeuralNetworks.h>
#include <stdio.h>
#include <stdlib.h>

#define CHECK(call)                                                                       \
    do {                                                                                  \
        int code = (call);                                                                \
        if (code != ANEURALNETWORKS_NO_ERROR) {                                           \
            fprintf(stderr, "%s returned %d; set NNKILN_LOG=1 for why\n", #call, code);   \
            exit(1);                                                                      \
        }                                                                                 \
    } while (0)

enum { INPUT, WEIGHTS, BIAS, ACTIVATION, OUTPUT };

static void add_tensor(ANeuralNetworksModel* model, uint32_t rank, const uint32_t* dimensions) {
    ANeuralNetworksOperandType type = {ANEURALNETWORKS_TENSOR_FLOAT32, rank, dimensions, 0.0f, 0};
    CHECK(ANeuralNetworksModel_addOperand(model, &type));
}

static ANeuralNetworksModel* build_model(void) {
    static const float weights[2][3] = {{1, 2, 3}, {-1, 0, 1}}, bias[2] = {0.5f, -1};
    const int32_t activation = ANEURALNETWORKS_FUSED_RELU;
    const ANeuralNetworksOperandType scalar = {ANEURALNETWORKS_INT32, 0, NULL, 0.0f, 0};

    ANeuralNetworksModel* model;
    CHECK(ANeuralNetworksModel_create(&model));
    add_tensor(model, 2, (uint32_t[]){1, 3});
    add_tensor(model, 2, (uint32_t[]){2, 3});
    add_tensor(model, 1, (uint32_t[]){2});
    CHECK(ANeuralNetworksModel_addOperand(model, &scalar));
    add_tensor(model, 2, (uint32_t[]){1, 2});
    CHECK(ANeuralNetworksModel_setOperandValue(model, WEIGHTS, weights, sizeof weights));
    CHECK(ANeuralNetworksModel_setOperandValue(model, BIAS, bias, sizeof bias));
    CHECK(ANeuralNetworksModel_setOperandValue(model, ACTIVATION, &activation, sizeof activation));

    const uint32_t operands[] = {INPUT, WEIGHTS, BIAS, ACTIVATION}, input = INPUT, output = OUTPUT;
    CHECK(ANeuralNetworksModel_addOperation(model, ANEURALNETWORKS_FULLY_CONNECTED, 4, operands, 1, &output));
    CHECK(ANeuralNetworksModel_identifyInputsAndOutputs(model, 1, &input, 1, &output));
    CHECK(ANeuralNetworksModel_finish(model));
    return model;
}

int main(void) {
    ANeuralNetworksModel* model = build_model();
    ANeuralNetworksCompilation* compilation;
    CHECK(ANeuralNetworksCompilation_create(model, &compilation));
    CHECK(ANeuralNetworksCompilation_finish(compilation));

    float x[3], y[2];
    ANeuralNetworksExecution* execution;
    CHECK(ANeuralNetworksExecution_create(compilation, &execution));
    CHECK(ANeuralNetworksExecution_setReusable(execution, true));
    CHECK(ANeuralNetworksExecution_setInput(execution, 0, NULL, x, sizeof x));
    CHECK(ANeuralNetworksExecution_setOutput(execution, 0, NULL, y, sizeof y));
    for (int step = 1; step <= 2; step++) {
        x[0] = 1, x[1] = 2, x[2] = (float)(step * step);
        CHECK(ANeuralNetworksExecution_compute(execution));
        printf("%g %g %g -> %g %g\n", x[0], x[1], x[2], y[0], y[1]);
    }

    ANeuralNetworksExecution_free(execution);
    ANeuralNetworksCompilation_free(compilation);
    ANeuralNetworksModel_free(model);
    return 0;
}
