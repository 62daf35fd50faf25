"""For a join, the doctor examines each side as a log of its own, and then compares the two."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace

from engine._api.explain import Explanation
from engine._api.explain_join import Wait, explain_wait, wait_of
from engine._join.plan import JoinPlan
from engine._join.sides import JoinSide
from engine._lab.doctor.diagnosis import Diagnosis, diagnosis_of
from engine._lab.doctor.examination import Examination, examine
from engine._lab.doctor.findings import Finding, worst_first
from engine._lab.doctor.limits import Limits
from engine._plan.timing import UNSET
from engine._run.display import text_html
from engine._run.log_state import naming_log
from engine._run.resources import Resources
from engine._spec.joins import LEFT, RIGHT, SIDES, JoinOptions, job_of
from engine._spec.quantities import Instant


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class JoinDiagnosis:
    """This class holds the diagnoses of a join's two logs. `str` gives what `floodmark join --doctor` prints."""

    left: Diagnosis
    right: Diagnosis
    explanation: Explanation
    """The explanation's `side` holds the output back when the logs end, or is what a left row at `why` waits for."""

    @property
    def findings(self) -> list[Finding]:
        """Return both sides' findings, worst first. Each message names the side whose options its fix is for."""
        sides = zip(SIDES, (self.left, self.right), strict=True)
        return worst_first(
            [
                replace(each, message=f"On the {name} side: {each.message}")
                for name, side in sides
                for each in side.findings
            ]
        )

    def __str__(self) -> str:
        return f"{self.explanation}\n\nThe left side\n\n{self.left}\n\nThe right side\n\n{self.right}"

    def __repr__(self) -> str:
        return f"<JoinDiagnosis: {', '.join(each.code for each in self.findings) or 'no findings'}>"

    def _repr_html_(self) -> str:
        return text_html(str(self))


def diagnose_join(
    join: JoinOptions, sources: Sequence[object], resources: Resources, limits: Limits, why: Instant | None
) -> JoinDiagnosis:
    seen, diagnoses = list[Examination](), list[Diagnosis]()
    with ExitStack() as stack:
        for side, (options, source) in enumerate(zip((join.left, join.right), sources, strict=True)):
            job = job_of(options).replace(keep=None)
            with naming_log(side, SIDES[side]):
                seen.append(stack.enter_context(closing(examine(job, source, resources, limits, None, by_row=True))))
            diagnoses.append(diagnosis_of(job, seen[side], limits))
        explanation = _explanation(join, seen, why)
    left, right = (replace(each, explanation=explanation) for each in diagnoses)
    return JoinDiagnosis(left=left, right=right, explanation=explanation)


def _explanation(join: JoinOptions, seen: Sequence[Examination], why: Instant | None) -> Explanation:
    for name, each in zip(SIDES, seen, strict=True):
        if each.highest == UNSET:
            return Explanation(message=f"The {name} side holds the output back: it has no usable row.", side=name)
    bare = join.replace(left=join.left.replace(keep=[]), right=join.right.replace(keep=[]), condition=None, then=None)
    plan = JoinPlan(bare, [JoinSide(bare, side, each.plan) for side, each in enumerate(seen)])
    left, right = (
        plan.in_ticks(side, UNSET if each.shadowed else each.time.watermark) for side, each in enumerate(seen)
    )
    wait: Wait
    if why is not None:
        wait = wait_of(plan, LEFT, plan.timing.instant(why))
    else:
        ahead = LEFT if right <= left else RIGHT
        wait = wait_of(plan, ahead, plan.in_ticks(ahead, seen[ahead].highest))
    return explain_wait(plan, [each.log for each in seen], (left, right), wait)
