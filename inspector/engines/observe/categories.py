"""The rules that give each op its phase and each block its category."""

from __future__ import annotations

from inspector.engines.observe.allocations import Block, StepLog, TrackedOp
from inspector.engines.observe.annotations import Label
from inspector.engines.observe.exchanges import is_buffer_of_exchange, is_gathered_weight
from inspector.results.schema import UNKNOWN, Category, Phase

# One storage can have several owners.
_PRECEDENCE = ("parameter", "buffer", "communication", "gradient", "optimizer_state", None)
_MATMULS = "linear matmul mm addmm bmm baddbmm einsum multi_head_attention_forward".split()


def apply_label(block: Block, label: Label) -> None:
    old = block.label
    rank, old_rank = _PRECEDENCE.index(label.category), _PRECEDENCE.index(old.category)
    is_nameless = old.parameter is None and old.name is None
    if rank < old_rank or (rank == old_rank and (is_nameless or label.is_flat)):
        block.label = label
    elif rank == old_rank and old.parameter and label.parameter not in (None, old.parameter):
        block.sharers = (block.sharers or {old.parameter}) | {str(label.parameter)}


def apply_role(block: Block, role: str, in_backward: bool) -> None:
    """What a tensor's own flags say of its storage, unless the data flow has said more."""
    made_in_backward = block.maker is not None and block.maker.phase == "backward"
    if role == "parameter":
        apply_label(block, Label("parameter"))
    elif not (block.has_weights or block.flows or made_in_backward):
        block.is_leaf = role == "leaf" and not in_backward  # a checkpoint makes leaves there
        block.computed = role == "computed"


def settle_labels(log: StepLog) -> None:
    for block in log.blocks:
        if block.added_into:
            apply_label(block, block.added_into)


def pass_on_weights(op: TrackedOp) -> None:
    """Follow the data through an op that has ended."""
    if op.phase == "forward" and op.uses_weights:
        for block in (*op.made, *op.written):
            block.computed = block.computed or not (block.maker is None or block.is_leaf)
    elif op.phase == "optimizer" and (op.uses_weights or any(b.is_averaged for b in op.reads)):
        for block in (*op.made, *op.written):
            block.is_averaged = True


def phase_by_data(op: TrackedOp, previous: Phase) -> Phase | None:
    """The phase of an op outside modules, backward and the optimizer: a loss, or clipping."""
    if previous == "setup":
        return previous
    if any(map(_belongs_to_update, op.reads)):
        return "optimizer"
    if not any(block.has_weights for block in op.reads):
        return None
    # After backward, work on the weights alone is an update too, such as their moving average.
    is_update = previous != "forward" and not any(b.computed or b.is_argument for b in op.reads)
    return "optimizer" if is_update else "forward"


def _belongs_to_update(block: Block) -> bool:
    if block.label.category or block.is_argument:
        return block.label.category in ("gradient", "optimizer_state")
    return block.maker is not None and block.maker.phase == "optimizer"


def _is_workspace(block: Block, maker: TrackedOp) -> bool:
    """Whether it is the workspace that cuBLAS takes in its first matmul and keeps."""
    name = (maker.name or "").lower().removesuffix("backward0")
    # Lightning frees them when training is over.
    lasts = maker.stream is not None and block.outlived_backward
    return block.shape is None and (lasts or (name in _MATMULS and not block.is_freed))


def category_of(block: Block, has_backward: bool) -> Category:
    """A block's category, by the first rule that applies. Only a backward shows what is saved."""
    maker = block.maker
    first_use = block.first_reader.phase if block.first_reader else None
    is_forwards = block.is_argument or first_use == "forward"
    # A sparse gradient's indices can be the very storage that forward was given.
    is_forwards_index = block.dtype == "int64" and is_forwards
    if block.is_cache and block.label.category in (None, "buffer"):
        return "cache"
    if is_gathered_weight(block):
        return "communication"
    if block.label.category and not (block.label.category == "gradient" and is_forwards_index):
        return block.label.category
    if is_buffer_of_exchange(block):
        return "communication"
    if block.is_leaf:
        return "input" if block.is_argument else "parameter"
    if block.flows and not (block.computed or is_forwards_index):
        return "activation_gradient"
    if maker is None:
        if block.computed:
            return "activation"
        is_state = block.is_averaged or (block.is_freed and first_use == "optimizer")
        return "optimizer_state" if is_state and not is_forwards else "input"
    if maker.phase == UNKNOWN:
        return "input" if block.is_argument and not block.computed else UNKNOWN
    if block.is_scratch or (
        (has_backward or not maker.has_history) and _is_workspace(block, maker)
    ):
        return "temporary"
    if maker.recomputed:
        return "activation"
    if maker.phase == "backward":
        return "activation_gradient"
    if maker.phase == "optimizer" and not is_forwards:
        # A copy of the weights that the update keeps, as opposed to their norm.
        is_state = block.is_averaged and not block.is_freed and bool(block.shape)
        return "optimizer_state" if is_state else "temporary"
    return "activation" if block.computed else "input"
