"""The file formats, and the tables. A table's columns are its rows' fields, in order.

A change that old files would fail needs a new version, and a migration in `loading/migrations.py`.
A field that came later in one version has a default instead, which loading fills in, so no reader
has to ask for it. `NotRequired` is for a field that does not apply to every result.
"""

from typing import Annotated, Any, Literal, NamedTuple, NotRequired, TypeVar

from pydantic import Field, NonNegativeInt, PositiveInt
from typing_extensions import TypedDict

from inspector.results.loop_schema import LoopRecord
from inspector.results.setup_schema import SetupRecord

FORMAT = "inspector-profile"
VERSION = 3

Int64 = Annotated[int, Field(gt=-(2**63), lt=2**63)]
Bytes = Int64
Count = Annotated[int, Field(ge=0, lt=2**60)]  # small enough for sums to stay within 64 bits
Size = Count  # bytes that loading refuses if they are negative
Milliseconds = Annotated[float, Field(ge=0, lt=2**60, allow_inf_nan=False)]
Shape = tuple[Annotated[int, Field(ge=-1)], ...]  # -1 is a ragged dimension
Environment = dict[str, str | bool | int | float | None]

# Fields with a default. `loading/migrations.py` works out those that are `Derived`.
_T = TypeVar("_T")
ListOrEmpty = Annotated[list[_T], Field(default_factory=list)]
DictOrEmpty = Annotated[_T, Field(default_factory=dict)]
OrNone = Annotated[_T | None, Field(default=None)]
Derived = Annotated[_T, Field(default=None)]
Lines = DictOrEmpty[dict[str, str]]  # the statement at each `source` that could be read


class NoticeRecord(TypedDict):
    code: str
    fields: dict[str, str | int | float | None]
    text: str


class WithNotices(TypedDict):
    notices: list[str]
    notice_codes: ListOrEmpty[NoticeRecord]


AttentionObstacle = Literal[
    "need_weights", "switched_off", "dropout", "float64", "dimensions", "strided",
    "mask_gradient", "value_size", "grouped_heads", "head_size", "other",
]  # fmt: skip


class AttentionRecord(TypedDict):
    """Calls of torch's attention that no fused kernel may have taken."""

    source: str
    rows: PositiveInt  # of one head's weights
    columns: PositiveInt
    count: PositiveInt  # of all heads' and examples' weights
    obstacles: list[AttentionObstacle]


class CheckpointingSwitch(TypedDict):
    module: str
    attribute: str
    training: bool


class AdviceFacts(TypedDict, total=False):
    """What advice needs to know of a step, and its memory does not show."""

    attention: list[AttentionRecord]
    checkpointing: list[CheckpointingSwitch]
    has_checkpoints: bool  # one was called
    severed_checkpoints: list[str]  # the sources of reentrant ones whose inputs need no gradient
    evaluates_with_gradients: bool  # a whole model was called in eval mode, with gradients on
    optimizers: dict[str, bool]  # by class, whether it has a fused form
    all_optimizers: list[str]  # their classes
    fused_optimizers: list[str]
    is_sharded: bool  # by FSDP or ZeRO
    single_fsdp_unit: Literal["FSDP", "fully_shard"]  # what has wrapped the model, and no block
    is_sequence_first: bool  # a module has `batch_first=False`
    least_update_bytes: NonNegativeInt  # of the gradients and the state that they call for
    uncached: list[str]  # the modules whose `config.use_cache` is off
    expandable_segments: bool
    first_reserved_bytes: NonNegativeInt  # as a tracked block began


class AdviceRow(TypedDict):
    cause: str
    bytes: Bytes | None
    source: str | None
    advice: str


class AdviceLine(AdviceRow):
    user_source: str | None  # the user's own line that leads to the source


class NodeRow(TypedDict):
    node: str
    op: str
    module: str
    source: str
    code: str
    shape: Shape | None
    dtype: str | None
    mem_run: Bytes | None
    mem_fgt: Bytes | None
    mem_saved: Bytes | None
    mem_held: Size
    overhead_fwd: Bytes | None
    overhead_bwd: Bytes | None
    time_fwd_ms: Milliseconds | None
    time_bwd_ms: Milliseconds | None


class SavedRow(TypedDict):
    bytes: Size
    kind: str
    shape: Shape | None
    dtype: str | None
    node: str | None
    op: str | None
    module: str | None
    source: str | None
    saved_by: tuple[str, ...]
    name: str | None


