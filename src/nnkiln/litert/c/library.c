/* The functions of libtensorflowlite_c.so. This follows `embedding/startup.c`.
 *
 * Python owns and fills in the structures below: see `structures.py`. So to read a tensor or to invoke compiled code
 * needs no Python, and whatever changes a structure is a method in `bindings.py`.
 */
#include "c_api.h"

typedef struct {
    int size, data[];
} Sizes;

enum { READ_ONLY = 1 };

struct TfLiteTensor { /* the start of TensorFlow's own, since some bindings read its fields */
    TfLiteType type;
    void* data;
    Sizes* dims;
    TfLiteQuantizationParams params;
    int allocation_type;
    size_t bytes;
    const void* allocation;
    const char* name;
};

typedef struct {
    void *target, *source;
    size_t bytes;
} Copy;

typedef struct {
    PyObject* self;
    int32_t (*run)(void* context); /* null while a call must go through Python */
    void* context;
    Copy* copies; /* to be made first, up to one without a target */
} Subgraph;

typedef struct {
    int32_t count;
    int* indices;
    const char** names;
    TfLiteTensor** tensors;
} Ends;

typedef struct {
    TfLiteErrorReporter function;
    void* user_data;
} Reporter;

struct TfLiteSignatureRunner {
    const char* key;
    TfLiteInterpreter* interpreter;
    Subgraph* subgraph;
    Ends inputs, outputs;
};

struct TfLiteInterpreter {
    PyObject* self;
    TfLiteSignatureRunner main;
    int32_t signature_count;
    TfLiteSignatureRunner* signatures;
    Reporter reporter;
    int32_t is_cancellable;
    atomic_int is_cancelled;
};

struct TfLiteModel {
    PyObject* self;
    Reporter reporter;
};

struct TfLiteInterpreterOptions {
    int32_t threads, delegate_threads;
    Reporter reporter;
    bool is_cancellable;
};

/* Calling Python */

static PyObject* bindings;
static _Thread_local TfLiteInterpreter* running;

/* Long kernels ask this ten times a second. */
static int32_t must_stop(void) { return running && running->is_cancelled; }

static bool attach_functions(void) {
    bindings = PyImport_ImportModule("nnkiln.litert.c.bindings");
    return bindings && PyObject_CallMethod(bindings, "attach", "iN", LAYOUT, PyLong_FromVoidPtr((void*)must_stop));
}

static void report(Reporter reporter, const char* format, ...) {
    va_list arguments;
    va_start(arguments, format);
    if (reporter.function) {
        reporter.function(reporter.user_data, format, arguments);
    } else {
        fprintf(stderr, "ERROR: nnkiln: %s\n", va_arg(arguments, const char*));
    }
    va_end(arguments);
}

/* Calls a method of `self`, or a function of the bindings, that returns an address or None. NULL means failure. */
static void* call(Reporter reporter, PyObject* self, const char* method, const char* format, ...) {
    if (!is_ready()) return NULL;
    PyGILState_STATE lock = PyGILState_Ensure();
    va_list list;
    va_start(list, format);
    PyObject* arguments = Py_VaBuildValue(format, list);
    va_end(list);
    PyObject* result = arguments ? PyObject_CallMethod(bindings, "call", "OsO", self ? self : bindings, method, arguments) : NULL;
    void* address = result && PyLong_Check(result) ? PyLong_AsVoidPtr(result) : NULL;
    char* message = result && PyBytes_Check(result) ? strdup(PyBytes_AsString(result)) : NULL;
    if (!result) PyErr_WriteUnraisable(bindings);
    Py_XDECREF(arguments);
    Py_XDECREF(result);
    PyGILState_Release(lock);
    if (message) report(reporter, "%s", message);
    free(message);
    return address;
}

#define ON_SUBGRAPH(runner, ...) \
    ((runner) && call((runner)->interpreter->reporter, (runner)->subgraph->self, __VA_ARGS__) ? kTfLiteOk : kTfLiteError)
