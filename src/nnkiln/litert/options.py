"""What a `CompiledModel` is made with, under LiteRT's names, and the settings of nnkiln that follow from it."""

from dataclasses import dataclass, field
from enum import IntEnum, IntFlag
from types import SimpleNamespace

from nnkiln.graph import ExecutionError, InputError
from nnkiln.runtime.settings import Settings


class HardwareAccelerator(IntFlag):
    CPU = 1
    GPU = 2
    NPU = 4


class CpuKernelMode(IntEnum):
    """REFERENCE picks nnkiln's reference back end, and the others its CPU back end."""

    DELEGATE = 0
    XNNPACK = 0
    REFERENCE = 1
    BUILTIN = 2


@dataclass
class CpuOptions:
    num_threads: int = 0
    kernel_mode: CpuKernelMode | None = None
    # These tune XNNPACK, and change no result.
    enable_ynnpack: bool = False
    xnnpack_flags: int | None = None
    xnnpack_weight_cache_path: str = ""


@dataclass
class GpuOptions:
    enforce_f32: bool = False
    # These tune LiteRT's own GPU kernels.
    constant_tensor_sharing: bool = False
    infinite_float_capping: bool = False
    benchmark_mode: bool = False
    allow_src_quantized_fc_conv_ops: bool = False
    hint_waiting_for_completion: bool = False


class QualcommOptions(SimpleNamespace):
    """Holds whatever it is given. nnkiln drives no NPU."""


class IntelOpenVinoOptions(SimpleNamespace):
    """Holds whatever it is given. nnkiln drives no NPU."""


@dataclass(init=False)
class Options:
    hardware_accelerators: HardwareAccelerator = HardwareAccelerator.CPU
    cpu_options: CpuOptions = field(default_factory=CpuOptions)
    gpu_options: GpuOptions = field(default_factory=GpuOptions)
    qualcomm_options: QualcommOptions = field(default_factory=QualcommOptions)
    intel_openvino_options: IntelOpenVinoOptions = field(default_factory=IntelOpenVinoOptions)

    def __init__(
        self,
        hardware_accelerators: HardwareAccelerator = HardwareAccelerator.CPU,
        cpu_options: CpuOptions | None = None,
        gpu_options: GpuOptions | None = None,
        qualcomm_options: QualcommOptions | None = None,
        intel_openvino_options: IntelOpenVinoOptions | None = None,
    ) -> None:
        self.hardware_accelerators = hardware_accelerators
        self.cpu_options, self.gpu_options = cpu_options or CpuOptions(), gpu_options or GpuOptions()
        self.qualcomm_options = qualcomm_options or QualcommOptions()
        self.intel_openvino_options = intel_openvino_options or IntelOpenVinoOptions()

    @classmethod
    def create(cls) -> "Options":
        return cls()


def settings_to_try(options: Options) -> list[Settings]:
    """The best first. Without CPU among the accelerators, the GPU must take every operator."""
    wanted, cpu = HardwareAccelerator(options.hardware_accelerators), options.cpu_options
    threads, allows_cpu, choices = max(cpu.num_threads, 1), HardwareAccelerator.CPU in wanted, []
    if HardwareAccelerator.GPU in wanted:
        precisions = ["float32"] if options.gpu_options.enforce_f32 else ["float16", "float32"]
        choices += [Settings("opencl", threads, strict=not allows_cpu, precision=each) for each in precisions]
    if allows_cpu:
        choices.append(Settings("reference" if cpu.kernel_mode == CpuKernelMode.REFERENCE else "cpu", threads))
    if not choices:
        raise ExecutionError("nnkiln drives no NPU. Add HardwareAccelerator.CPU or GPU to the accelerators.")
    return choices


@dataclass(frozen=True)
class EnvironmentOptions:
    """Only `compiler_cache_dir` counts: it takes the place of nnkiln's disk cache."""

    runtime_path: str | None = None
    compiler_plugin_path: str = ""
    dispatch_library_path: str = ""
    compiler_cache_dir: str = ""


class Environment:
    def __init__(self, options: EnvironmentOptions) -> None:
        self._options, self._is_open = options, True

    @classmethod
    def create(
        cls,
        options: EnvironmentOptions | str | None = None,
        *,
        runtime_path: str | None = None,
        compiler_plugin_path: str = "",
        dispatch_library_path: str = "",
        compiler_cache_dir: str = "",
    ) -> "Environment":
        if isinstance(options, str):
            if runtime_path is not None:
                raise InputError("runtime_path was provided twice.")
            options, runtime_path = None, options
        shortcuts = EnvironmentOptions(runtime_path, compiler_plugin_path, dispatch_library_path, compiler_cache_dir)
        if options is not None and shortcuts != EnvironmentOptions():
            raise InputError("Pass either options or environment path shortcuts.")
        return cls(options or shortcuts)

    @property
    def options(self) -> EnvironmentOptions:
        return self._options

    @property
    def capsule(self) -> "Environment":
        """There is no C object behind it."""
        if not self._is_open:
            raise InputError("Environment is no longer valid")
        return self

    def close(self) -> None:
        self._is_open = False

    def __enter__(self) -> "Environment":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
