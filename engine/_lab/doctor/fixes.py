"""Rewrites each finding's fix once the prescription is known, so that no fix contradicts another."""

from dataclasses import replace

from engine._lab.doctor.findings import Finding, advice_of, with_fix, worst_first
from engine._lab.doctor.prescription import Prescription


def as_prescribed(findings: list[Finding], prescription: Prescription, *, flags: bool) -> list[Finding]:
    """Return the findings of the job as it was given. With `flags`, their fixes are spelled as flags too."""
    return worst_first([_as_prescribed(each, prescription, flags) for each in findings])


def uncovered(findings: list[Finding], prescription: Prescription, *, flags: bool) -> list[Finding]:
    """Return the findings that the prescription cures, and that showed only under its earlier fixes."""
    steps = {step.code: step for step in reversed(prescription.steps)}
    hidden = [step for code, step in steps.items() if all(each.code != code for each in findings)]
    return as_prescribed(hidden, prescription, flags=flags)


def remaining(findings: list[Finding], prescription: Prescription) -> list[Finding]:
    """Return the errors that the job has under the prescription, each with the reason as its fix."""
    if prescription.left is None:
        return [each for each in findings if each.severity == "error" and not each.options]
    left = (_refused(each, prescription, flags=False) for each in prescription.left)
    return [each for each in left if each.severity == "error"]


def _as_prescribed(finding: Finding, prescription: Prescription, flags: bool) -> Finding:
    options, left = prescription.options, prescription.left
    steps = [step for step in prescription.steps if step.code == finding.code]
    steps = [step for step in steps if step.options.keys() & finding.options.keys()] or steps
    is_left = left is not None and any(each.code == finding.code for each in left)
    if finding.code == "late-share" and options and not is_left:
        # Every option has a part in the loss, so only all of them together keep the promise.
        return with_fix(finding, options, advice_of(steps[-1] if steps else finding), flags=flags)
    if steps and finding.options:
        own = {name: options[name] for step in steps for name in step.options}
        return with_fix(finding, own, advice_of(steps[-1]), flags=flags)
    if left is None:
        if options.keys() & finding.options.keys():
            return with_fix(finding, {}, "Apply the prescription first, and then look again.", flags=flags)
        return with_fix(finding, finding.options, advice_of(finding), flags=flags)
    if is_left or not finding.options:
        return _refused(finding, prescription, flags=flags)
    return with_fix(finding, options, "The prescription needs nothing more for this.", flags=flags)


def _refused(finding: Finding, prescription: Prescription, *, flags: bool) -> Finding:
    if not finding.options:
        return finding
    refusal = prescription.refusals.get(finding.code)
    if refusal is None:
        return with_fix(finding, {}, "No option that the doctor tried cures it.", flags=flags)
    if refusal.may_be_chosen:
        advice = f"{advice_of(finding)} That is not in the prescription. {refusal.reason}".lstrip()
        return with_fix(finding, finding.options, advice, flags=flags)
    refused = with_fix(finding, {}, f"No option helps. {refusal.reason}", flags=flags)
    return replace(refused, severity="warning") if refusal.is_best_left else refused