#define MAIN(interpreter) ((interpreter) ? (TfLiteSignatureRunner*)&(interpreter)->main : NULL)

const char* TfLiteVersion(void) { return "2.17.1"; } /* whose interface this is */
const char* TfLiteExtensionApisVersion(void) { return TfLiteVersion(); }
int TfLiteSchemaVersion(void) { return 3; }

const char* TfLiteTypeGetName(TfLiteType type) {
    static const char* const names[] = {
        "NOTYPE", "FLOAT32", "INT32", "UINT8", "INT64", "STRING", "BOOL", "INT16", "COMPLEX64", "INT8", "FLOAT16",
        "FLOAT64", "COMPLEX128", "UINT64", "RESOURCE", "VARIANT", "UINT32", "UINT16", "INT4", "BFLOAT16"};
    return (size_t)type < sizeof names / sizeof *names ? names[type] : "Unknown type";
}

/* Models */

static TfLiteModel* reporting(TfLiteModel* model, Reporter reporter) {
    if (model) model->reporter = reporter;
    return model;
}

TfLiteModel* TfLiteModelCreateWithErrorReporter(const void* data, size_t size, TfLiteErrorReporter function, void* user) {
    Reporter reporter = {function, user};
    if (!data || size > PY_SSIZE_T_MAX) return NULL;
    return reporting(call(reporter, NULL, "model_from_bytes", "(y#)", data, (Py_ssize_t)size), reporter);
}

TfLiteModel* TfLiteModelCreateFromFileWithErrorReporter(const char* path, TfLiteErrorReporter function, void* user) {
    Reporter reporter = {function, user};
    return path ? reporting(call(reporter, NULL, "model_from_file", "(y)", path), reporter) : NULL;
}

TfLiteModel* TfLiteModelCreate(const void* data, size_t size) {
    return TfLiteModelCreateWithErrorReporter(data, size, NULL, NULL);
}

TfLiteModel* TfLiteModelCreateFromFile(const char* path) {
    return TfLiteModelCreateFromFileWithErrorReporter(path, NULL, NULL);
}

/* Once a Python host has shut down, the handle's memory is gone. */
void TfLiteModelDelete(TfLiteModel* model) {
    if (model && is_ready()) call(model->reporter, NULL, "delete", "(O)", model->self);
}

/* Options */

TfLiteInterpreterOptions* TfLiteInterpreterOptionsCreate(void) { return calloc(1, sizeof(TfLiteInterpreterOptions)); }
void TfLiteInterpreterOptionsDelete(TfLiteInterpreterOptions* options) { free(options); }

TfLiteInterpreterOptions* TfLiteInterpreterOptionsCopy(const TfLiteInterpreterOptions* from) {
    TfLiteInterpreterOptions* options = TfLiteInterpreterOptionsCreate();
    if (options && from) *options = *from;
    return options;
}

void TfLiteInterpreterOptionsSetNumThreads(TfLiteInterpreterOptions* options, int32_t threads) {
    if (options) options->threads = threads;
}

void TfLiteInterpreterOptionsSetErrorReporter(TfLiteInterpreterOptions* options, TfLiteErrorReporter function, void* user) {
    if (options) options->reporter = (Reporter){function, user};
}

TfLiteStatus TfLiteInterpreterOptionsEnableCancellation(TfLiteInterpreterOptions* options, bool enable) {
    if (options) options->is_cancellable = enable;
    return options ? kTfLiteOk : kTfLiteError;
}

/* A delegate of ours is the address of one of these bytes, whose position is its number of threads. */
static char delegates[1024];

TfLiteXNNPackDelegateOptions TfLiteXNNPackDelegateOptionsDefault(void) { return (TfLiteXNNPackDelegateOptions){0}; }
void TfLiteXNNPackDelegateDelete(TfLiteDelegate* delegate) {}

