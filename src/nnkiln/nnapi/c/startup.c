/* Brings up Python for the library's functions, in a program that may or may not be running Python already.
 *
 * This is pasted into the file that cffi generates, after definitions of PYTHON_EXECUTABLE and FIND_NNKILN. cffi alone
 * would start the base interpreter rather than the environment that built the library, and would answer a failed start
 * with 0, which is ANEURALNETWORKS_NO_ERROR.
 */
#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>

enum { NOT_STARTED, RUNNING, FAILED };
static atomic_int state = NOT_STARTED;

static void give_up(const char* reason) {
    if (atomic_exchange(&state, FAILED) != FAILED) {
        fprintf(stderr, "nnkiln: libneuralnetworks.so cannot start: %s.\n"
                        "It needs the Python environment of %s; build it again with `nnkiln nnapi-lib`.\n",
                reason, PYTHON_EXECUTABLE);
    }
}

static void start_interpreter(void) {
    if (Py_Version >> 16 != PY_VERSION_HEX >> 16) {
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
    PyConfig config;
    PyConfig_InitIsolatedConfig(&config);
    PyStatus status = PyConfig_SetBytesString(&config, &config.executable, PYTHON_EXECUTABLE);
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

static bool find_nnkiln(void) {
    PyGILState_STATE lock = PyGILState_Ensure();
    PyObject* names = PyDict_New();
    PyObject* result = names ? PyRun_String(FIND_NNKILN, Py_file_input, names, names) : NULL;
    if (!result) {
        PyErr_Print();
    }
    Py_XDECREF(result);
    Py_XDECREF(names);
    PyGILState_Release(lock);
    return result != NULL;
}

/* Whether Python can be called. It cannot once a Python host has shut down, when its destructors may still call us. */
static bool is_ready(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (state == NOT_STARTED) {
        /* Only what needs no interpreter lock is done once: a thread that waits here may be holding that lock. */
        pthread_once(&once, start_interpreter);
        if (state == NOT_STARTED) {
            if (find_nnkiln() && cffi_start_python() == 0) {
                state = RUNNING;
            } else {
                give_up("nnkiln could not be imported");
            }
        }
    }
    return state == RUNNING && Py_IsInitialized();
}
