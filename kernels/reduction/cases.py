"""The inputs on which reductions and softmax are timed and checked."""

from __future__ import annotations

from typing import Any

import numpy as np
from tfbuild_child.kernel_cases import LARGE, SHAPES, SMALL, Case, Cases, Inputs


def _rows(inputs: Inputs) -> Cases:
    def others() -> list[Case]:
        masked = inputs.values((9, 40)) - 1e9 * (inputs.values((9, 40)) > 2).astype(inputs.dtype)
        shapes = [*SHAPES, (70, 3), (3000, 10), (3, 0), (2, 40000), (40000, 3)]
        return [inputs.case(x) for x in [*map(inputs.values, shapes), *inputs.spoiled((5, 48)), masked]]

    return [inputs.case(inputs.values(shape)) for shape in (SMALL, LARGE, (4096, 10))], others


def _reduce(inputs: Inputs) -> Cases:
    def others() -> list[Case]:
        axes: list[Any] = [
            0,
            -1,
            [1],
            [0, 1],
            [1, 2],
            [0, 2],
            [0, 1, 2],
            np.array([], np.int32),
            [3],
            [1, 1],
            np.array([1], np.int64),
        ]
        shapes = [(3, 37, 21), (2, 300, 3), (4, 1, 50), (0, 3, 4), (3, 0, 4), (30, 70, 65)]
        cases = [
            inputs.case(inputs.values(s), axis, keep_dims=keep)
            for s in shapes
            for axis in axes
            for keep in (False, True)
        ]
        return cases + [inputs.case(x, axis) for x in inputs.spoiled((40, 48)) for axis in (0, 1)]

    return [inputs.case(inputs.values(shape), axis) for shape in (SMALL, LARGE) for axis in (0, 1)], others


FAMILIES = {"softmax": _rows, "bias_gradient": _rows, "reduce": _reduce}