TfLiteDelegate* TfLiteXNNPackDelegateCreate(const TfLiteXNNPackDelegateOptions* options) {
    uint32_t threads = options ? options->num_threads : 0;
    return (TfLiteDelegate*)&delegates[threads < sizeof delegates ? threads : 0];
}

void TfLiteInterpreterOptionsAddDelegate(TfLiteInterpreterOptions* options, TfLiteDelegate* delegate) {
    uintptr_t threads = (uintptr_t)delegate - (uintptr_t)delegates;
    if (options && threads < sizeof delegates) options->delegate_threads = threads;
}

void TfLiteInterpreterOptionsSetUseNNAPI(TfLiteInterpreterOptions* options, bool enable) {}
void TfLiteInterpreterOptionsSetEnableDelegateFallback(TfLiteInterpreterOptions* options, bool enable) {}
void TfLiteInterpreterOptionsAddOperator(TfLiteInterpreterOptions* options, TfLiteOperator* kernel) {}
void TfLiteInterpreterOptionsAddBuiltinOp(TfLiteInterpreterOptions* options, int code, const TfLiteRegistration* kernel,
                                          int32_t first, int32_t last) {}
void TfLiteInterpreterOptionsAddCustomOp(TfLiteInterpreterOptions* options, const char* name,
                                         const TfLiteRegistration* kernel, int32_t first, int32_t last) {}

/* Signature runners. An interpreter's own functions use its `main` one. */

static bool has(const Ends* ends, int32_t position) { return position >= 0 && position < ends->count; }
static TfLiteTensor* tensor_at(const Ends* ends, int32_t at) { return has(ends, at) ? ends->tensors[at] : NULL; }
static const char* name_at(const Ends* ends, int32_t at) { return has(ends, at) ? ends->names[at] : NULL; }
static int32_t index_at(const Ends* ends, int32_t at) { return has(ends, at) ? ends->indices[at] : -1; }

static const Ends no_ends;
static const Ends* inputs(const TfLiteSignatureRunner* runner) { return runner ? &runner->inputs : &no_ends; }
static const Ends* outputs(const TfLiteSignatureRunner* runner) { return runner ? &runner->outputs : &no_ends; }

static int32_t position_of(const Ends* ends, const char* name) {
    for (int32_t at = 0; name && at < ends->count; at++) {
        if (!strcmp(ends->names[at], name)) return at;
    }
    return -1;
}

static TfLiteStatus resize(TfLiteSignatureRunner* runner, int32_t input, const int* sizes, int32_t rank) {
    if (!has(inputs(runner), input) || rank < 0 || (rank && !sizes)) return kTfLiteError;
    const char* bytes = rank ? (const char*)sizes : "";
    return ON_SUBGRAPH(runner, "resize", "(iy#)", runner->inputs.indices[input], bytes, (Py_ssize_t)(rank * sizeof(int)));
}

size_t TfLiteSignatureRunnerGetInputCount(const TfLiteSignatureRunner* r) { return inputs(r)->count; }
size_t TfLiteSignatureRunnerGetOutputCount(const TfLiteSignatureRunner* r) { return outputs(r)->count; }
const char* TfLiteSignatureRunnerGetInputName(const TfLiteSignatureRunner* r, int32_t at) { return name_at(inputs(r), at); }
const char* TfLiteSignatureRunnerGetOutputName(const TfLiteSignatureRunner* r, int32_t at) { return name_at(outputs(r), at); }
TfLiteStatus TfLiteSignatureRunnerAllocateTensors(TfLiteSignatureRunner* r) { return ON_SUBGRAPH(r, "allocate", "()"); }
void TfLiteSignatureRunnerDelete(TfLiteSignatureRunner* r) {} /* it is part of its interpreter */

TfLiteTensor* TfLiteSignatureRunnerGetInputTensor(TfLiteSignatureRunner* runner, const char* name) {
    return tensor_at(inputs(runner), position_of(inputs(runner), name));
}

