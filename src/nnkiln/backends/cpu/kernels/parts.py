"""For a kernel that drives others: they share its tables and its scratch, and are compiled with it."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace

from nnkiln.codegen.llvm.builder import INDEX, Value
from nnkiln.codegen.llvm.context import INTERRUPTED
from nnkiln.codegen.llvm.function import KernelCode, KernelFunction, definition


class Parts:
    def __init__(self, function: KernelFunction, codes: Sequence[KernelCode]) -> None:
        self.codes = codes
        self._function = function
        self._places = [function.reserve(code.places) for code in codes]
        self._symbols = [f"{code.name}_{hashlib.sha256(code.body.encode()).hexdigest()[:12]}" for code in codes]

    def call(self, number: int, begin: Value | int, end: Value | int) -> None:
        function, b = self._function, self._function.b
        places = b.advance(Value("ptr", 1, "%places"), self._places[number], INDEX)
        arguments = Value("ptr", 1, "%bases"), places, function.scratch, b.number(begin), b.number(end)
        status = b.call_pointer(f"@{self._symbols[number]}", "i32", 1, *arguments)
        if function.isa.polls:
            b.return_if(b.compare("eq", status, INTERRUPTED), INTERRUPTED)
        for problem in self.codes[number].problems:
            function.fail_if(b.compare("ne", status, 0), problem)

    def finish(self, name: str, items: int, cycles: float, scratch_bytes: int) -> KernelCode:
        driver, codes = self._function.finish(name, items, cycles, scratch_bytes), self.codes
        definitions = map(definition, self._symbols, (code.body for code in codes))
        declarations = (*driver.declarations, *definitions, *(line for code in codes for line in code.declarations))
        return replace(driver, declarations=declarations)
