"""The walk over a program's loops and branches, for back ends that spell them out."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Generic, TypeAlias, TypeVar

from nnkiln.compiler.ir.kernels import If, Kernel, Step, While

_T = TypeVar("_T")
Block: TypeAlias = Callable[[], list[_T]]  # emits its steps when called, so that code may be written in order


class Flow(ABC, Generic[_T]):
    """Each method gives what its step becomes."""

    @abstractmethod
    def call(self, kernel: Kernel) -> _T: ...

    @abstractmethod
    def branch(self, step: If, then: Block[_T], otherwise: Block[_T]) -> _T: ...

    @abstractmethod
    def loop(self, step: While, test: Block[_T], body: Block[_T]) -> _T: ...

    def block(self, steps: Sequence[Step]) -> list[_T]:
        return list(map(self.step, steps))

    def step(self, step: Step) -> _T:
        if isinstance(step, If):
            return self.branch(step, partial(self.block, step.then), partial(self.block, step.otherwise))
        if isinstance(step, While):
            return self.loop(step, partial(self.block, step.test), partial(self.block, step.body))
        return self.call(step)
