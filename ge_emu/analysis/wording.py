"""The sentences of a verdict. Causes and remedies become text here, and nowhere else."""

import math
from typing import TYPE_CHECKING, assert_never

from ge_emu.analysis import causes
from ge_emu.analysis.causes import Void, Workflow
from ge_emu.analysis.layers.quantized import Int8Study
from ge_emu.analysis.layers.rows import RangeEvent, Remedy
from ge_emu.analysis.verdict.checks import Check, tightest, usage_of
from ge_emu.analysis.verdict.order import ROWS
from ge_emu.base.errors import counted, listing
from ge_emu.base.findings import departing, refusal

if TYPE_CHECKING:
    from ge_emu.analysis.result import Comparison

OTHER_INPUTS = "Give inputs for which the source model has a result."
MADE_UP = "The input is made up, of random numbers: real data can give another verdict."
_WEIGHTS_UNMEASURED = (
    "The error of rounding the weights to INT8 was not measured: "
    "give the float model as --reference."
)
_NO_FP32 = "this chip cannot run that op in fp32"


def number(value: object) -> str:
    """A metric's value as text, with four digits of a float."""
    if value is None:
        return "none"
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def task_metrics(comparison: "Comparison") -> str:
    """The task's metrics on one line."""
    return ", ".join(f"{name} {number(value)}" for name, value in (comparison.task or {}).items())


def as_sentence(clause: str) -> str:
    """A clause as a sentence of its own."""
    return f"{clause[:1].upper()}{clause[1:]}."


def advice(remedy: Remedy, workflow: Workflow) -> str:
    """The clause that tells a remedy. It never names the workflow that has just been run."""
    is_deploy_model = workflow in (Workflow.CALIBRATE, Workflow.QUANTIZE)
    fix = "run `ge-emu fix` on the float model" if is_deploy_model else "run `ge-emu fix`"
    match remedy:
        case Remedy.KEEP_IN_FP32 if workflow is Workflow.FIX:
            return "no fix applies"
        case Remedy.KEEP_IN_FP32 if workflow is Workflow.COMPARE:
            return f"{fix} to mend it, or `ge-emu tune` to find the nodes to keep in fp32"
        case Remedy.KEEP_IN_FP32:
            return f"{fix} to mend it"
        case Remedy.RESCALE if workflow is Workflow.FIX:
            return _NO_FP32
        case Remedy.RESCALE:
            return f"{_NO_FP32}, so {fix} to rescale its values"
        case Remedy.WIDEN_SOURCE:
            return (
                "the source model is that narrow there, which keep_dtype cannot change, so export "
                "it in fp32, or use force_fp32 or customize_dtypes"
            )
        case Remedy.MEND_SOURCE:
            return "the source model overflows there in fp32 too, so the model is at fault"
        case Remedy.HIGH_PRECISION:
            return (
                "its kernel takes a shortcut in any dtype, so give that op type the mode "
                "high_precision, in a file for --op_precision_mode"
            )
        case Remedy.HALF_EXP:
            return (
                "this chip has exp and log in fp16 alone, which keep_dtype cannot change. If the "
                "error may be acceptable, judge it with --task or --threshold"
            )
        case Remedy.NONE:
            return (
                "keep_dtype cannot put more of that in fp32 on this chip. If the error may be "
                "acceptable, judge it with --task or --threshold"
            )
        case _:
            assert_never(remedy)


def nothing_compared(cause: causes.NothingCompared) -> str:
    reasons = {
        Void.TASK: f": the task {cause.name} finds nothing on either side",
        Void.ALL_OUTPUTS: ": the source model's outputs are empty, or not finite",
        Void.OUTPUT: f" in {cause.name!r}: the source gives no finite number",
        Void.METRIC: f" for {cause.name}: these inputs give no such figure",
    }
    return f"nothing was compared{reasons[cause.where]}"


def ambiguity(cause: causes.AmbiguousReading) -> str:
    ways = "; ".join(
        f"with {option} ({text}) it {'passes' if cause.verdicts[option] else 'fails'}"
        for option, text in cause.readings.items()
    )
    return (
        f"the verdict depends on how the outputs are read: {ways}. "
        "Give the right one as --task-option"
    )