const TfLiteTensor* TfLiteSignatureRunnerGetOutputTensor(const TfLiteSignatureRunner* runner, const char* name) {
    return tensor_at(outputs(runner), position_of(outputs(runner), name));
}

TfLiteStatus TfLiteSignatureRunnerResizeInputTensor(TfLiteSignatureRunner* runner, const char* name, const int* sizes,
                                                    int32_t rank) {
    return resize(runner, position_of(inputs(runner), name), sizes, rank);
}

TfLiteStatus TfLiteSignatureRunnerInvoke(TfLiteSignatureRunner* runner) {
    if (!runner) return kTfLiteError;
    const Subgraph* subgraph = runner->subgraph;
    if (!subgraph->run) return ON_SUBGRAPH(runner, "invoke", "()");
    for (const Copy* copy = subgraph->copies; copy->target; copy++) {
        memcpy(copy->target, copy->source, copy->bytes);
    }
    running = runner->interpreter;
    atomic_store_explicit(&running->is_cancelled, false, memory_order_relaxed);
    int32_t status = subgraph->run(subgraph->context);
    if (!status) return kTfLiteOk;
    bool is_cancelled = running->is_cancelled;
    ON_SUBGRAPH(runner, "fail", "(ii)", status, is_cancelled);
    return is_cancelled ? kTfLiteCancelled : kTfLiteError;
}

TfLiteStatus TfLiteSignatureRunnerCancel(TfLiteSignatureRunner* runner) {
    if (!runner || !runner->interpreter->is_cancellable) return kTfLiteError;
    runner->interpreter->is_cancelled = true;
    return kTfLiteOk;
}

/* Interpreters */

TfLiteInterpreter* TfLiteInterpreterCreate(const TfLiteModel* model, const TfLiteInterpreterOptions* given) {
    if (!model) return NULL;
    TfLiteInterpreterOptions options = given ? *given : (TfLiteInterpreterOptions){0};
    Reporter reporter = options.reporter.function ? options.reporter : model->reporter;
    int32_t threads = options.threads > options.delegate_threads ? options.threads : options.delegate_threads;
    TfLiteInterpreter* interpreter = call(reporter, NULL, "interpreter_of", "(Oi)", model->self, threads);
    if (interpreter) {
        interpreter->reporter = reporter;
        interpreter->is_cancellable = options.is_cancellable;
    }
    return interpreter;
}

void TfLiteInterpreterDelete(TfLiteInterpreter* interpreter) {
    if (interpreter && is_ready()) call(interpreter->reporter, NULL, "delete", "(O)", interpreter->self);
}

int32_t TfLiteInterpreterGetInputTensorCount(const TfLiteInterpreter* i) { return inputs(MAIN(i))->count; }
int32_t TfLiteInterpreterGetOutputTensorCount(const TfLiteInterpreter* i) { return outputs(MAIN(i))->count; }
const int* TfLiteInterpreterInputTensorIndices(const TfLiteInterpreter* i) { return inputs(MAIN(i))->indices; }
const int* TfLiteInterpreterOutputTensorIndices(const TfLiteInterpreter* i) { return outputs(MAIN(i))->indices; }
int32_t TfLiteInterpreterGetInputTensorIndex(const TfLiteInterpreter* i, int32_t at) { return index_at(inputs(MAIN(i)), at); }
int32_t TfLiteInterpreterGetOutputTensorIndex(const TfLiteInterpreter* i, int32_t at) { return index_at(outputs(MAIN(i)), at); }
TfLiteTensor* TfLiteInterpreterGetInputTensor(const TfLiteInterpreter* i, int32_t at) { return tensor_at(inputs(MAIN(i)), at); }
TfLiteStatus TfLiteInterpreterAllocateTensors(TfLiteInterpreter* i) { return TfLiteSignatureRunnerAllocateTensors(MAIN(i)); }
TfLiteStatus TfLiteInterpreterInvoke(TfLiteInterpreter* i) { return TfLiteSignatureRunnerInvoke(MAIN(i)); }
TfLiteStatus TfLiteInterpreterCancel(const TfLiteInterpreter* i) { return TfLiteSignatureRunnerCancel(MAIN(i)); }
TfLiteStatus TfLiteInterpreterResetVariableTensors(TfLiteInterpreter* i) { return ON_SUBGRAPH(MAIN(i), "reset", "()"); }
int32_t TfLiteInterpreterGetSignatureCount(const TfLiteInterpreter* i) { return i ? i->signature_count : 0; }