class ModuleRow(TypedDict):
    module: str
    type: str
    calls: Count | None
    mem_held: Size | None
    mem_freed_by_checkpoint: Bytes | None
    time_fwd_ms: Milliseconds | None
    time_bwd_ms: Milliseconds | None


class TensorRecord(TypedDict):
    shape: Shape
    stride: Shape | None  # None unless it is dense
    dtype: str
    device: str
    requires_grad: bool


class MatmulRecord(TypedDict):
    """A costly operator inside a call, whose result a selective checkpoint might keep."""

    label: str
    output: NonNegativeInt | None  # the call's output that it is, unchanged; else it cannot be kept
    other_bytes: Size  # of its further results
    ms: Milliseconds


class KernelsRecord(TypedDict):
    count: Count  # of aten operators in forward
    extra_bytes: Size  # by which its peak is higher in a selective checkpoint
    products: list[MatmulRecord]


class CallRecord(TypedDict):
    """A distinct call.

    In its arguments, {"tensor": i} is operand i, and {"object": type} is what JSON cannot hold.
    """

    op: str
    is_torch_function: bool  # not a region, nor a custom operator
    arguments: list[Any]
    keywords: dict[str, Any]
    operands: list[TensorRecord]
    outputs: list[TensorRecord]
    written: list[int]  # operands
    autocast: bool
    attention_backends: list[str] | None  # the enabled ones, for an attention call
    attention_kernel: NotRequired[str]  # on CUDA: the one of them that torch chose
    kernels: KernelsRecord | None  # only with times, and not of a region


# A tensor's storages, and the number of the gradient that it takes or gives.
ValueRecord = tuple[tuple[NonNegativeInt, ...], NonNegativeInt | None]
# A node, a storage that it keeps for backward, and whether a checkpoint would drop it.
KeepRecord = tuple[NonNegativeInt, NonNegativeInt, bool]
# "allocate" and "drop" name a storage, and "release" a keep. A storage is freed once its owner,
# which is Python or autograd's engine, has dropped it and all its keeps are released.
Action = tuple[Literal["allocate", "drop", "release"], NonNegativeInt]

RESIDENT_KINDS = ("parameter", "buffer", "attribute", "input")
# Some files of version 2 do not tell backward's gradients from its scratch space.
UNSORTED: Any = "backward"


class NodeRecord(TypedDict):
    """A node's forward and backward as stages of actions, the same stages at any size."""

    call: NonNegativeInt
    operands: list[ValueRecord]
    outputs: list[ValueRecord]
    forward: list[list[Action]]
    backward: list[list[Action]]


class StorageRecord(TypedDict):
    kind: str  # a category, or "attribute" for a buffer that is not registered as one
    name: str | None  # of a gradient, its weight's
    shape: Shape | None  # None if no tensor shows it
    dtype: str | None
    bytes: Size
    trained: bool  # it is a weight that gets a gradient
    maker: NonNegativeInt | None  # the node in whose forward or backward it is allocated
    origin: NotRequired[tuple[str, str, str]]  # inside a compiled maker: the module, op and source


class ArgumentsRecord(TypedDict):
    """How a module was given its inputs, which decides what a checkpoint can do with them."""

    positional: tuple[NonNegativeInt, ...]  # storages of bare tensors that have no keyword
    movable: tuple[NonNegativeInt, ...]  # storages that offloading would copy to the host
    has_containers: bool  # lists or objects, which the caller might go on to change


class ModuleCallRecord(TypedDict):
    module: str
    start: NonNegativeInt  # its nodes are start to stop - 1
    stop: NonNegativeInt
    inputs: tuple[NonNegativeInt, ...]  # storages
    # The rest is known only in a profile with times.
    outputs: tuple[NonNegativeInt, ...]  # what it returns, and its buffers afterwards
    buffer_bytes: Size  # of those that a checkpoint would copy
    obstacle: str | None  # why it could not be run again in backward
    draws_in_python: Derived[bool]  # the obstacle is Python's or NumPy's random generator
    arguments: Derived[ArgumentsRecord]


class AllocatorRecord(TypedDict):
    """The settings of CUDA's caching allocator that decide the size of a block."""

    # For requests below 2 MiB, below 4 MiB, and so on. The last also holds for all larger ones.
    roundup_divisions: Annotated[tuple[NonNegativeInt, ...], Field(min_length=1)]
    expandable_segments: bool
    max_split_bytes: PositiveInt | None
    max_non_split_rounding_bytes: PositiveInt
    large_segment_bytes: PositiveInt
    workspace_bytes: NonNegativeInt  # that cuBLAS keeps for each thread


