"""Changing a part of a variable or of an input, as a key-value cache is kept, needs no copy of the whole.

Reading a variable, updating a slice and assigning it back each copy the tensor. Where nothing else looks at the old
value, the temporaries on that round trip can be the variable itself. Those between an input and the output that
updates it can be that output, which then starts as the input: at no cost, where the caller gives one array for both.
"""

from collections import defaultdict
from dataclasses import replace

from nnkiln.compiler.ir import Buffer, Map, Program, Role, Routine
from nnkiln.compiler.ir.kernels import conditions_in, copied_buffer, kernels_in, transform_kernels


def update_states_in_place(program: Program) -> Program:
    if program.states:
        program = _without_copies_to_read(_without_round_trips(program))
    has_routines = any(isinstance(kernel, Routine) for kernel in program.kernels())
    return _with_outputs_over_inputs(program) if has_routines else program


class _Copies:
    """The positions of the steps that use and that write each buffer; and the buffers and steps that can go."""

    def __init__(self, program: Program) -> None:
        self._program, self._conditions = program, set(conditions_in(program.steps))
        self.uses: defaultdict[Buffer, list[int]] = defaultdict(list)
        self.writes: defaultdict[Buffer, list[int]] = defaultdict(list)
        self.all = {}  # the target and the source of each step that copies a whole buffer
        for position, step in enumerate(program.steps):
            if isinstance(step, Map) and (source := copied_buffer(step)):
                self.all[position] = step.output.buffer, source
            for kernel in kernels_in([step]):
                for buffer in kernel.writes():
                    self.writes[buffer].append(position)
                for buffer in {*kernel.reads(), *kernel.writes()}:
                    self.uses[buffer].append(position)
        self._renamed: dict[Buffer, Buffer] = {}
        self._dropped: set[int] = set()

    def is_free(self, buffer: Buffer) -> bool:
        return buffer.role is Role.TEMPORARY and buffer not in self._conditions and buffer not in self._renamed

    def trip(self, last: int) -> tuple[Buffer, int, list[Buffer]]:
        """Follow the copy at `last` back through temporaries that each take over from the one before.

        Returns the buffer where they start, the position of the copy from that, and the temporaries.
        """
        buffer, reader, temporaries = self.all[last][1], last, list[Buffer]()
        while self.is_free(buffer) and (copy := self.uses[buffer][0]) < reader and copy in self.all:
            if temporaries and self.uses[buffer][-1] != reader:
                break
            temporaries.append(buffer)
            buffer, reader = self.all[copy][1], copy
        return buffer, reader, temporaries

    def merge(self, buffers: list[Buffer], into: Buffer, *copies: int) -> None:
        """The copies that fill the temporaries among `buffers` go too."""
        self._dropped.update(copies, (self.uses[buffer][0] for buffer in buffers if self.is_free(buffer)))
        self._renamed.update(dict.fromkeys(buffers, into))

    def merged(self) -> Program:
        if not self._renamed:
            return self._program
        kept = tuple(step for position, step in enumerate(self._program.steps) if position not in self._dropped)
        return transform_kernels(replace(self._program, steps=kept), lambda k: [k.with_buffers(self._renamed)])


def _without_round_trips(program: Program) -> Program:
    copies = _Copies(program)
    for assignment, (state, updated) in copies.all.items():
        if state.role is Role.STATE:
            start, reading, temporaries = copies.trip(assignment)
            later_writes = (*copies.writes[state], *copies.writes[updated])
            looks_meanwhile = any(reading < at < assignment for at in copies.uses[state])
            changes_later = any(assignment < at <= copies.uses[updated][-1] for at in later_writes)
            if start is state and temporaries and not (looks_meanwhile or changes_later):
                copies.merge(temporaries, state, assignment)
    return copies.merged()


def _without_copies_to_read(program: Program) -> Program:
    copies = _Copies(program)
    for reading, (copy, state) in copies.all.items():
        if state.role is Role.STATE and copies.is_free(copy) and copies.writes[copy] == [reading]:
            first, last = copies.uses[copy][0], copies.uses[copy][-1]
            if first == reading and not any(first < at <= last for at in copies.writes[state]):
                copies.merge([copy], state)
    return copies.merged()


def _with_outputs_over_inputs(program: Program) -> Program:
    copies, updates = _Copies(program), {}
    for last, (output, _) in copies.all.items():
        if output.role is Role.OUTPUT:
            start, reading, temporaries = copies.trip(last)
            changes = [program.steps[at] for buffer in temporaries for at in copies.writes[buffer][1:]]
            writers = [kernel for kernel in kernels_in(changes) if set(kernel.writes()).intersection(temporaries)]
            is_in_part = writers and all(isinstance(kernel, Routine) for kernel in writers)
            if start.role is Role.INPUT and is_in_part and copies.uses[start][-1] == reading:
                copies.merge([start, *temporaries], output, last)
                updates[program.outputs.index(output)] = program.inputs.index(start)
    return replace(copies.merged(), updates=updates)
