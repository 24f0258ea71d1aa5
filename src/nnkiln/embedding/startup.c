/* Brings up Python for the library's functions, in a program that may or may not be running Python already.
 *
 * This is pasted into the library's source, after definitions of PYTHON_EXECUTABLE, FIND_NNKILN, LIBRARY and
 * COMMAND. cffi's own embedding will not do: it starts the base interpreter rather than the environment that built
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
    fprintf(stderr, "nnkiln: " LIBRARY " cannot start: %s.\n"
                    "It needs the Python environment of %s; build it again with `nnkiln " COMMAND "`.\n",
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

/* The library's own. If it fails, it leaves a Python exception. */
static bool attach_functions(void);

static bool load_nnkiln(void) {
    PyObject* names = PyDict_New();
    bool is_loaded = names && PyRun_String(FIND_NNKILN, Py_file_input, names, names) && attach_functions();
    Py_XDECREF(names);
    if (!is_loaded) {
        PyErr_Print();
    }
    return is_loaded;
}

static void start_nnkiln(void) {
    static pthread_mutex_t starting = PTHREAD_MUTEX_INITIALIZER;
    PyGILState_STATE interpreter_lock = PyGILState_Ensure();
    Py_BEGIN_ALLOW_THREADS /* the thread that we wait for needs the interpreter */
    pthread_mutex_lock(&starting);
    Py_END_ALLOW_THREADS
    if (state == NOT_STARTED) {
        if (load_nnkiln()) {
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
