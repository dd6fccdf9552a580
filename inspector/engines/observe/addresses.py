"""Which block lies at which address, as the trace goes on."""

from __future__ import annotations

from collections.abc import Mapping

from inspector.engines.observe.allocations import Block, BlockEvent, StepLog, TrackedOp
from inspector.engines.observe.annotations import StorageRef, TensorRef
from inspector.results.notices import notice
from inspector.runtime.meters.base import Meter


class AddressSpace:
    def __init__(self, log: StepLog, meter: Meter, resident: Mapping[int, int]) -> None:
        """`resident` has the sizes of the blocks that were there before, by address."""
        self._log, self._meter, self._resident = log, meter, resident
        self.alive: dict[int, Block] = {}
        self.level = 0  # the bytes of those that the trace saw allocated
        self._borrowed: list[Block] = []
        self._borrowed_before_backward: int | None = None

    def allocate(self, address: int, nbytes: int, op: TrackedOp) -> Block:
        self.free(address, op)  # one that a thread outside the trace has freed
        block = self.alive[address] = Block(nbytes, op)
        self.level += nbytes
        op.made.append(block)
        self._log.blocks.append(block)
        self._log.events.append(BlockEvent(op, block, False))
        return block

    def free(self, address: int, op: TrackedOp) -> Block | None:
        if block := self.alive.pop(address, None):
            self.level -= block.nbytes if block.maker else 0
            block.is_freed = True
            block.is_scratch = block.maker is not None and block.maker.is_running
            self._log.events.append(BlockEvent(op, block, True))
        return block

    def knows(self, address: int) -> bool:
        return address in self.alive

    def is_unreported(self, address: int) -> bool:
        """Whether a block is there whose freeing the allocator may not report."""
        block = self.alive.get(address)
        return block is not None and (block.maker is None or block.is_pinned)

    def of_storage(self, storage_ref: StorageRef) -> Block:
        """A storage that the trace did not see allocated was there before it."""
        block = self.alive.get(storage_ref.address)
        if block is None:
            least = self._meter.block_size(storage_ref.nbytes)
            block = Block(max(self._resident.get(storage_ref.address, 0), least), None)
            self.alive[storage_ref.address] = block
            self._log.blocks.append(block)
            if storage_ref.borrowed and not storage_ref.is_pinned:
                self._borrowed.append(block)
        elif block.maker is None:  # a collective may have shown only a part of it
            block.nbytes = max(block.nbytes, storage_ref.nbytes)
        # `torch.load` first wraps each storage in an empty tensor.
        if block.shape is None or 0 in block.shape:
            block.shape, block.dtype = storage_ref.shape, storage_ref.dtype
        return block

    def of_tensors(self, tensor_refs: list[TensorRef]) -> list[Block]:
        """A `TensorRef` has no storage size, so only blocks that are known already are found."""
        blocks = []
        for tensor in tensor_refs:
            if block := self.alive.get(tensor.address):
                blocks.append(block)
                # An expanded scalar would give it a shape that has nothing to do with its size.
                if block.shape is None and tensor.nbytes <= block.nbytes:
                    block.shape, block.dtype = tensor.shape, tensor.dtype
        return blocks

    def note_backward(self) -> None:
        if self._borrowed_before_backward is None:
            self._borrowed_before_backward = len(self._borrowed)

    def settle_borrowed(self) -> None:
        """No event tells when memory from outside torch's allocator came."""
        log, first = self._log, self._borrowed_before_backward
        passing = {
            b for b in self._borrowed if b.is_freed and not (b.is_argument or b.label.category)
        }
        log.blocks = [block for block in log.blocks if block not in passing]
        log.events = [event for event in log.events if event.block not in passing]
        late = set(() if first is None else self._borrowed[first:]) - passing
        for blocks, code in ((passing, "borrowed_dropped"), (late, "borrowed_late")):
            if blocks:
                log.notices[notice(code, bytes=sum(block.nbytes for block in blocks))] = None
