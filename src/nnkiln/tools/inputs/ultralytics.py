"""The description that Ultralytics' exporter embeds in a YOLO model."""

from collections.abc import Mapping
from dataclasses import dataclass

from nnkiln.graph import InputError
from nnkiln.tools.inputs.label_formats import data_in, text_of

LETTERBOX_GREY = 114
_FILES = ("metadata.json", "TFLITE_ULTRALYTICS_METADATA.json", "temp_meta.txt", "meta.txt")
_FINDING = ("detect", "segment", "pose", "obb")


@dataclass(frozen=True)
class Yolo:
    file: str
    task: str  # YOLOv5 states none
    classes: int
    size: tuple[int, int] | None  # height and width
    key_points: tuple[int, int] | None  # how many, and the numbers that each has
    is_suppressed: bool  # the model gives its final rows
    finds_objects: bool  # in a letterboxed picture


def yolo_in(files: Mapping[str, bytes], classifies: bool) -> Yolo | None:
    """`classifies` says whether the outputs look like a classifier's."""
    for name in filter(files.__contains__, _FILES):
        try:
            data = data_in(text_of(files[name]))
        except InputError:
            continue
        if isinstance(data, dict) and {"stride", "names"} <= data.keys():
            task, arguments = str(data.get("task", "")), data.get("args")
            is_suppressed = bool(data.get("end2end") or (isinstance(arguments, dict) and arguments.get("nms")))
            finds = (task in _FINDING if task else not classifies) and data.get("head") != "RTDETRDecoder"
            classes = len(data["names"]) if isinstance(data["names"], dict | list) else 0
            return Yolo(
                name, task, classes, _pair(data.get("imgsz")), _pair(data.get("kpt_shape")), is_suppressed, finds
            )
    return None


def _pair(value: object) -> tuple[int, int] | None:
    match value:
        case [int(first), int(second)] if 0 < min(first, second) <= max(first, second) <= 1 << 13:
            return first, second
    return None
