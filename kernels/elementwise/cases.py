"""The inputs on which the element-wise kernels are timed and checked."""

from __future__ import annotations

import numpy as np
import tensorflow as tf
from tfbuild_child.kernel_cases import LARGE, SHAPES, SMALL, Case, Cases, Inputs, Shape

_BROADCASTS: list[tuple[Shape, Shape]] = [
    ((37, 50), ()), ((), (37, 50)), ((37, 50), (50,)), ((50,), (37, 50)), ((37, 50), (37, 1)), ((37, 1), (1, 50)),
    ((5, 41, 3), (3,)), ((300, 300, 3), (3,)), ((4, 9, 33), (4, 1, 33)), ((2, 1, 4, 1), (1, 3, 1, 20)), ((0, 4), (4,)),
    ((1, 1), (1,)), ((3, 4), (5,)), ((2, 20), (3, 20)),
]  # fmt: skip


def _unary(inputs: Inputs) -> Cases:
    attributes = (
        {"DstT": tf.as_dtype(inputs.spec["type"].split(">")[1])} if inputs.spec["family"] == "cast" else {}
    )

    def others() -> list[Case]:
        wide = np.geomspace(1e-6, 60, 2048) * np.resize([1, -1], 2048)
        edges = [inputs.special(), wide.astype(inputs.dtype)] if inputs.dtype.kind not in "iu" else []
        return [inputs.case(x, **attributes) for x in [*map(inputs.values, SHAPES), *edges]]

    return [inputs.case(inputs.values(shape), **attributes) for shape in (SMALL, LARGE)], others


def _chain(inputs: Inputs) -> Cases:
    def others() -> list[Case]:
        links = ("Neg", "Abs", "Square", "Sqrt", "Rsqrt", "Reciprocal", "Exp", "Log", "Floor")
        chains = [*([link] for link in links), ["Square", "Neg", "Exp"], ["Abs", "Log"], ["Neg"] * 9]
        return [case.with_attributes(op_names=chain) for case in _unary(inputs)[1]() for chain in chains]

    return [inputs.case(inputs.values(shape), op_names=["Neg", "Exp"]) for shape in (SMALL, LARGE)], others


def _binary(inputs: Inputs) -> Cases:
    def pair(left: Shape, right: Shape) -> Case:
        return inputs.case(inputs.values(left), inputs.values(right, "real"))

    def others() -> list[Case]:
        left, right = np.meshgrid(inputs.special(), inputs.special())
        constants = [
            inputs.case(inputs.special(), np.array(power, inputs.dtype)) for power in (2, 3, 0.5, -1)
        ]
        return [
            *(pair(s, s) for s in SHAPES),
            *(pair(*shapes) for shapes in _BROADCASTS),
            inputs.case(left, right),
            *constants,
        ]

    shapes = [(SMALL, SMALL), (LARGE, LARGE)] + [(SMALL, SMALL[1:]), ((4096, 128), (128,))] * (
        inputs.spec["family"] == "binary"
    )
    return [pair(*both) for both in shapes], others


def _add_n(inputs: Inputs) -> Cases:
    def terms(shape: Shape, count: int) -> Case:
        return inputs.case([inputs.values(shape) for _ in range(count)])

    def others() -> list[Case]:
        odd = [
            inputs.case([inputs.values((3,)), inputs.values((4,))]),
            *(inputs.case([x, x[::-1]]) for x in inputs.spoiled((40,))),
        ]
        return [terms(shape, count) for shape in SHAPES for count in (1, 2, 5)] + odd

    return [terms(SMALL, 3), terms(LARGE, 3)], others


def _bias_add(inputs: Inputs) -> Cases:
    def others() -> list[Case]:
        cases = [inputs.case(inputs.values(left), inputs.values(right)) for left, right in _BROADCASTS]
        cases.append(inputs.case(inputs.values((2, 20, 3, 20)), inputs.values((20,)), data_format="NCHW"))
        return [*cases, inputs.case(np.tile(inputs.special()[:, None], 64), inputs.special())]

    return [
        inputs.case(inputs.values(shape), inputs.values(shape[1:])) for shape in (SMALL, (4096, 128))
    ], others


FAMILIES = {
    "unary": _unary,
    "cast": _unary,
    "chain": _chain,
    "binary": _binary,
    "gradient": _binary,
    "add_n": _add_n,
    "bias_add": _bias_add,
}
