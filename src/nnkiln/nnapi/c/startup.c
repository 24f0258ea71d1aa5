/* Brings up Python for the library's functions, in a program that may or may not be running Python already.
 *
 * This is pasted into the extension module that cffi generates, after definitions of PYTHON_EXECUTABLE, FIND_NNKILN and
 * INIT_MODULE. cffi's own embedding will not do: it starts the base interpreter rather than the environment that built
 * the library, it answers a failed start with 0, which is ANEURALNETWORKS_NO_ERROR, and on Python 3.11 it hangs in a
 * process that has imported PyTorch.
 */
#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>

enum { NOT_STARTED, RUNNING, FAILED };
static atomic_int state = NOT_STARTED;

static void give_up(const char* reason) {
    state = FAILED;
    fprintf(stderr, "nnkiln: libneuralnetworks.so cannot start: %s.\n"
                    "It needs the Python environment of %s; build it again with `nnkiln nnapi-lib`.\n",
            reason, PYTHON_EXECUTABLE);
}

static void start_interpreter(void) {
    int major = 0, minor = 0;
    sscanf(Py_GetVersion(), "%d.%d", &major, &minor);
    if (major != PY_MAJOR_VERSION || minor != PY_MINOR_VERSION) {
        give_up("this process runs another version of Python");
        return;
    }
    /* Under RTLD_LOCAL, extension modules would not find libpython's symbols. */
    Dl_info libpython;
    if (dladdr((void*)Py_IsInitialized, &libpython)) {
        dlopen(libpython.dli_fname, RTLD_NOW | RTLD_NOLOAD | RTLD_GLOBAL);
    }
    if (Py_IsInitialized()) {
        return;
    }
    /* Isolated: the host's environment, locale, signal handlers and streams are not Python's business. */
    PyPreConfig encoding;
    PyPreConfig_InitIsolatedConfig(&encoding);
    encoding.utf8_mode = 1;
    PyConfig config;
    PyConfig_InitIsolatedConfig(&config);
    PyStatus status = Py_PreInitialize(&encoding);
    if (!PyStatus_Exception(status)) {
        status = PyConfig_SetBytesString(&config, &config.executable, PYTHON_EXECUTABLE);
    }
    if (!PyStatus_Exception(status)) {
        status = Py_InitializeFromConfig(&config);
    }
    PyConfig_Clear(&config);
    if (PyStatus_Exception(status)) {
        give_up(status.err_msg ? status.err_msg : "Python did not start");
        return;
    }
    PyEval_SaveThread();
}

PyMODINIT_FUNC INIT_MODULE(void);

static bool attach_functions(void) {
    PyObject* names = PyDict_New();
    PyObject* found = names ? PyRun_String(FIND_NNKILN, Py_file_input, names, names) : NULL;
    PyObject* module = found ? INIT_MODULE() : NULL;
    PyObject* ffi = module ? PyObject_GetAttrString(module, "ffi") : NULL;
    PyObject* bindings = ffi ? PyImport_ImportModule("nnkiln.nnapi.c.bindings") : NULL;
    PyObject* result = bindings ? PyObject_CallMethod(bindings, "attach", "(O)", ffi) : NULL;
    Py_XDECREF(names); /* the others stay for as long as the process */
    if (!result) {
        PyErr_Print();
    }
    return result != NULL;
}

static void start_nnkiln(void) {
    static pthread_mutex_t starting = PTHREAD_MUTEX_INITIALIZER;
    PyGILState_STATE interpreter_lock = PyGILState_Ensure();
    Py_BEGIN_ALLOW_THREADS /* the thread that we wait for needs the interpreter */
    pthread_mutex_lock(&starting);
    Py_END_ALLOW_THREADS
    if (state == NOT_STARTED) {
        if (attach_functions()) {
            state = RUNNING;
        } else {
            give_up("nnkiln could not be imported");
        }
    }
    pthread_mutex_unlock(&starting);
    PyGILState_Release(interpreter_lock);
}

/* Whether Python can be called. It cannot once a Python host has shut down, when its destructors may still call us. */
static bool is_ready(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (state == NOT_STARTED) {
        pthread_once(&once, start_interpreter);
        if (state == NOT_STARTED) {
            start_nnkiln();
        }
    }
    return state == RUNNING && Py_IsInitialized();
}
