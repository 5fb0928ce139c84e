"""A comparison on the terminal: a short table and a conclusion, with details on request."""

import textwrap

from tfbuild.bench import conclusion, report
from tfbuild.bench.model import Comparison, Result
from tfbuild.cli import output

_WIDTH = 80
_STYLES = {"faster": "green", "slower": "red", "cannot_run": "red", "same": "", "inconclusive": "yellow"}


def show(comparison: Comparison, verbose: bool = False) -> None:
    by_candidate: dict[str, list[Result]] = {}
    for result in conclusion.headline_first(comparison.results):
        by_candidate.setdefault(result.candidate, []).append(result)
    _say(report.machine_line(comparison.machine), "dim")
    for candidate, results in by_candidate.items():
        output.line()
        _say(f"{candidate} against {results[0].baseline}", "bold")
        _show_table(results, with_cases=verbose or comparison.options.profile)
        for result in results:
            if result.case is None and result.ratio is None:
                _say(f"{result.workload} {result.mode}: {result.detail}.", "red")
        if verbose:
            _show_start_up(results)
        if comparison.options.profile:
            _show_profiles(results)
    output.line()
    for warning in comparison.warnings:
        _say(warning, "yellow")
    for candidate, results in by_candidate.items():
        who = f"{candidate}: " if len(by_candidate) > 1 else ""
        _say(who + conclusion.sentence(results), "bold")


def _say(content: str, style: str) -> None:
    output.paragraph(textwrap.fill(content, _WIDTH, break_long_words=False, break_on_hyphens=False), style)


def _show_table(results: list[Result], with_cases: bool) -> None:
    rows = [_row(result) for result in results if with_cases or result.case is None]
    output.table(rows, ["Workload", "Mode", "Speed", "Ratio", "95% range", "Verdict"], right=[2, 3])


def _row(result: Result) -> list[output.Cell]:
    verdict = (result.verdict.replace("_", " "), _STYLES.get(result.verdict, ""))
    if result.outputs_agree is False:
        verdict = ("DIFFERS", "bold red")
    return [
        f"  {result.case}" if result.case else result.workload,
        "" if result.case else result.mode,
        f"{report.speed(result.own.speed)} {result.unit}" if result.own.speed else "-",
        (report.ratio(result), "bold"),
        (report.interval(result), "dim"),
        verdict,
    ]


def _show_start_up(results: list[Result]) -> None:
    for result in results:
        if result.case or result.ratio is None:
            continue
        output.line()
        _say(f"{result.workload}, {result.mode}", "bold")
        rows = [
            [name, report.speed(figures.speed), *report.start_up(figures)]
            for name, figures in (("Baseline", result.stock), ("Candidate", result.own))
        ]
        head = ["", str(result.unit), "Device", "Import", "First step", "Peak memory"]
        output.table(rows, head, right=[1, 3, 4, 5])
        errors = {"outputs": result.error, "gradients": result.gradient_error}
        measured = "".join(
            f"; error in {name} {error:.0e}" for name, error in errors.items() if error is not None
        )
        _say(f"{result.rounds} rounds. Outputs {report.agreement(result)}{measured}.", "dim")


def _show_profiles(results: list[Result]) -> None:
    for result in results:
        if not (rows := report.profile_rows(result)):
            continue
        output.line()
        head = [f"Op in {result.case or result.workload}, {result.mode}", "Baseline, ms", "Candidate, ms"]
        output.table(((op, f"{stock:.2f}", f"{own:.2f}") for op, stock, own in rows), head, right=[1, 2])
        if result.own.kernel_share is not None:
            _say(report.kernel_share(result), "bold")
