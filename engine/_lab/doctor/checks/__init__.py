"""The checks turn evidence into findings. A fault that spoils the evidence for another suppresses that one."""

from engine._lab.doctor.checks import clocks, loss, order, stalls, state, times
from engine._lab.doctor.evidence import Evidence
from engine._lab.doctor.findings import Finding, worst_first


def findings_of(evidence: Evidence) -> list[Finding]:
    found = [*times.missing_unit(evidence), *times.rejected(evidence)]
    if not evidence.rows:
        return worst_first(found)
    found += state.hot_key(evidence)
    meaningless = [*times.wrong_unit(evidence)] or [*times.frozen(evidence)] or [*times.wrong_arrival_unit(evidence)]
    if meaningless:
        return worst_first(found + meaningless)
    found += times.frozen_arrival(evidence)
    implausible = [*times.mixed_units(evidence), *times.placeholders(evidence)]
    zoned = [*clocks.zone_offset(evidence)]
    ran_ahead: list[Finding] = []
    if not times.some_too_large(evidence):
        ran_ahead += clocks.outliers(evidence) if zoned or not evidence.has_arrivals else clocks.early_rows(evidence)
    disordered = [*order.files_overlap(evidence)] or [*order.out_of_order(evidence)]
    causes = [*implausible, *disordered, *ran_ahead]
    if not disordered:
        zone_ahead = any(each.severity == "error" and not each.options for each in zoned)
        found += stalls.held_back(evidence, bool(ran_ahead or zone_ahead or times.some_too_large(evidence)))
    found += [*causes, *zoned, *loss.late_share(evidence, causes), *state.state_growth(evidence)]
    return worst_first(found)
