"""What megatron-core asks of a training plan, whichever trainer drives it."""

from collections.abc import Callable
from dataclasses import fields
from math import gcd

from autotune.core.plan import TrainPlan
from autotune.core.problem import Problem, TrainRule
from autotune.planner.divisors import divides, divisors, one_of

_POSITIVE = ("tp", "pp", "cp", "ep", "etp", "vpp", "micro_batch", "forward_micro_batch")
_NUMBERS = tuple(field.name for field in fields(TrainPlan) if field.type is int)


def sizes_are_positive(problem: Problem, plan: TrainPlan) -> str | None:
    """Every other rule relies on this one."""
    for name in _NUMBERS:
        size, least = getattr(plan, name), int(name in _POSITIVE)
        if size < least:
            return f"{name}={size} is too small; use {least} or more"
    return None


def degrees_fill_devices(problem: Problem, plan: TrainPlan) -> str | None:
    devices, replica = problem.job.devices, plan.tp * plan.pp * plan.cp
    if plan.devices == devices:
        return None
    product = f"tp*pp*cp = {plan.tp}*{plan.pp}*{plan.cp} = {replica}"
    if devices % replica:
        sizes = one_of(divisors(devices), replica)
        return f"{product} does not divide {devices} devices; make that product {sizes}"
    return f"{product} on {devices} devices leaves dp={devices // replica}, not {plan.dp}; use it"


def tp_divides_heads(problem: Problem, plan: TrainPlan) -> str | None:
    heads = problem.job.model.heads
    if heads % plan.tp == 0:
        return None
    return f"tp={plan.tp} does not divide {heads} attention heads; use {_tp_sizes(problem)}"


def tp_divides_kv_heads(problem: Problem, plan: TrainPlan) -> str | None:
    if _splits_kv_heads(problem, plan.tp):
        return None
    kv_heads = problem.job.model.kv_heads
    return f"tp={plan.tp} does not divide {kv_heads} KV heads; use {_tp_sizes(problem)}"


def tp_divides_widths(problem: Problem, plan: TrainPlan) -> str | None:
    for name, width in split_widths(problem).items():
        if width % plan.tp:
            return f"tp={plan.tp} does not divide the {name} of {width}; use {_tp_sizes(problem)}"
    return None


def pp_divides_layers(problem: Problem, plan: TrainPlan) -> str | None:
    layers = _slots(problem, plan)
    if plan.stage_layers or layers % plan.pp == 0:
        return None
    fixes = [f"use pp={one_of(divisors(layers), plan.pp)}"]
    if problem.choices.uneven_stages != "none" and plan.pp <= layers:
        fixes.append("give each stage its size")
    if problem.choices.noop_layers:
        fixes.append(f"pad with no-op layers to {layers + -layers % plan.pp}")
    return f"pp={plan.pp} does not divide {layers} layers; {', or '.join(fixes)}"


def stage_sizes_cover_layers(problem: Problem, plan: TrainPlan) -> str | None:
    sizes, layers = plan.stage_layers, problem.job.model.layers
    if not sizes or sum(sizes) == layers:
        return None
    change = f"add {layers - sum(sizes)}" if sum(sizes) < layers else f"drop {sum(sizes) - layers}"
    return (
        f"stage sizes {_listed(sizes)} sum to {sum(sizes)}, but the model has {layers} layers; "
        f"{change} so that they sum to {layers}"
    )


def stage_sizes_match_stages(problem: Problem, plan: TrainPlan) -> str | None:
    if not (sizes := plan.stage_layers):
        return None
    named = f"stage sizes {_listed(sizes)}"
    if plan.pp == 1:
        return f"{named} need a pipeline, but pp=1; remove them or raise pp"
    if len(sizes) != plan.pp:
        return f"{named} describe {len(sizes)} stages, but pp={plan.pp}; give one for each stage"
    if min(sizes) < 1:
        return f"{named} leave a stage without layers; give each at least 1"
    # Which splits its first and last stage can express is for such a trainer to say.
    if (plan.vpp > 1 or plan.noop_layers) and problem.choices.uneven_stages != "first_and_last":
        other = "no-op layers" if plan.noop_layers else f"{plan.vpp} virtual stages"
        return f"{named} cannot be combined with {other}; keep one of the two"
    return None


