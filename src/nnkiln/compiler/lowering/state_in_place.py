"""Reading a variable, changing a part and assigning it back, as a key-value cache is kept, needs no copy.

Each of the three operators copies the whole tensor. Where nothing else looks at the old value, the temporaries on that
round trip can be the variable itself.
"""

from collections import defaultdict
from dataclasses import replace

from nnkiln.compiler.ir import Buffer, Map, Program, Role
from nnkiln.compiler.ir.kernels import conditions_in, copied_buffer, kernels_in, transform_kernels


def update_states_in_place(program: Program) -> Program:
    if not program.states:
        return program
    steps = program.steps
    uses: defaultdict[Buffer, list[int]] = defaultdict(list)
    writes: defaultdict[Buffer, list[int]] = defaultdict(list)
    for position, step in enumerate(steps):
        for kernel in kernels_in([step]):
            for buffer in kernel.writes():
                writes[buffer].append(position)
            for buffer in {*kernel.reads(), *kernel.writes()}:
                uses[buffer].append(position)
    conditions = set(conditions_in(steps))

    def round_trip(assignment: int, state: Buffer, updated: Buffer) -> dict[Buffer, int]:
        """The temporaries that carry `state` to its assignment, each with the copy that fills it."""
        trip: dict[Buffer, int] = {}
        buffer, reader = updated, assignment
        while buffer.role is Role.TEMPORARY and buffer not in conditions:
            copy = uses[buffer][0]
            source = copied_buffer(steps[copy])
            if copy >= reader or source is None or (trip and uses[buffer] != [copy, reader]):
                return {}
            trip[buffer] = copy
            buffer, reader = source, copy
        if buffer is not state:
            return {}
        looks_meanwhile = any(reader < at < assignment for at in uses[state])
        changes_later = any(assignment < at <= uses[updated][-1] for at in (*writes[state], *writes[updated]))
        return {} if looks_meanwhile or changes_later else trip

    renamed: dict[Buffer, Buffer] = {}
    copies = set()
    for position, step in enumerate(steps):
        if isinstance(step, Map) and step.output.buffer.role is Role.STATE and (updated := copied_buffer(step)):
            trip = round_trip(position, step.output.buffer, updated)
            if trip and renamed.keys().isdisjoint(trip):
                renamed.update(dict.fromkeys(trip, step.output.buffer))
                copies.update([position, *trip.values()])
    if not renamed:
        return program
    kept = tuple(step for position, step in enumerate(steps) if position not in copies)
    return transform_kernels(replace(program, steps=kept), lambda kernel: [kernel.with_buffers(renamed)])
