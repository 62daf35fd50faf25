"""Describes a flow for snapshots, so that an upgrade can tell which changes the saved state survives."""

from collections.abc import Iterator

from engine._lowering.flow.demands import holders_of
from engine._spec import flow_steps as steps
from engine._spec.expressions import Expression
from engine._spec.flow_graph import FlowGraph
from engine._spec.options import describe, option_text

_OF_RESULTS = ("aggregates", "having", "rank")


def describe_flow(flow: FlowGraph, job_window: int | None) -> dict[str, str]:
    """Return the text of every option, as `describe` does for a job. Snapshots store it, so its form is fixed.

    `steps` has all the steps, and may change. Each that keeps state has an entry of its own too, which may not, except
    for the options that are listed apart. `job_window` is the position of the window that is read as a job, if any.
    """
    lines = (line.strip() for at, line in enumerate(flow.drawing().split("\n")) if at not in flow.logs)
    texts = {"steps": repr("; ".join(lines)), "logs": repr([log.name for log in flow.logs.values()])}
    for log in flow.logs.values():
        own = describe(log.job) | {"watermark_per": option_text(log.watermark_per)}
        texts |= {f"{log.name}.{option}": own[option] for option in steps.LOG_OPTION_NAMES}
    for at, name in flow.state_names.items():
        step, fixed = flow[at], flow[at].arguments()
        if isinstance(step, steps.Windows):
            # Only a job knows how to withdraw results of other aggregates, and how to change its allowed lateness.
            is_job, own = at == job_window, describe(step.stage)
            apart = _OF_RESULTS if is_job or step.stage.emit == "final" else ()
            texts |= {f"{name}.{option}": own[option] for option in (*apart, "allowed_lateness")}
            fixed = {
                each: text for each, text in fixed.items() if each not in (*apart, "allowed_lateness" if is_job else "")
            }
        inputs = (
            flow.state_names.get(each) or flow.logs[each].name for each in map(flow.last_with_state, flow.inputs(at))
        )
        parts = [f"{option}={text}" for option, text in fixed.items()]
        notes = "".join((*_definitions(flow, at), *_filters_of_changelog(flow, at)))
        texts[name] = repr(f"({', '.join(parts)}) of {' and '.join(inputs)}{notes}")
    return texts


def _definitions(flow: FlowGraph, at: int) -> Iterator[str]:
    """Yield how the columns that a step tells rows apart by are computed, since its state depends on their meaning."""
    step = flow[at]
    labels = [step.labels, step.right_key if isinstance(step, steps.JoinStep) else ()]
    for source, own in zip(flow.inputs(at), labels, strict=False):
        names = {holder for name in own for holder in holders_of(name)}
        for earlier in map(flow.__getitem__, reversed(flow.upstream(source))):
            computed = earlier.job.columns if isinstance(earlier, steps.Log) else {}
            for name, value in reversed(earlier.columns if isinstance(earlier, steps.Columns) else [*computed.items()]):
                if name in names and isinstance(value, Expression):
                    yield f", with {name} = {value.meaning}"
                    names.update(holder for each in value.columns or () for holder in holders_of(each))


def _filters_of_changelog(flow: FlowGraph, at: int) -> Iterator[str]:
    """Yield the steps that choose among a changelog's rows, since a withdrawal must pass them as its row did."""
    step = flow[at]
    if isinstance(step, steps.Windows) and step.stages[-1].emit == "changelog":
        later = [flow[each] for each in range(at + 1, len(flow)) if flow.last_with_state(each) == at]
        while later and not isinstance(later[-1], steps.Where | steps.Explode):
            later.pop()
        yield from (f", then {each}" for each in later if not isinstance(each, steps.Select))
