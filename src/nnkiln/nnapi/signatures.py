"""The operands that each operation takes, as a table.

A form lists the inputs, "->" and the outputs. `T` is one of the entry's types throughout, and the other words are in
`_WORDS`. After a word, ":2-4" limits the rank, "?" lets the operand be omitted, and "*3" repeats it; "*" alone repeats
it once or more. At a "|" the list may end. "~2-4" is a limit that Android applies only when the operation runs.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, product

from nnkiln.nnapi.codes import OperandCode, OperationCode

F32, F16 = OperandCode.TENSOR_FLOAT32, OperandCode.TENSOR_FLOAT16
I32, BOOLS = OperandCode.TENSOR_INT32, OperandCode.TENSOR_BOOL8
U8, S8 = OperandCode.TENSOR_QUANT8_ASYMM, OperandCode.TENSOR_QUANT8_ASYMM_SIGNED
SYMM8, PER_CHANNEL = OperandCode.TENSOR_QUANT8_SYMM, OperandCode.TENSOR_QUANT8_SYMM_PER_CHANNEL
U16, SYMM16 = OperandCode.TENSOR_QUANT16_ASYMM, OperandCode.TENSOR_QUANT16_SYMM

FLOATS = (F32, F16)
REALS = (*FLOATS, U8, S8)
NUMBERS = (*REALS, I32)
TENSORS = (*NUMBERS, BOOLS, SYMM8, PER_CHANNEL, U16, SYMM16)

_SCALAR_OF = {F32: OperandCode.FLOAT32, F16: OperandCode.FLOAT16}
_WORDS: dict[str, Callable[[OperandCode], Sequence[OperandCode]]] = {
    "T": lambda t: [t],
    "int": lambda t: [OperandCode.INT32],
    "bool": lambda t: [OperandCode.BOOL],
    "real": lambda t: [_SCALAR_OF.get(t, OperandCode.FLOAT32)],
    "element": lambda t: [_SCALAR_OF.get(t, OperandCode.INT32)],
    "ints": lambda t: [I32],
    "bools": lambda t: [BOOLS],
    "floats": lambda t: FLOATS,
    "quant8": lambda t: [U8, S8],
    "u8": lambda t: [U8],
    "symm8": lambda t: [SYMM8],
    "symm16": lambda t: [SYMM16],
    "castable": lambda t: [*FLOATS, I32, U8] if t in (*FLOATS, I32, U8) else [t],
    "hashable": lambda t: [*FLOATS, I32, U8],
    "filter": lambda t: [t] if t in FLOATS else [t, PER_CHANNEL],
    "bias": lambda t: [t if t in FLOATS else I32],
    "boxes": lambda t: [t if t in FLOATS else U16],
    "anchors": lambda t: [t if t in FLOATS else SYMM16],
}

# Weights on the input and on the output state, peepholes, biases, and the projection with its bias.
_CELL = "T? T*3 T? T*3 T?*3 T? T*3 T?*2"
_QUANTIZED_CELL = "symm8? symm8*3 symm8? symm8*3 symm16?*3 ints? ints*3 symm8? ints?"


def _padded(form: str) -> list[str]:
    """With a padding scheme, or with four widths."""
    return [form.replace("padding", "int"), form.replace("padding", "int*4")]


_TABLE: list[tuple[str, Sequence[OperandCode], Sequence[str]]] = [
    ("ADD SUB MUL", NUMBERS, ["T:1-4 T:1-4 int -> T"]),
    ("DIV", (*FLOATS, I32), ["T:1-4 T:1-4 int -> T"]),
    ("MAXIMUM MINIMUM", NUMBERS, ["T T -> T"]),
    ("POW", FLOATS, ["T T -> T"]),
    ("PRELU", REALS, ["T T -> T"]),
    ("EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL", (*NUMBERS, BOOLS), ["T T -> bools"]),
    ("LOGICAL_AND LOGICAL_OR", [BOOLS], ["T T -> T"]),
    ("LOGICAL_NOT", [BOOLS], ["T -> T"]),
    ("SELECT", NUMBERS, ["bools T T -> T"]),
    ("ABS NEG", (*FLOATS, I32), ["T -> T"]),
    ("EXP LOG SIN SQRT", FLOATS, ["T -> T"]),
    ("FLOOR", FLOATS, ["T:1-4 -> T"]),
    ("RSQRT HARD_SWISH", REALS, ["T -> T"]),
    ("RELU RELU1 RELU6 LOGISTIC TANH", REALS, ["T:1-4 -> T"]),
    ("ELU", FLOATS, ["T real -> T"]),
    ("CAST", (*NUMBERS, BOOLS, SYMM8, U16, SYMM16), ["T -> castable"]),
    ("QUANTIZE", FLOATS, ["T -> quant8"]),
    ("DEQUANTIZE", (U8, S8, SYMM8, PER_CHANNEL), ["T:1-4 -> floats"]),
    ("CONV_2D", REALS, _padded("T:4 filter:4 bias~1 padding int*3 | bool | int*2 -> T")),
    ("DEPTHWISE_CONV_2D", REALS, _padded("T filter bias~1 padding int*4 | bool | int*2 -> T")),
    ("GROUPED_CONV_2D", REALS, _padded("T filter bias~1 padding int*4 bool -> T")),
    ("TRANSPOSE_CONV_2D", REALS, ["T filter bias~1 ints int*4 bool -> T", "T filter bias~1 int*7 bool -> T"]),
    ("FULLY_CONNECTED", REALS, ["T:2-4 T:2 bias:1 int -> T"]),
    ("BATCH_MATMUL", (*FLOATS, I32, S8), ["T~2-4 T~2-4 bool bool -> T"]),
    ("AVERAGE_POOL_2D MAX_POOL_2D", REALS, _padded("T padding int*5 | bool -> T")),
    ("L2_POOL_2D", FLOATS, _padded("T padding int*5 | bool -> T")),
    ("RESIZE_BILINEAR", REALS, [f"T {size}*2 | bool | bool | bool -> T" for size in ("int", "real")]),
    ("RESIZE_NEAREST_NEIGHBOR", REALS, [f"T {size}*2 bool | bool | bool -> T" for size in ("int", "real")]),
    ("SOFTMAX", REALS, ["T:1-4 real | int -> T"]),
    ("LOG_SOFTMAX", FLOATS, ["T real int -> T"]),
    ("L2_NORMALIZATION", REALS, ["T:1-4 | int -> T"]),
    ("LOCAL_RESPONSE_NORMALIZATION", FLOATS, ["T:1-4 int real*3 | int -> T"]),
    ("INSTANCE_NORMALIZATION", FLOATS, ["T real*3 bool -> T"]),
    ("MEAN", REALS, ["T:1-4 ints~1 int -> T"]),
    ("REDUCE_SUM REDUCE_PROD", FLOATS, ["T:1-4 ints bool -> T"]),
    ("REDUCE_MAX REDUCE_MIN", REALS, ["T:1-4 ints bool -> T"]),
    ("REDUCE_ALL REDUCE_ANY", [BOOLS], ["T:1-4 ints bool -> T"]),
    ("ARGMAX ARGMIN", NUMBERS, ["T int -> ints"]),
    ("TOPK_V2", NUMBERS, ["T int -> T ints"]),
    ("RESHAPE", NUMBERS, ["T:1-4 ints -> T"]),
    ("SQUEEZE TRANSPOSE", REALS, ["T:1-4 ints~1? -> T"]),
    ("EXPAND_DIMS", NUMBERS, ["T int -> T"]),
    ("CONCATENATION", REALS, ["T:1-4* int -> T"]),
    ("PACK", NUMBERS, ["int T* -> T"]),
    ("SPLIT", NUMBERS, ["T int int -> T*"]),
    ("SLICE", NUMBERS, ["T ints~1*2 -> T"]),
    ("STRIDED_SLICE", REALS, ["T:1-4 ints~1*3 int*3 -> T"]),
    ("TILE", NUMBERS, ["T ints -> T"]),
    ("REVERSE", NUMBERS, ["T~1-8 ints:1 -> T"]),
    ("PAD", REALS, ["T:1-4 ints~2 -> T"]),
    ("PAD_V2", REALS, ["T:1-4 ints~2 element -> T"]),
    ("MIRROR_PAD", NUMBERS, ["T ints:2 int -> T"]),
    ("CHANNEL_SHUFFLE", REALS, ["T:1-4 int int -> T"]),
    ("DEPTH_TO_SPACE SPACE_TO_DEPTH", REALS, ["T int | bool -> T"]),
    ("BATCH_TO_SPACE_ND", REALS, ["T ints~1 | bool -> T"]),
    ("SPACE_TO_BATCH_ND", REALS, ["T ints~1 ints~2 | bool -> T"]),
    ("FILL", (*FLOATS, I32), ["ints~1 element -> T"]),
    ("RANK", TENSORS, ["T -> int"]),
    ("GATHER", NUMBERS, ["T int ints -> T"]),
    ("EMBEDDING_LOOKUP", NUMBERS, ["ints~1 T -> T"]),
    ("HASHTABLE_LOOKUP", (F32, I32, U8), ["ints~1*2 T -> T u8"]),
    ("LSH_PROJECTION", FLOATS, ["T hashable T? int -> ints"]),
    ("RANDOM_MULTINOMIAL", FLOATS, ["T int ints -> ints"]),
    ("RNN", FLOATS, ["T*5 int -> T T"]),
    ("SVDF", FLOATS, ["T*3 T? T int int -> T T"]),
    ("UNIDIRECTIONAL_SEQUENCE_RNN", FLOATS, ["T*5 int int -> T | T"]),
    ("BIDIRECTIONAL_SEQUENCE_RNN", FLOATS, ["T*9 T?*3 int bool bool -> T | T | T | T"]),
    ("LSTM", FLOATS, [f"T {_CELL} T*2 int real*2 | T?*4 -> T*4"]),
    ("UNIDIRECTIONAL_SEQUENCE_LSTM", FLOATS, [f"T {_CELL} T*2 int real*2 bool T?*4 -> T | T*2"]),
    (
        "BIDIRECTIONAL_SEQUENCE_LSTM",
        FLOATS,
        [f"T {_CELL} {_CELL} T*4 T?*9 int real*2 bool*2 T?*8 -> T | T | T*3 | T"],
    ),
    ("QUANTIZED_16BIT_LSTM", [U8], ["T*9 ints*4 symm16 T -> symm16 T"]),
    ("QUANTIZED_LSTM", [S8], [f"T {_QUANTIZED_CELL} T symm16 symm16?*4 real*6 int real -> T symm16 T"]),
    ("ROI_ALIGN", REALS, ["T boxes ints int*2 real*2 int*2 bool -> T"]),
    ("ROI_POOLING", REALS, ["T boxes ints int*2 real*2 bool -> T"]),
    ("HEATMAP_MAX_KEYPOINT", REALS, ["T boxes bool -> T boxes"]),
    ("AXIS_ALIGNED_BBOX_TRANSFORM", REALS, ["boxes T ints boxes -> boxes"]),
    ("BOX_WITH_NMS_LIMIT", REALS, ["T boxes ints real int*2 real*3 -> T boxes ints ints"]),
    ("GENERATE_PROPOSALS", REALS, ["T T anchors boxes real*2 int*2 real*2 bool -> T boxes ints"]),
    ("DETECTION_POSTPROCESSING", FLOATS, ["T*3 real*4 bool int*3 real*2 bool -> T T ints ints"]),
]
_ENTRIES = {OperationCode[name]: (types, forms) for names, types, forms in _TABLE for name in names.split()}
_WORD = re.compile(r"(\w+)(?:([:~])(\d)(?:-(\d))?)?(\?)?(?:\*(\d*))?")


@dataclass(frozen=True)
class Slot:
    types: Sequence[OperandCode]
    ranks: range | None
    is_rank_deferred: bool
    optional: bool

    def rank_problem(self, rank: int) -> str:
        """A rank of 0 is not known."""
        if not self.ranks or not rank or rank in self.ranks:
            return ""
        return f"must have rank {' to '.join(map(str, sorted({self.ranks[0], self.ranks[-1]})))}"


@dataclass(frozen=True)
class Signature:
    inputs: Sequence[Slot]
    outputs: Sequence[Slot]


def _slots(words: str, type: OperandCode, count: int) -> list[Slot] | None:
    """What `words` spell out for `count` operands, if they allow that many."""
    parts: list[list[Slot]] = []
    for part in words.split("|"):
        parts.append([])
        for word, mark, least, most, optional, repeats in (match.groups() for match in _WORD.finditer(part)):
            ranks = range(int(least), int(most or least) + 1) if least else None
            times = 1 if repeats is None else int(repeats or max(1, count + 1 - len(part.split())))
            parts[-1] += [Slot(_WORDS[word](type), ranks, mark == "~", bool(optional))] * times
    return next((slots for slots in accumulate(parts) if len(slots) == count), None)


def _signatures(code: OperationCode, inputs: int, outputs: int) -> Iterator[Signature]:
    types, forms = _ENTRIES[code]
    for form, type in product(forms, types):
        taken, given = form.split("->")
        if (input_slots := _slots(taken, type, inputs)) and (output_slots := _slots(given, type, outputs)):
            yield Signature(input_slots, output_slots)


@cache
def signatures(code: OperationCode, inputs: int, outputs: int) -> list[Signature]:
    """Every signature of an operation, other than IF and WHILE, that has these numbers of operands."""
    return list(_signatures(code, inputs, outputs))
