"""This writes what `snug bench` measured as text for people."""

from collections.abc import Iterable, Iterator

from snugllm.cli.bench.session import Measured, TimedPhase
from snugllm.cli.report import wrapped

_LEAST_SHARE = 0.01


def speed_report(measured: Measured) -> str:
    plan = measured.plan
    workload = measured.workload
    machine = f"The {measured.device} {measured.roofline}."
    speeds = plan.speeds
    if speeds:
        machine += (
            f" It has {plan.gpu_experts} of each layer's experts. The CPU reads the rest at "
            f"{speeds.ram / 1e9:,.0f} GB/s, and the bus copies {speeds.bus / 1e9:,.0f}."
        )
    sections: list[Iterable[str]] = [
        [plan.name, wrapped(machine, "  ")],
        _phase(f"Prefill of {measured.prefill.tokens:,} tokens", measured.prefill),
        _phase(f"A decode step, at batch {workload.batch} from {workload.context:,} tokens", measured.decode),
    ]
    if measured.drafting:
        drafts, accepted, tokens_per_step = measured.drafting
        acceptance = (
            f"{accepted:,} of {drafts:,} drafts were accepted, which made {tokens_per_step:.2f} tokens a step. "
            "The time above is for each token, and its floor is that of a step without drafts. These prompts are "
            "random, and text is easier to draft."
        )
        sections.append(["Drafts", wrapped(acceptance, "  ")])
    return "\n\n".join("\n".join(section) for section in sections)


def _phase(title: str, phase: TimedPhase) -> Iterator[str]:
    def speed(name: str, seconds: float) -> str:
        return f"  {name:<10}{1000 * seconds:>12,.2f} ms{phase.tokens / seconds:>12,.1f} tokens/s"

    floor = phase.floor
    yield title
    yield speed("measured", phase.seconds) + f"   {floor.seconds / phase.seconds:.0%} of the floor"
    yield speed("floor", floor.seconds) + f"   bound by {floor.bound}"
    shares = {name: share for name, share in phase.shares.items() if share >= _LEAST_SHARE}
    if len(shares) < len(phase.shares):
        shares["the rest"] = 1 - sum(shares.values())
    for name, share in shares.items():
        yield f"  {share:>7.1%}  {name:.68}"
