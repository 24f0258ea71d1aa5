"""Moves a buffer's elements to another order or type, and the kernels that touch it along with them."""

from dataclasses import replace

from nnkiln.compiler.ir import Buffer, Expr, Kernel, Map, Op, View, as_stored, const, load, loop_index, unravel
from nnkiln.compiler.ir.rewrite import loads, rewrite, stride_along, substitute
from nnkiln.graph import Shape
from nnkiln.graph.frozen import frozen
from nnkiln.graph.sizes import is_long, is_symbolic, same


@frozen
class Storage:
    """Where the elements of an old buffer now lie."""

    interior: View  # its row-major order is the old buffer's
    bias: int = 0  # stored = value − bias
    fill: int = 0  # of the halo, as stored
    halo: tuple[View, ...] = ()

    def offset(self, old_offset: Expr) -> Expr:
        return (
            old_offset if self.interior.is_whole else self.interior.offset_of(unravel(old_offset, self.interior.shape))
        )

    def offset_of_load(self, read: Expr) -> Expr | None:
        """None under a guard, unless that only ends one index early, as where channels are padded."""
        offset, *guards = read.args
        if not guards or self.interior.is_whole:
            return self.offset(offset)
        index, end = guards[0].args if guards[0].op is Op.LT else guards * 2
        if index not in index.variables or end.op is not Op.CONST or is_symbolic(end.attr) or index.bounds[0]:
            return None
        shorter = loop_index(end.attr)
        return substitute(self.offset(substitute(offset, {index: shorter})), {shorter: index})

    def view(self, old: View) -> View | None:
        """The same elements in the new buffer, if strides can describe them."""
        if self.interior.is_whole:
            return View(self.interior.buffer, old.shape, _without_idle_strides(old), old.offset)
        if same(old.shape, self.interior.shape) and old.is_whole:
            return replace(self.interior, strides=_without_idle_strides(self.interior))
        indices = [loop_index(size) for size in old.shape]
        offset = self.offset(old.offset_of(indices))
        if any(stride_along(offset, index) is None for index in indices):
            return None
        strides, start = offset.linear()
        return View(self.interior.buffer, old.shape, tuple(strides.get(index, 0) for index in indices), start)


def _without_idle_strides(view: View) -> Shape:
    return tuple(stride if is_long(size) else 0 for size, stride in zip(view.shape, view.strides, strict=True))


def loads_stay_regular(reader: Kernel, buffer: Buffer, storage: Storage) -> bool:
    if not isinstance(reader, Map):
        return False
    for read in loads(reader.value):
        if read.attr is buffer:
            offset = storage.offset_of_load(read)
            if offset is None or any(stride_along(offset, index) is None for index in offset.variables):
                return False
    return True


def halo_fills(storage: Storage, owner: Kernel) -> list[Kernel]:
    return [Map.of(view, lambda *_: const(storage.fill, storage.interior.type), owner.origins) for view in storage.halo]


def relocate(kernel: Kernel, storages: dict[Buffer, Storage]) -> list[Kernel]:
    """`kernel` with its loads and its store moved to the new buffers, and the halo of what it writes."""

    def move_load(node: Expr) -> Expr | None:
        storage = storages.get(node.attr) if node.op is Op.LOAD else None
        if storage is None:
            return None
        offset = storage.offset_of_load(node)
        stored = load(
            storage.interior.buffer, storage.offset(node.args[0]) if offset is None else offset, *node.args[1:]
        )
        if not storage.bias:
            return stored
        return stored + (node.args[1].cast(stored.type) * storage.bias if len(node.args) > 1 else storage.bias)

    if any(buffer in storages for buffer in kernel.reads()):
        kernel = kernel.rewritten(lambda value: rewrite(value, move_load))
    if not isinstance(kernel, Map) or (storage := storages.get(kernel.output.buffer)) is None:
        return [kernel]
    output = storage.view(kernel.output)
    assert output is not None
    value = as_stored(kernel.value, kernel.output.dtype)
    value = value - storage.bias if storage.bias else value
    return [replace(kernel, output=output, value=value), *halo_fills(storage, kernel)]