def _reordering(cause: causes.Reordered) -> str:
    kinds = sorted(set(cause.kinds.values()), reverse=True)
    names = listing(list(map(repr, cause.kinds)), 4)
    clause = f"the {' and '.join(kinds)} of {names} are nearly all the same, but in another order"
    if cause.has_task:
        return clause
    task = "detect" if ROWS in kinds else "classify --task-option values=ranking"
    return f"{clause}. If the order does not matter, judge it with `--task {task}`"


def _colour_loss(error: float, workflow: Workflow) -> str:
    flags = "--mean, --std, --channels and --pixel-max"
    instead = "Feed it RGB888_U8"
    anyway = f"leave out {flags}"
    if workflow is Workflow.FIX:
        instead = "Feed it RGB, with --aipp rgb"
        anyway = f"give its file as --insert-op-conf, without --aipp, {flags}"
    return (
        f"YUV420 has one colour for each 2 x 2 pixels, which changes the model's input by "
        f"{error:.2g}. AIPP's configuration is right. {instead}, or if your pictures will come as "
        f"YUV420 anyway, {anyway}, so that the reference is fed the same"
    )


def _quantization_loss(study: Int8Study, workflow: Workflow) -> str:
    text = (
        f"quantisation gives a relative error of {study.quantization_error:.2g}, where fp16 "
        f"alone gives {study.chip_error:.2g}"
    )
    if study.layers:
        layer = study.worst[0]
        text += (
            f". {layer.op_type} {layer.node!r} adds the most ({layer.error:.2g}), and "
            f"{layer.clipped:.2%} of its input is clipped"
        )
    if workflow is Workflow.CALIBRATE:
        return f"{text}: leave out --no-fallback, so that the most harmful layers stay in float"
    if workflow is Workflow.QUANTIZE:
        return f"{text}: give more inputs, so that calibration and the search see ones like this"
    return f"{text}: run `ge-emu quantize` on the float model, with real inputs and your task"


def _out_of_range(event: RangeEvent, workflow: Workflow) -> str:
    return f"{event}: {advice(event.remedy, workflow)}"


def because(cause: causes.Cause, workflow: Workflow) -> str:
    """The clause that follows "because": the cause, and what to do about it."""
    match cause:
        case causes.NothingCompared():
            return nothing_compared(cause)
        case causes.AmbiguousReading():
            return ambiguity(cause)
        case causes.Reordered():
            return _reordering(cause)
        case causes.WrongPreprocessing(error):
            return (
                "AIPP does not do the preprocessing that was given: what it feeds the model has a "
                f"relative error of {error:.2g}. Check its channels, mean and factors"
            )
        case causes.ColourLoss(error):
            return _colour_loss(error, workflow)
        case causes.Departures(findings, None):
            return departing(findings)
        case causes.Departures(findings, overflow):
            return f"{departing(findings)}. Besides, {overflow}"
        case causes.QuantizationLoss(study):
            return _quantization_loss(study, workflow)
        case causes.SourceOverflow(event) | causes.OutOfRange(event):
            return _out_of_range(event, workflow)
        case causes.ChangedLength(node, op_type, remedy):
            return (
                f"rounding changes the result of {op_type} {node!r}, which decides a shape: "
                f"{advice(remedy, workflow)}"
            )
        case causes.Drift(step):
            text = f"its error builds up in the state: alone, frame {step} would be good"
            if workflow is Workflow.COMPARE:
                text += ". Run `ge-emu tune` to find the nodes to keep in fp32"
            return text
        case causes.FaultyCompanions(files):
            return (
                f"of {listing(files)}: the tokens are much better with that in fp32. Run `ge-emu "
                "fix` on it. To judge one model at a time, give --task-option alone=true"
            )
    raise AssertionError(f"{cause} has a sentence of its own")


def _rounding(opening: str, cause: causes.Rounding, workflow: Workflow) -> str:
    if suspect := cause.suspect:
        opening += (
            f", and {suspect.source_op_type} {suspect.node!r} adds the most error "
            f"({suspect.isolated_error:.2g} on exact inputs)"
        )
    if cause.departure:
        return f"{opening}, because {cause.departure.message}."
    if cause.remedy is None:
        return f"{opening}."
    return f"{opening}: {advice(cause.remedy, workflow)}."


