"""A drafter that is `optional` stays in a plan only if the model loses nothing that matters by it."""

from dataclasses import replace

from snugllm.planner.plan import Plan
from snugllm.planner.search import USEFUL_CONTEXT
from snugllm.spec.options import Options


def has_optional_drafter(plan: Plan, options: Options) -> bool:
    return bool(plan.model.drafter and options.speculation and options.speculation.optional)


def objection(drafted: Plan, plain: Plan) -> str | None:
    """Return what speaks against the plan with a drafter, given the plan without."""
    if not drafted.fits:
        return "It does not fit beside the model."
    if drafted.placement.offload and not plain.placement.offload:
        return "It would push experts out of the GPU's memory."
    context = drafted.limits.max_model_len
    if context < min(plain.limits.max_model_len, USEFUL_CONTEXT):
        return f"It would shorten the context to {context:,} tokens."
    return None


def left_out(reason: str) -> str:
    return f"Snug runs without the drafter, which changes no answer. {reason}"


def noting_left_out(plain: Plan, reason: str) -> Plan:
    return replace(plain, warnings=(*plain.warnings, left_out(reason)))
