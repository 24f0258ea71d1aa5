"""The OpenCL back end: the same kernels as the CPU's, printed as OpenCL C 1.2 and run in one device arena."""

from nnkiln.backends.opencl.backend import OpenClBackend
from nnkiln.backends.opencl.devices import Device, devices

__all__ = ["Device", "OpenClBackend", "devices"]
