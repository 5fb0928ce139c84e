"""Keras's Inception v3 against stock: inference at batch 8 and 1, training at batch 8, and peak memory."""

from benchmarks import models
from benchmarks.common import Targets
from tfbuild.bench.model import HEADLINE

LEAST = {(8, "inference"): 2.0, (8, "training"): 1.8, (1, "inference"): 1.5}

parser = models.parser(__doc__)
parser.add_argument("--mode", choices=("inference", "training"), help="default: both")
arguments = parser.parse_args()

with Targets() as targets:
    sides = models.sides(arguments)
    models.print_head()
    runs = {8: arguments.mode} if arguments.mode == "training" else {8: arguments.mode, 1: "inference"}
    results = {}
    for batch, mode in runs.items():
        title = f"{HEADLINE}, batch {batch}"
        for result in models.measure(HEADLINE, sides, arguments.rounds, title, batch_size=batch, mode=mode):
            results[batch, result.mode] = result
    timed = models.check_agreement(targets, results.values())
    for (batch, mode), result in results.items():
        targets.check(f"{mode} at batch {batch}", result.ratio or 0, least=LEAST[batch, mode])
    models.check_largest(targets, "peak memory", models.memory_ratio, timed, models.MOST_MEMORY)