def noop_layers_are_in_range(problem: Problem, plan: TrainPlan) -> str | None:
    empty, layers = plan.noop_layers, _slots(problem, plan)
    if len(set(empty)) == len(empty) and all(0 <= index < layers for index in empty):
        return None
    return (
        f"no-op layers {_listed(empty)} repeat or lie outside the {layers} layers; "
        f"use distinct positions from 0 to {layers - 1}"
    )


def virtual_stages_divide_layers(problem: Problem, plan: TrainPlan) -> str | None:
    layers = _slots(problem, plan)
    if plan.vpp == 1 or plan.stage_layers or (plan.pp > 1 and layers % (plan.pp * plan.vpp) == 0):
        return None
    if plan.pp == 1:
        return f"{plan.vpp} virtual stages need a pipeline, but pp=1; remove them or raise pp"
    return (
        f"{plan.pp * plan.vpp} virtual stages (pp={plan.pp} * vpp={plan.vpp}) do not divide "
        f"{layers} layers, {layers / plan.pp:g} on each rank; "
        f"use vpp={one_of(divisors(layers // plan.pp), plan.vpp)}"
    )


def ulysses_divides_heads(problem: Problem, plan: TrainPlan) -> str | None:
    model, ranks = problem.job.model, plan.tp * plan.cp
    if plan.cp == 1 or plan.cp_algorithm != "ulysses":
        return None
    kv_heads = model.heads if model.latent_attention else model.kv_heads
    if model.heads % ranks:
        heads = f"{model.heads} attention heads"
    elif kv_heads % ranks and ranks % kv_heads:
        heads = f"{kv_heads} KV heads, nor is it a multiple of them"
    else:
        return None
    sizes = (
        cp
        for cp in divisors(model.heads // plan.tp)
        if kv_heads % (plan.tp * cp) == 0 or plan.tp * cp % kv_heads == 0
    )
    ring = ", or ring attention" if "ring" in problem.choices.cp_algorithms else ""
    return (
        f"under Ulysses, tp*cp = {plan.tp}*{plan.cp} = {ranks} does not divide {heads}; "
        f"use cp={one_of(sizes, plan.cp)}{ring}"
    )


def ep_divides_experts(problem: Problem, plan: TrainPlan) -> str | None:
    if not (experts := problem.job.model.experts):
        return None if plan.ep == 1 else f"ep={plan.ep}, but the model has no experts; use ep=1"
    if experts.count % plan.expert_shards == 0:
        return None
    name = f"tp*ep = {plan.tp}*{plan.ep} = " if plan.ep_spans_tp else "ep="
    sizes = one_of(divisors(experts.count), plan.expert_shards)
    return f"{name}{plan.expert_shards} does not divide {experts.count} experts; make it {sizes}"


def expert_groups_fill_devices(problem: Problem, plan: TrainPlan) -> str | None:
    """Experts are laid over the same devices afresh, so CP is no factor and EP may exceed DP."""
    devices, ranks = problem.job.devices, plan.etp * plan.expert_shards * plan.pp
    if not problem.job.model.experts or devices % ranks == 0:
        return None
    name, size = ("tp", plan.tp) if plan.ep_spans_tp else ("etp", plan.etp)
    return (
        f"{name}*ep*pp = {size}*{plan.ep}*{plan.pp} = {ranks} does not divide {devices} devices; "
        f"use ep={one_of(divisors(devices // (size * plan.pp)), plan.ep)}"
    )


def etp_divides_expert_width(problem: Problem, plan: TrainPlan) -> str | None:
    experts = problem.job.model.experts
    if not experts or experts.ffn % plan.etp == 0:
        return None
    return (
        f"expert tp={plan.etp} does not divide the expert width of {experts.ffn}; "
        f"use {one_of(divisors(experts.ffn), plan.etp)}"
    )


def experts_need_sp(problem: Problem, plan: TrainPlan) -> str | None:
    if not problem.job.model.experts or plan.tp == 1 or plan.sp:
        return None
    return f"a MoE model with tp={plan.tp} needs sequence parallelism; turn it on"


def dp_divides_mini_batch(problem: Problem, plan: TrainPlan) -> str | None:
    samples = problem.job.workload.mini_batch_samples
    if plan.dp == 0 or samples % plan.dp == 0:
        return None
    return (
        f"dp={plan.dp} does not divide the mini-batch of {samples} samples; raise tp, pp or cp "
        f"until dp is {one_of(divisors(gcd(samples, problem.job.devices)), plan.dp)}"
    )


def micro_batch_divides_share(problem: Problem, plan: TrainPlan) -> str | None:
    if plan.token_budget:
        return None
    samples = problem.job.workload.mini_batch_samples
    return _micro_batches(plan, "micro-batch", plan.micro_batch, samples)


def forward_micro_batch_divides_share(problem: Problem, plan: TrainPlan) -> str | None:
    workload = problem.job.workload
    if plan.forward_token_budget or not (workload.old_log_probs or workload.reference):
        return None
    return _micro_batches(plan, "forward micro-batch", plan.forward_micro_batch, workload.samples)


def trainer_has_the_settings(problem: Problem, plan: TrainPlan) -> str | None:
    choices = problem.choices
    if plan.vpp > 1 and not choices.virtual_stages:
        missing = f"virtual stages (vpp={plan.vpp}); use vpp=1"
    elif plan.stage_layers and choices.uneven_stages == "none":
        missing = f"stage sizes ({_listed(plan.stage_layers)}); use equal stages"
    elif plan.noop_layers and not choices.noop_layers:
        missing = f"no-op layers ({_listed(plan.noop_layers)}); remove them"
    elif plan.cp > 1 and plan.cp_algorithm not in choices.cp_algorithms:
        instead = " or ".join([*choices.cp_algorithms, "cp=1"])
        missing = f"{plan.cp_algorithm} attention (cp={plan.cp}); use {instead}"
    else:
        return None
    return f"the {problem.job.trainer} trainer has no {missing}"


LAYOUT_RULES: tuple[TrainRule, ...] = (
    degrees_fill_devices,
    tp_divides_heads,
    tp_divides_kv_heads,
    tp_divides_widths,
    pp_divides_layers,
    stage_sizes_cover_layers,
    stage_sizes_match_stages,
    noop_layers_are_in_range,
    virtual_stages_divide_layers,
    ulysses_divides_heads,
    ep_divides_experts,
    expert_groups_fill_devices,
    etp_divides_expert_width,
    experts_need_sp,
    trainer_has_the_settings,
)
"""These read neither batch sizes, recompute nor offload."""

UPDATE_RULES: tuple[TrainRule, ...] = (dp_divides_mini_batch, micro_batch_divides_share)
FORWARD_RULES: tuple[TrainRule, ...] = (forward_micro_batch_divides_share,)


def split_widths(problem: Problem) -> dict[str, int]:
    """Widths that TP cuts into equal parts, in training and in rollout."""
    model = problem.job.model
    widths = {} if problem.choices.pads_vocabulary else {"vocabulary": model.vocab}
    if not model.experts or model.experts.dense_layers:
        widths["FFN width"] = model.ffn
    if model.experts:
        widths["shared experts' width"] = model.experts.shared_ffn
    return widths


def working_tp_sizes(problem: Problem, suits_kv_heads: Callable[[Problem, int], bool]) -> str:
    common = gcd(problem.job.model.heads, problem.job.devices, *split_widths(problem).values())
    return one_of(tp for tp in divisors(common) if suits_kv_heads(problem, tp))


def _micro_batches(plan: TrainPlan, name: str, size: int, samples: int) -> str | None:
    if not divides(plan.dp, samples):
        return None
    share = samples // plan.dp
    group = plan.pp if plan.vpp > 1 else 1
    if share % (size * group) == 0:
        return None
    whose = f"the {share} samples of each replica ({samples} / dp={plan.dp})"
    if share % size:
        return f"{name} {size} does not divide {whose}; use {one_of(divisors(share), size)}"
    smaller = f"use {one_of(divisors(share // group), size)}, or " if share % group == 0 else ""
    return (
        f"{name} {size} cuts {whose} into {share // size}, but virtual stages need a multiple of "
        f"pp={plan.pp}; {smaller}set vpp=1"
    )


def _splits_kv_heads(problem: Problem, tp: int) -> bool:
    model = problem.job.model
    if model.latent_attention or model.kv_heads % tp == 0:
        return True
    return problem.choices.replicates_kv_heads and tp % model.kv_heads == 0


def _tp_sizes(problem: Problem) -> str:
    return working_tp_sizes(problem, _splits_kv_heads)


def _slots(problem: Problem, plan: TrainPlan) -> int:
    return problem.job.model.layers + len(plan.noop_layers)


def _listed(numbers: tuple[int, ...]) -> str:
    return ",".join(map(str, numbers))
