"""The back ends, as NNAPI's devices."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from nnkiln._version import VERSION
from nnkiln.backends import reference
from nnkiln.graph import BackendError
from nnkiln.nnapi.codes import FEATURE_LEVEL, DeviceTypeCode, FeatureLevelCode
from nnkiln.nnapi.errors import listed, require_data


@dataclass(frozen=True)
class Device:
    """One of `devices()`. `backend` is its name in `nnkiln.compile`."""

    name: str
    backend: str
    type: DeviceTypeCode = DeviceTypeCode.DEVICE_CPU
    version: str = VERSION
    feature_level: FeatureLevelCode = FEATURE_LEVEL


CPU = Device("nnkiln-cpu", "cpu")
_REFERENCE = Device("nnapi-reference", reference.NAME)  # clients know this name from Android, and avoid it as slow
_PREFERRED = (CPU.backend, "opencl", _REFERENCE.backend)


@cache
def devices() -> tuple[Device, ...]:
    """The CPU back end, the reference, and then OpenCL's default device if there is one."""
    from nnkiln.backends import opencl

    try:
        kind = opencl.devices()[0].kind
    except BackendError:
        return CPU, _REFERENCE
    return CPU, _REFERENCE, Device("nnkiln-opencl", "opencl", DeviceTypeCode[f"DEVICE_{kind.upper()}"])


def has_half_precision(backend: str) -> bool:
    if backend != "opencl":
        return False
    from nnkiln.backends import opencl

    return opencl.devices()[0].has_half


def checked_devices(chosen: Sequence[Device]) -> list[Device]:
    """`chosen`, in the order in which a compilation prefers them."""
    chosen = listed(chosen, "devices")
    known = [device for device in devices() if any(isinstance(each, Device) and each == device for each in chosen)]
    require_data(chosen, "the list of devices is empty")
    require_data(len(known) == len(chosen), "the list of devices holds one twice, or something that is no device")
    return sorted(known, key=lambda device: _PREFERRED.index(device.backend))
