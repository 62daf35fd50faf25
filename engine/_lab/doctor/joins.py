"""For a join, the doctor examines each side as a log of its own, and then compares the two."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from engine._api.explain import Explanation
from engine._api.explain_join import Wait, explain_wait, wait_of
from engine._join.plan import JoinPlan
from engine._join.sides import JoinSide
from engine._lab.doctor.diagnosis import ByLog, Diagnosis
from engine._lab.doctor.examination import Examination
from engine._plan.timing import UNSET
from engine._spec.joins import LEFT, RIGHT, SIDES, JoinOptions
from engine._spec.quantities import Instant


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class JoinDiagnosis(ByLog):
    """This class holds the diagnoses of a join's two logs. `str` gives what `floodmark join --doctor` prints."""

    left: Diagnosis
    """This is the diagnosis of the left side."""
    right: Diagnosis
    """This is the diagnosis of the right side."""
    explanation: Explanation
    """This says which side holds the output back when the logs end, or which one a left row at `why` waits for."""

    @property
    def logs(self) -> Mapping[str, Diagnosis]:
        """These are the two diagnoses, under the names "left" and "right"."""
        return dict(zip(SIDES, (self.left, self.right), strict=True))

    def __str__(self) -> str:
        return f"{self.explanation}\n\n{super().__str__()}"


def explain_join(join: JoinOptions, seen: Sequence[Examination], why: Instant | None) -> Explanation:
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