const TfLiteTensor* TfLiteInterpreterGetOutputTensor(const TfLiteInterpreter* interpreter, int32_t output) {
    return tensor_at(outputs(MAIN(interpreter)), output);
}

TfLiteTensor* TfLiteInterpreterGetTensor(const TfLiteInterpreter* interpreter, int index) {
    return interpreter ? call(interpreter->reporter, interpreter->main.subgraph->self, "tensor", "(i)", index) : NULL;
}

TfLiteStatus TfLiteInterpreterResizeInputTensor(TfLiteInterpreter* interpreter, int32_t input, const int* sizes, int32_t rank) {
    return resize(MAIN(interpreter), input, sizes, rank);
}

const char* TfLiteInterpreterGetSignatureKey(const TfLiteInterpreter* interpreter, int32_t at) {
    return at >= 0 && at < TfLiteInterpreterGetSignatureCount(interpreter) ? interpreter->signatures[at].key : NULL;
}

TfLiteSignatureRunner* TfLiteInterpreterGetSignatureRunner(const TfLiteInterpreter* interpreter, const char* key) {
    for (int32_t at = 0; at < TfLiteInterpreterGetSignatureCount(interpreter); at++) {
        if (!key || !strcmp(interpreter->signatures[at].key, key)) return &interpreter->signatures[at];
    }
    return key ? NULL : MAIN(interpreter);
}

/* Tensors */

TfLiteType TfLiteTensorType(const TfLiteTensor* tensor) { return tensor ? tensor->type : kTfLiteNoType; }
int32_t TfLiteTensorNumDims(const TfLiteTensor* tensor) { return tensor ? tensor->dims->size : -1; }
size_t TfLiteTensorByteSize(const TfLiteTensor* tensor) { return tensor ? tensor->bytes : 0; }
void* TfLiteTensorData(const TfLiteTensor* tensor) { return tensor ? tensor->data : NULL; }
const char* TfLiteTensorName(const TfLiteTensor* tensor) { return tensor ? tensor->name : NULL; }

int32_t TfLiteTensorDim(const TfLiteTensor* tensor, int32_t axis) {
    return axis >= 0 && axis < TfLiteTensorNumDims(tensor) ? tensor->dims->data[axis] : -1;
}

TfLiteQuantizationParams TfLiteTensorQuantizationParams(const TfLiteTensor* tensor) {
    return tensor ? tensor->params : (TfLiteQuantizationParams){0};
}

static bool fits(const TfLiteTensor* tensor, const void* data, size_t size) {
    return tensor && tensor->bytes == size && (!size || (data && tensor->data));
}

TfLiteStatus TfLiteTensorCopyFromBuffer(TfLiteTensor* tensor, const void* data, size_t size) {
    if (!fits(tensor, data, size) || tensor->allocation_type == READ_ONLY) return kTfLiteError;
    if (size) memmove(tensor->data, data, size);
    return kTfLiteOk;
}

TfLiteStatus TfLiteTensorCopyToBuffer(const TfLiteTensor* tensor, void* data, size_t size) {
    if (!fits(tensor, data, size)) return kTfLiteError;
    if (size) memmove(data, tensor->data, size);
    return kTfLiteOk;
}
