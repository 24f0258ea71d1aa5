"""The native code that follows a script: rows of eight words, which work on 64-bit cells anywhere in memory.

    i64 follow(ptr row)

A row that fails goes on at its OTHERWISE, and else the next row follows. A negative OTHERWISE ends the call, and is its
result. Arithmetic fails where it would overflow.
"""

from enum import IntEnum, auto

from nnkiln.codegen.llvm.builder import Builder, Value, constant

ROW_WORDS = 8


class Field(IntEnum):
    CODE, TARGET, A, B, C, FUNCTION, OTHERWISE = range(7)  # the target and the operands are addresses of cells


class Code(IntEnum):
    MUL_ADD = 0  # a × b + c
    AT_LEAST = auto()  # fails if a < b
    EQUAL = auto()
    UNEQUAL = auto()
    QUOTIENT = auto()  # rounded down; fails unless b is positive
    LARGER = auto()
    BITS = auto()
    POWER = auto()  # of two, and at most the 62nd
    CALL = auto()  # of the function with a, b and c; fails if that gives a nonzero int32
    LOAD_64 = auto()  # from the address a + b
    LOAD_32 = auto()
    LOAD_8 = auto()


def script_module() -> str:
    b = Builder()
    current = b.local("ptr")
    b.store(current, Value("ptr", 1, "%start"))
    b.jump("row")
    b.start_block("row")
    row = b.load(current, "ptr")

    def field(which: Field, element: str = "ptr") -> Value:
        return b.load(b.advance(row, int(which), "i64"), element)

    def go_on(fails: Value | None = None, result: Value | None = None) -> None:
        if result:
            b.store(field(Field.TARGET), result)
        b.branch(fails or constant("i1", 0), "failed", "following")

    code = field(Field.CODE, "i64")
    x, y, z = (b.load(field(which), "i64") for which in (Field.A, Field.B, Field.C))
    for each in Code:
        this, other = b.fresh_name(), b.fresh_name()
        b.branch(b.compare("eq", code, int(each)), this, other)
        b.start_block(this)
        match each:
            case Code.MUL_ADD:
                wide = [b.convert("sext", operand, "i128") for operand in (x, y, z)]
                exact = b.binary("add", b.binary("mul", wide[0], wide[1]), wide[2])
                result = b.convert("trunc", exact, "i64")
                go_on(b.compare("ne", b.convert("sext", result, "i128"), exact), result)
            case Code.AT_LEAST | Code.EQUAL | Code.UNEQUAL:
                go_on(b.compare({Code.AT_LEAST: "slt", Code.EQUAL: "ne", Code.UNEQUAL: "eq"}[each], x, y))
            case Code.QUOTIENT:  # the complement of a negative dividend is not negative
                signs = b.binary("ashr", x, 63)
                quotient = b.binary("udiv", b.binary("xor", x, signs), b.intrinsic("smax", y, 1))
                go_on(b.compare("slt", y, 1), b.binary("xor", quotient, signs))
            case Code.LARGER:
                go_on(None, b.intrinsic("smax", x, y))
            case Code.BITS:
                zeros = b.intrinsic("ctlz", x, constant("i1", 0))
                go_on(b.compare("slt", x, 0), b.binary("sub", constant("i64", 64), zeros))
            case Code.POWER:
                go_on(b.compare("slt", x, 0), b.binary("shl", constant("i64", 1), b.intrinsic("umin", x, 62)))
            case Code.CALL:
                status = b.call_pointer(field(Field.FUNCTION).text, "i32", 1, x, y, z)
                go_on(b.compare("ne", status, 0), b.convert("sext", status, "i64"))
            case _:
                element = {Code.LOAD_64: "i64", Code.LOAD_32: "i32", Code.LOAD_8: "i8"}[each]
                go_on(None, b.convert("sext", b.load(b.advance(b.convert("inttoptr", x, "ptr"), y), element), "i64"))
        b.start_block(other)
    b.statement("unreachable")

    b.start_block("following")
    b.store(current, b.advance(row, ROW_WORDS, "i64"))
    b.jump("row")
    b.start_block("failed")
    otherwise = field(Field.OTHERWISE, "i64")
    b.store(current, otherwise)
    b.branch(b.compare("slt", otherwise, 0), "stopped", "row")
    b.start_block("stopped")
    b.statement(f"ret {otherwise}")
    function = f'define i64 @follow(ptr %start) "no-jump-tables"="true" {{\n{b.body()}\n}}'
    return "\n\n".join([function, *b.declarations])
