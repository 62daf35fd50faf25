"""Turns evidence into findings. A fault that spoils the evidence for another keeps that one from being reported."""

from engine._doctor.checks import clocks, loss, order, stalls, state, times
from engine._doctor.evidence import Evidence
from engine._doctor.findings import Finding, worst_first


def findings_of(evidence: Evidence) -> list[Finding]:
    found = [*times.missing_unit(evidence), *times.rejected(evidence)]
    if not evidence.rows:
        return worst_first(found)
    found += state.hot_key(evidence)
    meaningless = [*times.wrong_unit(evidence)] or [*times.frozen(evidence)]
    if meaningless:
        return worst_first(found + meaningless)
    unbelievable = [*times.mixed_units(evidence), *times.placeholders(evidence)]
    zoned = [*clocks.zone_offset(evidence)]
    thrown = [] if zoned or times.some_too_large(evidence) else [*clocks.early_rows(evidence)]
    if not times.some_too_large(evidence) and (evidence.job.arrival is None or zoned):
        thrown += clocks.strays(evidence)
    clock_is_thrown = bool(thrown or times.some_too_large(evidence))
    disordered = [*order.files_overlap(evidence)] or [*order.out_of_order(evidence, clock_is_thrown)]
    causes = [*unbelievable, *disordered, *thrown]
    if not disordered:
        found += stalls.holdups(evidence, clock_is_thrown)
    found += [*causes, *zoned, *loss.late_share(evidence, causes), *state.state_growth(evidence)]
    return worst_first(found)
