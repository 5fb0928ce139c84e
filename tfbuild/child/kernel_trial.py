"""Checks and times fast kernels. Each sits in front of its stock kernel, so one process can run both."""

from __future__ import annotations

import ctypes
import statistics
from collections.abc import Callable, Iterator
from typing import Any, Union

import numpy as np
import tensorflow as tf

from . import agreement, kernel_cases
from .kernel_cases import Case, Spec

Outcome = Union[list[Any], str]  # The outputs, or the error.
STOCK = -1
# Less than TensorFlow spends around any op. Counting it keeps a few dozen nanoseconds from deciding.
_DISPATCH_NANOSECONDS = 1000
_library: Any = None


def load(library: str, install: bool = True) -> None:
    """With `install` off, the library is only attached to, as the loader should have installed it."""
    global _library
    _library = ctypes.CDLL(library)
    _library.tfbuild_install.restype = _library.tfbuild_use.restype = ctypes.c_bool
    _library.tfbuild_fast_calls.restype = _library.tfbuild_nanoseconds.restype = ctypes.c_longlong
    if install and not _library.tfbuild_install():
        raise RuntimeError("TensorFlow's kernel registry is not laid out as expected")


def _name(spec: Spec) -> bytes:
    return f"{spec['op']}/{spec['type']}".encode()


def use(spec: Spec, candidate: int) -> bool:
    return bool(_library.tfbuild_use(_name(spec), candidate))


def fast_calls(spec: Spec) -> int:
    return int(_library.tfbuild_fast_calls(_name(spec)))


def _outcome(case: Case) -> Outcome:
    try:
        call = case.prepare()
        if case.has_variables:
            call(*case.tensors)  # A variable's first update only makes its buffer its own.
        return [np.asarray(output.numpy()) for output in call(*case.tensors)]
    except tf.errors.OpError as error:
        return f"{type(error).__name__}: {error.message}"


def _difference(case: Case, actual: Outcome, stock: Outcome) -> str | None:
    if isinstance(actual, str) or isinstance(stock, str):
        is_same = isinstance(actual, str) and isinstance(stock, str) and actual == stock
        return None if is_same else "another error than stock's"
    tolerance = "exact" if case.is_exact else case.spec["tolerance"]
    epsilons = case.spec["epsilons"]
    if tolerance == "reference":
        references = tf.nest.flatten(case.reference()) if case.reference else stock
        found = [agreement.error(*arrays, epsilons) for arrays in zip(actual, stock, references)]
    else:
        found = [agreement.difference(*arrays, tolerance, epsilons) for arrays in zip(actual, stock)]
    return next(filter(None, found), None)


class _Checks:
    """All that one kernel is held to, with what the stock kernel gives for it."""

    def __init__(self, spec: Spec) -> None:
        use(spec, STOCK)
        self._timed, others = kernel_cases.cases(spec)
        self._expected = [(case, _outcome(case)) for case in self._timed + others()]
        self._claims = [
            (name, case, holds, self._where(case, holds))
            for name in spec["properties"]
            for case, holds in kernel_cases.claims(spec, name)
        ]

    @staticmethod
    def _where(case: Case, holds: Callable[[Any], Any]) -> Any:
        outcome = _outcome(case)
        if isinstance(outcome, str):
            raise ValueError(f"A property's case fails, for {case}: {outcome}")
        with np.errstate(all="ignore"):
            return np.asarray(holds(outcome[0]), bool)

    def faults(self) -> Iterator[str]:
        """Yield what is wrong with the candidate in use."""
        for case, stock in self._expected:
            actual = _outcome(case)
            if found := _difference(case, actual, stock):
                yield f"{found}, for {case}"
            if case in self._timed and _difference(case.exactly(), _outcome(case), actual):
                yield f"another result on a second run, for {case}"
        for name, case, holds, for_stock in self._claims:
            lost = for_stock & ~self._where(case, holds)
            if lost.any():
                where = f"{int(lost.sum())} places, first at {int(np.argmax(lost))}"
                yield f"stock keeps the property '{name}' and this does not, in {where}, for {case}"


def check(spec: Spec, candidates: int) -> list[str | None]:
    """For each candidate, None if it agrees with stock on every case and keeps the properties that stock keeps."""
    checks = _Checks(spec)
    faults: list[str | None] = []
    for candidate in range(candidates):
        if not use(spec, candidate):
            faults.append("unavailable")
            continue
        fast_calls(spec)
        fault = next(checks.faults(), None)
        faults.append(fault or (None if fast_calls(spec) else "unavailable"))
    return faults


def gains(spec: Spec, candidates: list[int], rounds: int) -> list[list[float]]:
    """For each candidate, its speed over stock's at each size. The clock runs inside the kernel."""
    found: list[list[float]] = [[] for _ in candidates]
    order = [STOCK, *candidates]
    for case in kernel_cases.cases(spec)[0]:
        call = case.prepare()
        times: dict[int, list[int]] = {candidate: [] for candidate in order}
        for number in range(rounds + 1):
            for candidate in order[:: 1 if number % 2 else -1]:
                use(spec, candidate)
                call(*case.tensors)  # Brings its code into the caches.
                _library.tfbuild_nanoseconds(_name(spec))
                call(*case.tensors)
                times[candidate].append(_DISPATCH_NANOSECONDS + _library.tfbuild_nanoseconds(_name(spec)))
            # A slow op with a wide gap needs no more rounds.
            if number >= 3 and min(times[STOCK]) > max(1e6, 2 * max(min(times[c]) for c in candidates)):
                break
        for row, candidate in zip(found, candidates):
            row.append(
                statistics.median(stock / ours for stock, ours in zip(times[STOCK][1:], times[candidate][1:]))
            )
    return found
