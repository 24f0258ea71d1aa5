"""Every error that nnkiln raises on purpose. A message names the cause and, where there is one, the way out."""


class Error(Exception):
    """The base of all nnkiln errors."""


class ModelError(Error, ValueError):
    """A model cannot be read or written, or contradicts itself."""


class UnsupportedError(Error):
    """A well-formed model needs an operator, type or option that nnkiln lacks."""


class InputError(Error, ValueError):
    """An argument or an input array is not what the call takes."""


class ExecutionError(Error, RuntimeError):
    """A run failed on its data, such as an index out of range."""


class BackendError(Error, RuntimeError):
    """A back end cannot work on this machine."""
