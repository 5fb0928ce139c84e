"""A comparison's outcome in words."""

from collections.abc import Sequence

from tfbuild.bench.compare import GRADIENT_TOLERANCE
from tfbuild.bench.model import HEADLINE, Result


def headline_first(results: Sequence[Result]) -> list[Result]:
    return sorted(results, key=lambda result: result.workload != HEADLINE)


def sentence(results: Sequence[Result]) -> str:
    """Sum up one candidate by its first workload. A gain is claimed only where its interval shows one."""
    wholes = [result for result in headline_first(results) if result.case is None]
    if wrong := [result.workload for result in wholes if result.outputs_agree is False]:
        return f"Do not use it: its results differ from the baseline's in {', '.join(dict.fromkeys(wrong))}."
    workload = wholes[0].workload
    name = "Inception v3" if workload == HEADLINE else workload
    timed = [result for result in wholes if result.workload == workload and result.ratio]
    if not timed:
        return f"{name} could not be compared."
    return f"{name} is {' and '.join(f'{_outcome(result)} in {result.mode}' for result in timed)}."


def _outcome(result: Result) -> str:
    phrases = {
        "faster": f"{result.ratio:.2f}x as fast",
        "slower": f"slower ({result.ratio:.2f}x)",
        "same": "just as fast",
    }
    return phrases.get(result.verdict, f"not clearly different ({result.ratio:.2f}x)")


def difference(result: Result) -> str:
    """Say what differs, for a result whose outputs do not agree."""
    outputs = f"the outputs differ from stock's by {result.error:.1e} of their size"
    if result.gradient_error and result.gradient_error > GRADIENT_TOLERANCE:
        return f"{outputs}, and the gradients by {result.gradient_error:.1e}"
    return outputs
