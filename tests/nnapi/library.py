"""The C library for tests: `nn.Model_finish(model)` gives the result code, and `nn.ok.Model_finish` raises it."""

from contextlib import ExitStack

import cffi

from nnkiln.nnapi import ResultCode
from nnkiln.nnapi.c.header import declarations

ffi = cffi.FFI()
ffi.cdef(declarations())
NULL = ffi.NULL


class Failure(Exception):
    def __init__(self, function, code):
        super().__init__(f"{function} returned {ResultCode(code).name}")
        self.code = code


class _Checked:
    def __init__(self, library):
        self._library = library

    def __getattr__(self, name):
        function = getattr(self._library, name)

        def call(*arguments):
            if code := function(*arguments):
                raise Failure(name, code)

        return vars(self).setdefault(name, call)


class Library:
    def __init__(self, path):
        self.path = path
        self._symbols = ffi.dlopen(str(path), ffi.RTLD_LOCAL)
        self.ok = _Checked(self)

    def __getattr__(self, name):
        return vars(self).setdefault(name, getattr(self._symbols, f"ANeuralNetworks{'' if '_' in name else '_'}{name}"))

    def get(self, name, type, *arguments):
        """What the function writes through its last argument, a pointer to `type`."""
        result = ffi.new(f"{type}*")
        getattr(self.ok, name)(*arguments, result)
        return result[0]

    def make(self, cleanup: ExitStack, name, *arguments, kind=None):
        """The object that the function makes, which `cleanup` frees."""
        kind = kind or name.partition("_")[0]
        handle = self.get(name, f"ANeuralNetworks{kind}*", *arguments)
        cleanup.callback(getattr(self, f"{kind}_free"), handle)
        return handle

    def devices(self):
        """By name."""
        count = self.get("getDeviceCount", "uint32_t")
        handles = [self.get("getDevice", "ANeuralNetworksDevice*", index) for index in range(count)]
        return {ffi.string(self.get("Device_getName", "char*", handle)).decode(): handle for handle in handles}

    def output_shape(self, execution, index):
        rank = self.get("Execution_getOutputOperandRank", "uint32_t", execution, index)
        dimensions = ffi.new("uint32_t[]", rank)
        if rank:
            self.ok.Execution_getOutputOperandDimensions(execution, index, dimensions)
        return list(dimensions)


def operand_type(code, dimensions=(), scale=0.0, zero_point=0):
    sizes = ffi.new("uint32_t[]", list(dimensions)) if dimensions else NULL
    type = ffi.new("ANeuralNetworksOperandType*", [code, len(dimensions), sizes, scale, zero_point])
    return ffi.gc(type, lambda _, keeps=(type, sizes): None)


def counted(items):
    """A list as C takes it: the count, then the pointer."""
    return len(items), list(items)
