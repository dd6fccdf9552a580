"""Everything that a result says about the limits of its figures, by code.

A field whose name ends in `bytes` is shown as a size. Each code has an entry in docs/notices.md.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from inspector.results.sizes import format_size

SENTENCES = {
    # Meters and devices
    "process_meter_used": "torch {torch} does not report its CPU allocations here, so the "
    "approximate process meter was used.",
    "frees_unseen": "Freed memory does not leave this process, which needs glibc and the main "
    "thread. The process meter's per-node figures, workspaces and peak may be far off.",
    "cpu_kernels": "CUDA often keeps less than a CPU for {ops}. See with --gpu NAME.",
    "allocator_rounding": "The allocator is set to roundup_power2_divisions, so it takes more than "
    "these figures, which are requested bytes. Rounding its tensors up takes the step's rise to "
    "about {peak_bytes} ({rise:+.0%}), and scratch space is rounded too. A budget counts both.",
    # The emulated GPU
    "estimated_times": "Times are estimates, from a model of each kernel that was fitted to "
    "real GPUs. Loading data is not counted.",
    "uncomputed_values": "The memory that this job needs is UNKNOWN. A size or a branch at "
    "{sources} depends on data that this machine could not compute, so made-up values were "
    "supplied. It needs more RAM or room for temporary files, too much time, or a kernel that the "
    "CPU lacks. Prepare that data on the CPU, and move it to the GPU.",
    "unknown_size": "The memory that this job needs is UNKNOWN. A size at {sources} depends on "
    "weights or on an extension's kernel, so made-up values were supplied. The figures hold only "
    "for the size that those gave. To measure the worst case, put the largest size there. For a "
    "loop whose memory grows with each round, that size is the number of rounds.",
    "blank_weights": "The code at {sources} computes on the CPU with weights whose files are not "
    "on this machine, so zeros were supplied. If its results decide a size, the figures are wrong. "
    "Download that model first, with `hf download`.",
    "supplied_values": "A size or a branch at {sources} depends on weights, so made-up values were "
    "supplied: floats lie between 0 and 1, and experts are chosen evenly unless noted. A "
    "real step can differ.",
    "flash_attn_stand_in": "flash_attn is not installed here, or does not load, so torch's own "
    "flash attention kernel stood in for it. It keeps the same tensors. The real job needs the "
    "package.",
    "guessed_time": "The step's time has only a guess for {work}, first seen near {source}. It may "
    "be further off than its stated error.",
    "nccl_stand_in": "Copies stood in for NCCL between the GPUs of this process, as DataParallel "
    "uses it. Its buffers are outside the allocator, so each GPU has {bytes} less room.",
    "missing_workspace": "The workspace of {calls} is missing, because NVIDIA's library cannot "
    "size it without a GPU. Allow up to {missing_bytes} more on a real one.",
    "estimated_rnn_reserve": "What cuDNN keeps for the backward of {calls}, and its workspace, are "
    "estimates from the layer's sizes. They are counted, and err high.",
    "cudnn_benchmark": "With torch.backends.cudnn.benchmark, a real GPU keeps each convolution's "
    "quickest plan, whose workspace can differ from that of cuDNN's first choice, counted here. "
    "The search in the first step can fill free memory for a moment, but does not need it.",
    # Profiles and audits
    "meta_indices": "On 'meta', indices that the weights decide, such as a router's, are all zero. "
    "The times of the nodes that use them may be far off.",
    "reference_cycle": "{bytes}, most of all from {node}, is alive only through a reference cycle. "
    "It is counted as held, but goes whenever Python's collector happens to run.",
    "unseen_call": "An operand at {source} was made by a call that cannot be seen, such as "
    "torch.Tensor(...) or an extension's. Its bytes are counted there; any scratch space of that "
    "call is not.",
    "unseen_write": "The forward wrote to a tensor of shape {shape} in a call that cannot be seen, "
    "so the tensor's values could not be put back.",
    "earlier_history": "A tensor used at {source} was computed before the step, with gradients. "
    "Backward through that earlier computation is not in the peak.",
    "inner_gradient": "A gradient enters {source} through a tensor that the call did not return. "
    "The peak of backward there is approximate.",
    "grad_in_forward": "autograd.grad at {source} frees saved tensors as it goes, but they are "
    "counted until it ends. A peak inside it is overstated.",
    "guessed_gradients": "The forward did not reach {op} at {source} in the same way twice, so its "
    "backward was measured with a guess of its gradients. The peak can be too high or too low.",
    "kept_otherwise": "Run again, {op} at {source} kept other tensors than it did in the model, "
    "as a custom Function with state can. The totals have what the model kept. "
    "The scratch space of its backward can be larger or smaller than measured.",
    "overwritten_save": "{source} overwrites a tensor that {node} saved. A real step raises if "
    "backward reads it, and may never free it otherwise.",
    "gradient_hooks": "Gradient hooks are not run, so what they allocate or free is not in the "
    "peak. This model has the gradient hook {hook}, and perhaps more.",
    "random_path": "{cause}. If that decides which layers run, or at what size, other steps need "
    "other amounts of memory. Measure with every layer on, at the largest size.",
    "unused_parameters": "{bytes} of parameters took no part in the step: {modules}. They count as "
    "resident, with no activations or gradients. If training uses them, give the inputs or labels "
    "that reach them.",
    "parameters_unseen": "{bytes} of trainable parameters get no gradient, and compiled or "
    "scripted code hides whether they took part in the step: {modules}. If training should update "
    "them, give the inputs or labels that reach them.",
    # Compiled code
    "origins_unrecorded": "{bytes} that compiled code keeps has no module or line, because the "
    "compiler's graphs give none. They do not for its own tensors, such as random states, nor "
    "under a backend other than Inductor, aot_eager and eager. Modules inside may hold more than "
    "is shown.",
    "origins_outside_graphs": "{bytes} that compiled code keeps has no module or line. It was made "
    "without gradients or outside the compiler's graphs, as at a graph break. Modules inside may "
    "hold more than is shown.",
    "graph_pools": "Private pools, as CUDA graphs have, hold {bytes}, of which {allocated_bytes} "
    "counts as allocated. A replay keeps its activations and scratch space in the rest, which "
    "stays reserved between steps and is in no figure of allocated memory.",
    "cuda_graphs_bypassed": "The model is compiled to replay CUDA graphs, and was measured without "
    "them. With them, its tensors lie in private pools, which can be larger. `track` measures "
    "those.",
    # Runs
    "block_raised": "The block raised {error}. The figures end there.",
    "out_of_memory": "Memory ran out, so the whole step needs more than these figures show.",
    "collected_cycles": "{bytes}, most of all from {maker}, stayed alive only through reference "
    "cycles. Tracking makes Python's collector run more often, so without it such tensors pile up "
    "and the peak can be far higher. Break the cycle, or keep no tensor in it.",
    "earlier_forward": "Backward ran through a forward from before the block. What that forward "
    "had saved is not counted, so put it inside the block too.",
    "other_thread": "Gradients appeared that this thread did not allocate. Only the thread that "
    "enters the block is tracked, so they count as resident and the peak is too low.",
    "hidden_buckets": "DistributedDataParallel keeps {bytes} of gradient buckets, which are not "
    "counted, because the block reduced no gradients. Track a backward outside no_sync too.",
    "pinned_memory": "torch's pool of pinned host memory has grown to {bytes}. It rounds each "
    "tensor up to a power of two. The CPU's figures have pinned tensors at their own size, from "
    "when they are first seen, and lack those that only a library uses.",
    "paged_state": "The paged optimizer has {bytes} of state outside torch's allocator, so it is "
    "not in torch's counters, nor in the peak. There is room for it on the GPU, where nvidia-smi "
    "shows it. It cannot make the job run out of memory, because it would move to the host's RAM.",
    "paged_out": "The paged optimizer has {bytes} of state outside torch's allocator, so it is "
    "not in torch's counters, nor in the peak. The GPU has no room for at least {moved_bytes} of "
    "it, which needs the host's RAM and moves in every step. That is slow, but the job still runs.",
    "compiled_here": "The block compiled code, and what the compiler allocated is in these "
    "figures, under the op 'compiling'. For the steady step, run one step before the block.",
    "peak_in_compiling": "The peak came while the compiler was at work. The later steps show what "
    "training itself needs.",
    "compiled_backward": "The compiled code at {source} runs backward itself. The totals are "
    "right, but all of it counts as one op of forward, and its activations and gradients as "
    "temporary. To tell them apart, compile the model and not the step.",
    "borrowed_dropped": "{bytes} from NumPy, a file or another process was used and dropped inside "
    "the block. It is not counted.",
    "borrowed_late": "{bytes} from NumPy, a file or another process was first used after a "
    "backward. It counts as resident from the start.",
    # Runs from torch's memory snapshots
    "snapshot_out_of_memory": "A request for {requested_bytes} at {source} ran out of memory, with "
    "{allocated_bytes} allocated and {reserved_bytes} reserved.",
    "snapshot_caught_failures": "Requests that failed and were caught, as when cuDNN falls back to "
    "a smaller workspace: {count:,}. The last was for {requested_bytes} at {source}.",
    "snapshot_incomplete": "The history has gaps, as with skip_actions, so the figures may be far "
    "off. Entries and blocks that do not match the rest: {count:,}.",
    "snapshot_other_devices": "Other devices in the snapshot are not counted. Their peaks: "
    "{devices}.",
    "snapshot_exported": "This snapshot was exported from a run, which also has its modules, "
    "shapes, notices and reserved memory.",
    "snapshot_without_history": "The snapshot has no history, so this is what was alive when it "
    "was taken, and the peak is unknown. Call torch.cuda.memory._record_memory_history() earlier.",
    "snapshot_truncated": "The start of the history was dropped, by max_entries or by clearing it, "
    "so an earlier peak may be higher. The {bytes} alive where it begins counts as resident.",
    "snapshot_older_blocks": "{bytes} was allocated before the history begins, and counts as "
    "resident. Recording began later or max_entries dropped the start, so an earlier peak may be "
    "higher. Record from before the model is built to learn what it is.",
    "snapshot_inferred": "Phases and categories are inferred from stack frames and lifetimes, and "
    "are 'unknown' where those do not tell. A snapshot has no modules or shapes.",
    "snapshot_without_frames": "The snapshot has no stack frames, so lines, phases and categories "
    "are unknown. Record with context='all', which is the default.",
    # Scripts
    "script_raised": "The script raised {error}. The figures end there.",
    "later_lines": "The shell script was ended with {script}, its first training. Any later one "
    "is not measured: watch its own line, or add --steps all.",
    "one_rank": "The launcher started one rank, because it asked for no more or found one emulated "
    "GPU. If your machine has more, add --gpu-count N: sharding over them can lower the figures.",
    "script_crashed": "The script crashed with {signal} at {source}. The figures end there.",
    "script_killed": "The script was killed without warning, as when Linux runs out of RAM. Only "
    "the sizes that were noted before that are known, so the job may need more.",
    "failed_on_supplied_values": "The check at {source} failed on made-up values, and may pass on "
    "a real GPU.",
    "peak_without_detail": "The peak came while only counters were recorded. Its size is exact, "
    "but of what was alive then only older tensors are known.",
    "caught_out_of_memory": "A request for memory failed in step {step}, and the script went on. "
    "It or a library caught that, as cuDNN does to try a smaller workspace. The peak includes what "
    "that attempt had taken.",
    "unexplained_growth": "Memory grew by {bytes} over {steps} steps, but not in the steps that "
    "were recorded in detail. Look for tensors that evaluation or logging keeps.",
    "growth_to_limit": "{held_by} grows by {bytes} a step, to {final_bytes} when it is full, at "
    "about step {step:,}.",
    "growth_to_emptied": "{held_by} grows by {bytes} a step, to {final_bytes} before it is "
    "emptied, at about step {step:,}.",
    "growth_to_steps": "{held_by} grows by {bytes} a step, to {final_bytes} at the job's end, at "
    "about step {step:,}.",
    "growth_without_bound": "{held_by} grows by {bytes} a step, and no end to that was found.",
    "growth_runs_out": "At that rate, the GPU runs out of memory at about step {step:,}.",
    "unread_script": "What the script has still to do could not be read ({error}), so it may "
    "evaluate, save or grow without a word of it here.",
    "idle_optimizer": "{optimizer} took no step before the script was stopped, so its state and "
    "its part of training are missing. Watch more steps with --steps.",
    "foreign_memory": "{bytes} from NumPy, a file, a loader's worker or another thread is not "
    "counted. Of such memory, only weights and optimizer state are.",
    "looked_ahead": "Steps that could show nothing new were skipped. The allocator's cache depends "
    "on the order of batches, so a whole run can reserve a little more. --steps all runs them all.",
    "order_of_batches": "Its batches vary in length, and it fits only because the allocator gives "
    "its cache back. In a whole run, their order can leave about {missing_bytes} in pieces "
    "too small to use. PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True prevents that.",
    "failed_after_skipping": "Some of the job's work had been skipped when it failed, and that may "
    "be the cause. --steps N or --steps all runs each step in full.",
    "too_many_calls": "Detail ended after {calls:,} torch calls. From then on only counters were "
    "recorded.",
    "thinned_trace": "After its first {events:,} events, the timeline leaves out short-lived "
    "tensors that were not alive at a high point. The peak is exact.",
    "own_profiler": "The script started torch's profiler in step {step}, and torch allows only "
    "one. From then on only counters were recorded.",
    "own_profiler_on_cpu": "The script started torch's profiler in step {step}, and torch allows "
    "only one. The figures end there, so the peak can be higher. Switch that profiler off.",
    "late_visible_devices": "The script set CUDA_VISIBLE_DEVICES after its first tensor, which "
    "under watch is too late. Set it before the command.",
    # Ranks
    "played_rank": "The other ranks are taken to send what this one sends, so values are "
    "meaningless, and sizes that depend on their data can differ.",
    "uneven_routing": "The figures are the busiest rank's, whose experts get {factor:g} times "
    "their even share of the tokens (--imbalance). A step's time is that of even routing.",
    "even_routing": "The largest batch ran only with even routing, which is the best case for "
    "experts. With {factor:g} times its share of the tokens, a rank may need {missing_bytes} more.",
    "uneven_ring": "The time is that of one rank of a ring. If attention is causal and the ring "
    "does not balance it, later ranks have more to do, and the step can take twice as long. See "
    "the last with --rank {rank}.",
    "no_process_group": "No process group was made, so this is one process by itself and not one "
    "of {ranks} ranks. Check that the script calls init_process_group.",
    "unreceived": "{source} expects an object from another rank, and got None. If the script "
    "needs it, play the rank that sends it.",
    "other_ranks_load": "{source} loads a checkpoint onto the GPU that saved it, so GPU {gpu} also "
    "holds {bytes} of other ranks: a CUDA context and a copy for each of {count}. Give torch.load "
    'map_location="cpu".',
    "other_ranks_placement": "{source} uses GPU {gpu} also in ranks whose GPU it is not, so it "
    "holds {bytes} of theirs: a CUDA context and the tensors of each of {count}. If that is not "
    "meant, call torch.cuda.set_device(local_rank) before any other use of CUDA, and name no GPU "
    "by a fixed number.",
    "larger_rank": "Rank {rank} needs {bytes} more than rank 0, so it is the one shown.",
    "other_rank_failed": "Rank {rank} was played beside rank 0, and did not get to its end "
    "({reason}). Play it with --rank {rank} to see its output.",
    "leaking_stages": "Memory grows from step to step on other ranks of the pipeline: {ranks}. "
    "--rank {rank} shows what holds it.",
    "missing_ranks": "These ranks gave no result, and one of them may be the worst: {ranks}.",
    "undivided_heads": "{reason}",
    "inferred_plan": "The model has no plan for tensor parallelism, so one was inferred: {pairs} "
    "MLPs are split, and {gathered} other linear layers gather their outputs. A plan that also "
    "splits attention's heads needs less. Use `watch` on a script that has one.",
    "skipped_micro_batches": "The first and the last micro-batches were run. Those between were "
    "only sent and received, and given the second one's time.",
    "other_layouts": "Another layout may need less, or be quicker. --shard auto looks for one.",
    # Fitting a GPU
    "wrote_through": "The command runs only if its writes to {paths} are real, so each run of it "
    "made them, and saw those of the runs before.",
    "need_not_measured": "Given more memory than the GPU has, the job did not get to its end, so "
    "it may need more than this. {reason}",
    "ran_out": "Memory ran out at {source}. A real GPU cannot tell how much more the job needs, "
    "nor how long it would take. An emulated one can: add --gpu NAME.",
    "smaller_does_not_fit": "The job was not built at its full size, since it already does not fit "
    "at {sizes}.",
    "assumed_cross_entropy": "The model returns no loss, and its output looks like scores for "
    "{classes:,} classes, so a cross-entropy was measured. To measure your own loss, return it.",
    "assumed_sum": "The model returns no loss, so the sum of its outputs was measured. A real loss "
    "usually needs a few more copies of them. To measure yours, return it from the model.",
    "cache_switched_off": "The model cannot train with its key-value cache on, so it was measured "
    "without. Load it with use_cache=False.",
    "forced_draws": "The model chooses its path at random, as with layer drop. These are the "
    "figures of its costliest path, which some step of a long run takes.",
    "not_steady": "Memory still grew by {bytes} in step {steps}, so a long run needs more. "
    "`inspector watch` finds leaks.",
    "skipped_tokens": "Only the first and the last tokens were generated, and the cache was grown "
    "in hops between them. The tensors are the same, but the allocator may round and cache its "
    "blocks differently when they grow a token at a time.",
    "tight_fit": "At {size} the allocator runs short, gives cached blocks back and tries again. "
    "That is slow, and a script that differs a little may run out of memory. Leave some room, or "
    "use expandable segments.",
    "no_size": "The target has no batch to vary, so the largest is not known. {remedy}",
    "not_limited_by_memory": "Memory is not what ends it at {size}: {reason}.",
    "no_effect_on_memory": "{name} has no largest value to find: the job needs just the same with "
    "{least:,} as with {most:,}.",
    "cannot_vary": "The largest {name} is not known, because it could not be changed. {reason}",
    "reads_its_gpu": "The job reads its GPU's name or memory ({source}), so no two GPUs could "
    "share a trial, and each ran its own.",
    "only_multiples": "Only multiples of {unit:,} were tried for {name}, because the job refuses "
    "{size:,}. {reason}",
    "search_cut_short": "The search for the largest {name} was ended after {runs} runs, so a "
    "larger one may fit too.",
    "too_large": "The {what} alone take {bytes}, which does not fit. No smaller batch and no "
    "checkpointing can help, so they were not tried by themselves.",
    "too_large_unmeasured": "The {what} alone do not fit. No smaller batch and no checkpointing "
    "can help, so they were not tried by themselves.",
    "results_differ": "With {remedy}, {difference} in a small copy of the job on the CPU.",
    "results_unchecked": "Some remedies may keep the results, but are listed as changing them, "
    "because a small copy of the job could not be compared on the CPU. {reason}",
    "no_remedy": "No remedy was found. `inspector watch` shows which lines make the peak.",
    "remedy_failed": "Could not try {remedy}. {reason}",
    # Plans
    "rough_budget": "The process meter's peak is rough, so leave room in the budget.",
    "own_checkpoints": "The model has checkpoints of its own, which stay. A plan for the model "
    "without them may be quicker.",
    "rounded_gradients": "The loss is computed in slices, so it and the gradients are equal to "
    "rounding, not to the bit.",
    "no_chunk": "The loss cannot be computed in slices: {reason}.",
    "no_offload": "Nothing can be offloaded: {reason}.",
    "link_bandwidth": "The time of offloading is an estimate, for a link of {rate:.0f} GB/s.",
    "recorded_path": "This plan holds for the path that was recorded, which may not be the worst.",
    # Comparisons
    "environments_differ": "The environments differ: {differences}. That alone can change the "
    "figures, so measure both in one environment to be sure of the cause.",
    "estimated_totals": "The {side} totals are estimates. Not measured: {unmeasured}",
    "noisy_meter": "The process meter's figures vary from run to run. Measure with the default "
    "meter.",
    "run_cut_short": "The {side} run's block raised, so its figures are of part of a step.",
    "run_covers_more": "A profile covers one forward and backward. The run also has an optimizer, "
    "earlier gradients or more passes, which add to its rise and resident memory.",
    "run_in_blocks": "On CUDA a run counts the allocator's whole blocks and cuBLAS's workspaces, "
    "and a profile does not.",
    "snapshot_compared": "A snapshot counts every block on its device, over all of its history, "
    "and has no modules or shapes. Tensors are matched by their lines.",
    "snapshot_partial": "The {side} snapshot's history is missing, has gaps or was cut, so its "
    "figures may be of part of a step.",
    # Reports
    "other_step": "The {result} may be of another step: {reason}.",
    "other_step_left_out": "{path} is left out, since it may be of another step: {reason}.",
    # Scaling laws
    "other_code_path": "{sizes} takes another code path than {others}: it differs in {call}.",
    "inexact_law": "held_bytes is not an exact polynomial{through}.",
    "missed_check": "peak_bytes was {error:.1%} off on the check.",
    "estimated_points": "The measurements are estimates. Not measured: {unmeasured}",
    "opaque_regions": "Checkpointed and compiled code is measured as a whole, so a peak inside it "
    "may grow faster than the small sizes show.",
    "cuda_reductions": "On CUDA, a sum over a thousand rows or more takes scratch space that small "
    "sizes do not show, so a predicted peak can be low. The largest size for a budget is "
    "therefore measured.",
    # Validations
    "estimated_measurement": "The measurement is itself an estimate: {unmeasured}",
    "failed_rows": "Rows with the status {status} are left out: {count}.",
    "tracked_rows": "Rows of tracked steps have no held_bytes, and are left out: {count}.",
    "estimated_rows": "Rows whose measurement is itself an estimate: {count}.",
}

# These can make every figure wrong, so they come before the figures. The gravest is first.
SHOWN_FIRST = (
    "script_killed",
    "one_rank",
    "uncomputed_values",
    "unknown_size",
    "blank_weights",
    "supplied_values",
)

WHERE_EXPLAINED = "What to do about each [code] is in Inspector's docs/notices.md."


class Notice(NamedTuple):
    """A code with its fields and sentence. It is hashable, so a dict of them is an ordered set."""

    code: str
    fields: tuple[tuple[str, Any], ...]
    text: str

    def labelled(self, label: str) -> str:
        """The line to print, as in `Note [looked_ahead]: Steps that...`."""
        return f"{label} [{self.code}]: {self.text}" if self.code else f"{label}: {self.text}"


def notice(code: str, **fields: str | float | None) -> Notice:
    shown = {k: format_size(int(v or 0)) if k.endswith("bytes") else v for k, v in fields.items()}
    return Notice(code, tuple(fields.items()), SENTENCES[code].format(**shown))


def missing_bytes(notices: Iterable[Notice]) -> float:
    """The most that the figures could lack, by these notices. Infinite if nothing bounds it."""
    bounds = [dict(each.fields).get("missing_bytes", 0) for each in notices]
    return math.inf if None in bounds else sum(bounds)


def notices_of(document: Any) -> list[Notice]:
    """A document's notices. Those from before notices had codes get an empty one."""
    coded = [
        Notice(each["code"], tuple(each["fields"].items()), each["text"])
        for each in document["notice_codes"]
    ]
    known = texts(coded)
    uncoded = (text for text in document.get("notices", ()) if text not in known)
    return [*(Notice("", (), text) for text in uncoded), *coded]


def texts(notices: Iterable[Notice]) -> list[str]:
    return [each.text for each in notices]


def first_and_other_notices(document: Any) -> tuple[list[Notice], list[Notice]]:
    """A document's notices: those to show before its figures, and the rest."""
    notices = notices_of(document)
    first = [each for code in SHOWN_FIRST for each in notices if each.code == code]
    return first, [each for each in notices if each.code not in SHOWN_FIRST]


def add_notices(document: Any, notices: Iterable[Notice]) -> None:
    """Add notices to a document, with their sentences, so later releases show the same."""
    for code, fields, text in notices:
        document["notices"] = [*document["notices"], text]
        record = {"code": code, "fields": dict(fields), "text": text}
        document["notice_codes"] = [*document["notice_codes"], record]