class GraphRecord(TypedDict):
    calls: list[CallRecord]
    nodes: list[NodeRecord]  # one for each row of the nodes table
    storages: list[StorageRecord]
    keeps: list[KeepRecord]
    module_calls: list[ModuleCallRecord]
    backward_order: list[NonNegativeInt]  # the nodes that a gradient reaches
    loss: ValueRecord
    granule_bytes: Annotated[
        int, Field(gt=0, le=2**32)
    ]  # the allocator rounds a storage up to a multiple
    allocator: NotRequired[AllocatorRecord]  # on CUDA
    # Also a storage without a shape is one request.
    rounds_scratch: Annotated[bool, Field(default=False)]


class Verification(TypedDict):
    held_bytes: int
    peak_bytes: int


class ProfileDocument(WithNotices):
    format: Literal["inspector-profile"]
    version: Literal[3]
    model: str
    environment: Environment
    meter: str
    resolution_bytes: NonNegativeInt
    held_bytes: Size
    peak_bytes: Size
    resident_bytes: Size
    verification: Verification | None
    unmeasured: list[str]
    nodes: list[NodeRow]
    saved: list[SavedRow]
    modules: list[ModuleRow]
    graph: GraphRecord | None  # None if it was measured under version 1
    settings: DictOrEmpty[AdviceFacts]
    lines: Lines


RUN_FORMAT = "inspector-run"
RUN_VERSION = 2

Phase = Literal["setup", "forward", "backward", "optimizer"]
Category = Literal[
    "parameter",
    "buffer",
    "input",
    "activation",
    "gradient",
    "activation_gradient",
    "temporary",
    "optimizer_state",
    "cache",
    "communication",
]
# A category or a phase that was not recorded. Only a run that has one has such a key or column.
Unknown = Literal["unknown"]
UNKNOWN: Any = "unknown"
UNSYNCED = "unsynced"  # the name of a whole gradient that FSDP keeps between micro-batches


class TraceStorage(TypedDict):
    bytes: Size
    device: str
    category: Category | Unknown
    module: str | None
    parameter: str | None  # the weight that it is or serves
    name: str | None
    shape: Shape | None
    dtype: str | None
    recomputed: bool
    call: NonNegativeInt | None  # the span that made it; None if it was there before


class Event(NamedTuple):
    storage: NonNegativeInt
    is_free: bool
    span: NonNegativeInt  # a call
    stream: int | None  # in a run on CUDA: that of the call which made the storage


class Span(NamedTuple):
    """A stretch of a trace. The kinds nest in this order; an update has no micro-batch."""

    kind: Literal["step", "micro_batch", "phase", "module", "call"]
    name: str | None  # of a call, its op; None between calls
    source: str | None
    parent: NonNegativeInt | None


class Link(NamedTuple):
    """How data flows into a call. One that allocates and frees nothing has no span, and no link."""

    span: NonNegativeInt
    reads: tuple[NonNegativeInt, ...]  # storages
    has_gradient: bool
    forward: NonNegativeInt | None  # of a node in backward: the span that made the node


# "unused": its value is not read again. "stale": and it is from a loop's last iteration.
VariableState = Literal["live", "unused", "stale"]

# "unoptimized": it gets gradients, but no optimizer has it.
Training = Literal["frozen", "unoptimized"]


class VariableRecord(NamedTuple):
    name: str  # perhaps with attributes and keys
    place: str  # where it is first given a value
    state: VariableState
    running: str | None  # the line that its function was at, unless it is live
    in_graph: bool  # the storage is in the graph behind its tensor
    is_users: bool


class OpPlace(NamedTuple):
    op: str
    module: str | None
    source: str | None


class StorageFacts(TypedDict):
    storages: list[NonNegativeInt]
    user_source: str | None  # the innermost line of the user's own that made them
    function: str | None  # the library's function that this line called
    saved_by: OpPlace | None
    variables: list[VariableRecord]
    training: Training | None  # of the weight that they are or serve, unless it trains


