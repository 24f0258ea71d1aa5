"""A program's loops and branches in LLVM IR. How a kernel is called, and where a buffer lies, is left to the target."""

from abc import abstractmethod

from nnkiln.codegen.llvm.builder import Builder, Value
from nnkiln.compiler.ir import Buffer, If, While
from nnkiln.compiler.ir.flow import Block, Flow


class LlvmFlow(Flow[None]):
    b: Builder

    @abstractmethod
    def address(self, buffer: Buffer) -> Value: ...

    def branch(self, step: If, then: Block[None], otherwise: Block[None]) -> None:
        self.b.when(self._holds(step), then, otherwise)

    def loop(self, step: While, test: Block[None], body: Block[None]) -> None:
        def goes_on() -> Value:
            test()
            return self._holds(step)

        self.b.repeat_while(goes_on, body)

    def _holds(self, step: If | While) -> Value:
        return self.b.compare("ne", self.b.load(self.address(step.condition), "i8"), 0)