def _why_not_accurate(comparison: "Comparison") -> str:
    cause = comparison.cause or causes.NotStudied()
    opening = f"The model fails on {comparison.soc}"
    if isinstance(cause, causes.Rounding | causes.NotStudied):
        if comparison.failure:
            opening += f" ({comparison.failure})"
        if isinstance(cause, causes.NotStudied):
            return f"{opening}: compare its layers to see why."
        return _rounding(opening, cause, comparison.workflow)
    reason = because(cause, comparison.workflow)
    if isinstance(cause, causes.NothingCompared):
        return f"{opening}, because {reason}. {OTHER_INPUTS}"
    if isinstance(cause, causes.AmbiguousReading):
        return f"The model does not pass on {comparison.soc}, because {reason}."
    if isinstance(cause, causes.OutOfRange | causes.FaultyCompanions):
        return f"{opening} because {reason}."
    if isinstance(cause, causes.IN_ANY_PRECISION):
        return f"{opening}, in any precision, because {reason}."
    return f"{opening}, because {reason}."


def _margin_left(checks: list[Check]) -> str:
    usage = usage_of(checks)
    return (
        f"{math.floor(100 * (1 - usage))}% of the margin is left"
        if usage
        else "All of the margin is left"
    )


def margin(checks: list[Check]) -> str:
    """The sentence on checks that pass: how much the tightest leaves, and which that is."""
    check = tightest(checks)
    if check is None or not check.usage:
        return f"{_margin_left(checks)}."
    return f"{_margin_left(checks)}: {check}."


def shortfall(comparison: "Comparison") -> str:
    """The sentence on checks that fail: what the worst one measured."""
    if comparison.changed_shapes:
        change = comparison.changed_shapes[0]
        return (
            f"No margin is left: {change.subject} has the shape {list(change.on_chip)} on the "
            f"chip, and {list(change.in_reference)} in the reference."
        )
    check = tightest(comparison.checks)
    if comparison.failure or check is None:
        return "No margin is left."
    step = (comparison.task or {}).get("first_different_token")
    if step is None:
        return f"No margin is left: {check}."
    return f"No margin is left: {check}, and the first token that differs is token {step}."


def _passing(comparison: "Comparison") -> str:
    sentence = f"The model passes on {comparison.soc}: over {counted(comparison.samples, 'input')}"
    if check := tightest(comparison.checks):
        sentence += f", {check}"
    if harmful := next((event for event in comparison.overflows if event.harmful), None):
        remedy = advice(harmful.remedy, comparison.workflow)
        sentence += f", but {harmful}, which moves the outputs: {remedy}"
    return f"{sentence}."


def _outcome(comparison: "Comparison", is_blocked: bool) -> list[str]:
    """The verdict's first sentences: whether the model passes, and why."""
    if not comparison.accurate and comparison.om and comparison.om.first_difference:
        return [f"{comparison.om.file} fails on {comparison.soc}.", shortfall(comparison)]
    if not comparison.accurate:
        sentences = [_why_not_accurate(comparison)]
        if not isinstance(comparison.cause, causes.NothingCompared):
            sentences.append(shortfall(comparison))
        if is_blocked:
            sentences.append(f"Besides, {refusal(comparison.findings)}.")
        return sentences
    if is_blocked:
        opening = f"The model fails on {comparison.soc}, though its outputs are good"
        return [f"{opening}, because {refusal(comparison.findings)}.", margin(comparison.checks)]
    if comparison.dump and comparison.dump.first_difference:
        return ["The model's outputs are good here, but it fails on the card."]
    return [_passing(comparison), f"{_margin_left(comparison.checks)}."]


def verdict(comparison: "Comparison", with_blockers: bool = True) -> str:
    """A comparison's verdict. Without blockers, it speaks of the outputs alone."""
    cause = comparison.cause
    sentences = _outcome(comparison, is_blocked=with_blockers and not comparison.findings.passed)
    if comparison.reading and not isinstance(cause, causes.AmbiguousReading):
        sentences.append(f"The task read {comparison.reading}.")
    if comparison.lacks_float_model:
        sentences.append(_WEIGHTS_UNMEASURED)
    if comparison.dump:
        sentences.append(comparison.dump.verdict)
    if comparison.om:
        sentences.append(comparison.om.verdict)
    if comparison.not_finite and not isinstance(cause, causes.SourceOverflow):
        name = comparison.not_finite[0]
        sentences.append(f"The source model is at fault for Inf or NaN of its own in {name!r}.")
    if comparison.made_up:
        sentences.append(MADE_UP)
    return " ".join(sentences)