class MomentFacts(TypedDict):
    """What is known of the storages that are alive at the time which a summary explains."""

    event: NonNegativeInt
    inputs: list[tuple[Shape, str]]  # of the latest call of a model, each with its dtype
    update_lines: list[str]  # the sources of the calls inside an optimizer's `step`
    groups: list[StorageFacts]


class TraceRecord(TypedDict):
    storages: list[TraceStorage]
    events: list[Event]
    spans: list[Span]
    links: ListOrEmpty[Link]
    facts: NotRequired[MomentFacts]  # in a run


class TensorRow(TypedDict):
    bytes: Bytes
    category: Category | Unknown
    op: str | None
    module: str | None
    parameter: str | None
    name: str | None
    source: str | None
    shape: Shape | None
    dtype: str | None
    recomputed: bool
    allocated_at: Int64
    freed_at: Int64 | None


class HolderRow(TypedDict):
    bytes: Bytes
    category: Category | Unknown
    shape: Shape | None  # of the largest
    source: str | None
    user_source: str | None
    held_by: str  # for people to read
    what: str  # and so is this
    count: Int64
    dtype: str | None
    op: str | None
    module: str | None
    function: str | None


class EventRow(TypedDict):
    phase: Phase
    op: str | None
    module: str | None
    source: str | None


class Gap(TypedDict):
    system_bytes: NonNegativeInt | None
    tensor_bytes: NonNegativeInt
    other_tensor_bytes: NonNegativeInt | None
    reserve_bytes: NonNegativeInt | None
    rest_bytes: NonNegativeInt | None
    context_bytes: NonNegativeInt | None
    other_process_bytes: NonNegativeInt | None


class OutOfMemory(TypedDict):
    """The request that the allocator could not meet."""

    requested_bytes: NonNegativeInt | None
    source: str | None
    step: NonNegativeInt | None
    reserved_unusable_bytes: OrNone[NonNegativeInt]  # reserved then, and not allocated
    event: Derived[NonNegativeInt]  # that time in the trace
    on_host: NotRequired[bool]  # it was for RAM, though the job runs on a GPU
    # The call that made the request, as far as it is known.
    op: NotRequired[str]
    module: NotRequired[str]
    phase: NotRequired[Phase]
    operands: NotRequired[list[NonNegativeInt]]  # storages
    operand_shapes: NotRequired[list[tuple[Shape, str]]]  # the first few, each with its dtype
    result_shape: NotRequired[tuple[Shape, str]]
    user_source: NotRequired[str]
    function: NotRequired[str]
    callers: NotRequired[list[str]]  # the user's other lines on the way to it, innermost first
    in_fsdp: NotRequired[bool]  # as FSDP flattened or gathered a unit's weights


Ending = Literal["finished", "stopped", "interrupted", "raised", "out_of_memory"]


# What a job does besides ordinary steps. A late start is an unfreezing, an EMA or the like.
MomentKind = Literal[
    "loading", "step", "longest_batch", "late_start", "evaluation", "saving", "growth",
    "other_ranks",
]  # fmt: skip
Unreached = Literal["longest_batch", "evaluation", "saving", "later_steps", "other_ranks"]


class Moment(TypedDict):
    """The highest point of one kind."""

    kind: MomentKind
    step: NonNegativeInt  # as the real job would count it
    peak_bytes: NonNegativeInt
    shape: Shape | None  # of the largest tensor that the model was called with
    source: str | None  # the user's line that was running


class BatchesRecord(TypedDict):
    """The examples behind one of the script's loaders, if their lengths differ."""

    is_evaluation: bool
    batch_size: NonNegativeInt | None
    lengths: list[tuple[NonNegativeInt, NonNegativeInt]]  # each with its count, shortest first


# A container's limit, its being emptied at times, or the job's last step.
GrowthBound = Literal["limit", "emptied", "steps"]


class GrowthRecord(TypedDict):
    """Tensors that were still piling up in one holder when watching ended, carried forward."""

    bytes_per_step: NonNegativeInt
    source: str
    held_by: str
    variable: str | None  # as in a leak's row
    limit: NonNegativeInt | None  # of the container's length, such as a deque's maxlen
    bound: GrowthBound | None
    final_bytes: NonNegativeInt | None  # at that bound
    final_step: NonNegativeInt | None
    out_of_memory_step: NonNegativeInt | None  # on a GPU, through all of the job's growth


