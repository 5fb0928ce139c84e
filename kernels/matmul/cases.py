"""The inputs on which matrix products are timed and checked."""

from __future__ import annotations

import numpy as np
from tfbuild_child.kernel_cases import Case, Cases, Inputs


def _matmul(inputs: Inputs) -> Cases:
    def product(m: int, k: int, n: int, a: bool = False, b: bool = False) -> Case:
        return inputs.case(
            inputs.values((k, m) if a else (m, k)),
            inputs.values((n, k) if b else (k, n)),
            transpose_a=a,
            transpose_b=b,
        )

    def others() -> list[Case]:
        sizes = [
            (1, 1, 1),
            (3, 5, 7),
            (1, 40, 33),
            (33, 40, 1),
            (37, 1, 50),
            (0, 3, 4),
            (3, 0, 4),
            (131, 150, 203),
            (999, 9, 203),
            (11, 300, 270),
            (50, 999, 60),
            (45, 300, 16),
            (45, 300, 8),
        ]
        cases = [product(*size, a, b) for size in sizes for a in (False, True) for b in (False, True)]
        cases += [inputs.case(x, inputs.values((20, 9))) for x in inputs.spoiled((11, 20))]
        return [
            *cases,
            inputs.case(inputs.values((3, 4)), inputs.values((5, 6))),
            inputs.case(inputs.values((3,)), inputs.values((3, 2))),
        ]

    wide = [product(2048, 64, 64), product(64, 2048, 64, a=True), product(384, 384, 384)]
    narrow = [
        product(2048, 3, 256),
        product(2048, 512, 16),
        product(2048, 16, 512, b=True),
        product(512, 2048, 16, a=True),
    ]
    return [product(16, 64, 32), *(wide if inputs.dtype == np.float64 else narrow)], others


FAMILIES = {"matmul": _matmul}
