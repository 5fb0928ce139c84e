"""A small network, trained for some hundred steps on handwritten digits, must reach stock's accuracy."""

import statistics

from benchmarks import models
from benchmarks.common import Targets

parser = models.parser(__doc__, rounds=None)
parser.add_argument("--steps", type=int, default=300, help="default: %(default)s")
parser.add_argument("--seeds", type=int, default=3, help="default: %(default)s")
arguments = parser.parse_args()

with Targets() as targets:
    sides = models.sides(arguments, ["scikit-learn"])
    print("| Seed | Stock's accuracy | Ours | Stock's mean loss | Ours |\n| --- | --- | --- | --- | --- |")
    runs = []
    with models.child_of(sides[0]) as on_stock, models.child_of(sides[1]) as on_ours:
        for seed in range(arguments.seeds):
            stock, ours = (
                child.call("digits.train", seed=seed, steps=arguments.steps) for child in (on_stock, on_ours)
            )
            cells = (
                f"{stock['accuracy']:.1%} | {ours['accuracy']:.1%} | {stock['loss']:.4f} | {ours['loss']:.4f}"
            )
            print(f"| {seed} | {cells} |", flush=True)
            runs.append((stock, ours))
    stock_accuracy, our_accuracy = (
        100 * statistics.fmean(run["accuracy"] for run in side) for side in zip(*runs, strict=True)
    )
    # Two sides that learned nothing would agree too, and so would two that both ran on stock's kernels.
    targets.check("stock's accuracy", stock_accuracy, "%", least=95)
    targets.check("time in our kernels", sum(ours["kernel_seconds"] for _, ours in runs), " s", least=0.1)
    targets.check("our accuracy below stock's", stock_accuracy - our_accuracy, " points", most=0.5)