class PipelineRow(TypedDict):
    """A rank of a pipeline. What it lacks if it ran out of memory is missing."""

    stage: Int64
    rank: Int64
    blocks: str | None  # as ranges, such as "0-9, 40-49"
    needed_bytes: Bytes | None
    allocated_bytes: Bytes | None
    reserved_bytes: Bytes | None
    work_seconds: float | None  # of a step, without its waiting for the other stages


class ScriptRecord(TypedDict):
    name: str
    ending: Ending
    moments: NotRequired[list[Moment]]  # highest first. That of a failed request leads
    planned_steps: NotRequired[NonNegativeInt]  # of the whole job, if that can be told
    # As a multiple of the steps' own: that of evaluations or rollouts, if they were seen to recur.
    time_between_steps: NotRequired[float]
    growth: NotRequired[list[GrowthRecord]]  # largest first
    skipped_steps: NotRequired[NonNegativeInt]  # of the job's, which were not run in full
    batches: NotRequired[list[BatchesRecord]]
    backwards_per_step: NotRequired[NonNegativeInt]  # in the first
    setup: NotRequired[SetupRecord]  # if it was run for a verdict
    ranks_are_alike: NotRequired[bool]  # by the script's text, and by rank 1's first steps
    stages: NotRequired[list[PipelineRow]]  # of a pipeline on GPUs
    loop: NotRequired[LoopRecord]  # if it was run by `fit`
    searched_host: NotRequired[bool]  # for leaks, beside a GPU
    failed_check: NotRequired[str]  # the line of a check that failed on made-up values


class StepRow(TypedDict):
    step: Int64  # from 1
    peak_bytes: Bytes | None
    end_bytes: Bytes | None


# "graph": a variable keeps a tensor, and autograd's graph behind that keeps the leak.
HolderKind = Literal["variable", "graph", "cycle", "unknown"]


class LeakRow(TypedDict):
    bytes_per_step: Int64
    category: Category | Unknown
    op: str | None
    source: str
    held_by: str  # for people to read
    holder_kind: Derived[HolderKind]
    variable: OrNone[str]  # with its place, as in "`losses` in train.py:8"
    device: Derived[str]  # "cpu" for the host's memory, also beside a GPU


class RunTotals(TypedDict):
    peak_bytes: NonNegativeInt
    resident_bytes: NonNegativeInt
    peak_event: NonNegativeInt
    at_peak: dict[Category | Unknown, NonNegativeInt]


class DeviceFigures(RunTotals):
    gap: Gap
    # The CUDA allocator's own peaks.
    allocated_bytes: OrNone[NonNegativeInt]
    reserved_bytes: OrNone[NonNegativeInt]
    trace: TraceRecord


class OtherDevice(DeviceFigures, WithNotices):
    device: str
    pinned_bytes: NotRequired[NonNegativeInt]


class DeviceRow(TypedDict):
    device: str
    peak_bytes: Bytes
    reserved_bytes: Bytes | None
    pinned_bytes: Bytes | None
    at_peak: dict[str, int]  # in the table, a column for each category


class RankRow(TypedDict):
    rank: Int64
    peak_bytes: Bytes
    reserved_bytes: Bytes | None
    ending: Ending
    stage: OrNone[Int64]  # its place in a pipeline
    at_peak: dict[Any, int]  # in the table, a column for each category


class GpuStepTime(TypedDict):
    """The estimated time of a steady optimizer step. The four parts add up to it."""

    seconds: float
    error_percent: float  # nine in ten real runs were estimated within so much
    computation_seconds: float
    memory_seconds: float
    host_seconds: float  # while the GPU has nothing to do
    communication_seconds: float  # the collectives and copies that no computation hides
    bubble_seconds: NotRequired[float]  # of those, waiting for a pipeline's other stages
    slow_precision: str | None  # of multiplications without tensor cores, if they take much of it
    borrowed_from: list[str]  # the GPUs whose constants stand in for this one's


class StepTime(GpuStepTime):
    on_gpus: dict[str, GpuStepTime]  # that of the same kernels on others, if they were asked for


class RunDocument(DeviceFigures, WithNotices):
    format: Literal["inspector-run"]
    version: Literal[2]
    model: str
    environment: Environment
    out_of_memory: OrNone[OutOfMemory]
    script: NotRequired[ScriptRecord]  # if it was watched
    step_time: NotRequired[StepTime]  # on an emulated GPU
    steps: NotRequired[list[StepRow]]  # unless they all follow from the trace
    not_reached: ListOrEmpty[Unreached]  # what the job will do, and was not seen
    leaks: ListOrEmpty[LeakRow]
    lines: Lines
    module_types: dict[str, str]  # empty if it was tracked under version 1
    other_devices: ListOrEmpty[OtherDevice]
    ranks: ListOrEmpty[RankRow]
    settings: DictOrEmpty[AdviceFacts]


