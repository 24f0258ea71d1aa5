"""The back ends, as NNAPI's devices."""

from collections.abc import Sequence
from dataclasses import dataclass

from nnkiln._version import VERSION
from nnkiln.backends import reference
from nnkiln.nnapi.codes import FEATURE_LEVEL, DeviceTypeCode, FeatureLevelCode
from nnkiln.nnapi.errors import require_data


@dataclass(frozen=True)
class Device:
    """One of `devices()`. `backend` is its name in `nnkiln.compile`."""

    name: str
    backend: str
    type: DeviceTypeCode = DeviceTypeCode.DEVICE_CPU
    version: str = VERSION
    feature_level: FeatureLevelCode = FEATURE_LEVEL


# Clients know the second name from Android, and avoid that device as the slow one.
_DEVICES = (Device("nnkiln-cpu", "cpu"), Device("nnapi-reference", reference.NAME))


def devices() -> tuple[Device, ...]:
    """All devices, the fastest first."""
    return _DEVICES


def checked_devices(chosen: Sequence[Device]) -> list[Device]:
    """`chosen`, the fastest first."""
    known = [device for device in _DEVICES if device in chosen]
    require_data(chosen, "the list of devices is empty")
    require_data(len(known) == len(chosen), "the list of devices holds one twice, or something that is no device")
    return known