FindingKind = Literal["unused", "oversized_view", "duplicate", "wide_mask", "dead_branch"]


class FindingRow(TypedDict):
    kind: FindingKind
    bytes: Size
    op: str
    module: str
    source: str
    advice: str


AUDIT_FORMAT = "inspector-audit"
AUDIT_VERSION = 1


class AuditDocument(WithNotices):
    format: Literal["inspector-audit"]
    version: Literal[1]
    model: str
    environment: DictOrEmpty[Environment]
    held_bytes: NonNegativeInt
    unchecked: list[str]
    findings: list[FindingRow]
    functions: Derived[list[str]]  # of `inspector.remedies`, which the findings' advice calls for
    lines: Lines


class ComparisonRow(TypedDict):
    estimator: str
    estimate_bytes: Bytes | None
    measured_bytes: Bytes | None
    error_bytes: Bytes | None
    error_percent: float | None
    uncovered_bytes: Bytes | None
    held_bytes: Bytes
    problem: str | None


class PartRow(TypedDict):
    estimator: str
    by: str
    name: str
    estimate_bytes: Bytes | None
    measured_bytes: Bytes
    error_bytes: Bytes | None


class SummaryRow(TypedDict):
    estimator: str
    points: Int64
    not_estimated: Int64
    mean_abs_error_percent: float | None
    lowest_error_percent: float | None
    highest_error_percent: float | None
    lowest_coverage_percent: float | None


Change = Literal["added", "removed", "grew", "shrank", "same"]


class TotalChangeRow(TypedDict):
    figure: str
    before_bytes: Bytes
    after_bytes: Bytes
    change_bytes: Bytes
    change_percent: float | None


class ModuleChangeRow(TypedDict):
    module: str
    type: str
    status: Change | None
    before_bytes: Bytes | None
    after_bytes: Bytes | None
    change_bytes: Bytes | None
    own_change_bytes: Bytes
    before_module: str | None


class SavedChangeRow(TypedDict):
    module: str
    op: str
    source: str
    status: Change
    before_bytes: Bytes | None
    after_bytes: Bytes | None
    change_bytes: Bytes
    before_node: str | None
    after_node: str | None
    before_shape: Shape | None
    after_shape: Shape | None
    before_dtype: str | None
    after_dtype: str | None
    is_saved: bool


class PeakChangeRow(TypedDict):
    category: str
    module: str | None
    op: str | None
    source: str | None
    before_bytes: Bytes
    after_bytes: Bytes
    change_bytes: Bytes


PLAN_FORMAT = "inspector-plan"
PLAN_VERSION = 2


class ChoiceRow(TypedDict):
    module: str
    type: str
    keep: tuple[str, ...]
    has_buffers: bool
    freed_bytes: Bytes
    extra_time_ms: Milliseconds
    offload: bool
    layers: tuple[NonNegativeInt, NonNegativeInt] | None  # a segment of a `Sequential`
    inside: str | None  # the chosen module around it, whose figures include its own


class ChunkRecord(TypedDict):
    module: str  # the output layer, or the weight of a matmul that is no layer's
    tokens: PositiveInt  # in a slice
    extra_time_ms: Milliseconds


class PlanDocument(WithNotices):
    format: Literal["inspector-plan"]
    version: Literal[2]
    environment: Environment
    budget_bytes: NonNegativeInt
    total: bool
    optimizer: str | None
    accumulate: PositiveInt
    ranks: PositiveInt
    uniform: bool
    chunk: ChunkRecord | None
    host_bytes: NonNegativeInt
    peak_bytes: NonNegativeInt
    needed_bytes: NonNegativeInt
    peak_in_blocks_bytes: NotRequired[NonNegativeInt]  # on CUDA: the step's share of `needed_bytes`
    unplanned_peak_bytes: NonNegativeInt
    unplanned_time_ms: Milliseconds
    extra_time_ms: Milliseconds
    choices: list[ChoiceRow]
    uncached: ListOrEmpty[str]  # as in the profile's settings
    # By name, to know the model again.
    module_types: dict[str, str]
    weight_shapes: dict[str, Shape]
