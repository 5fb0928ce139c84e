"""Resident memory over steps whose shapes keep changing, with the kernels on and off.

Run it with a Python that has TensorFlow and the kernels: PYTHON benchmarks/changing_shapes.py [STEPS]
"""

import json
import os
import subprocess
import sys
from pathlib import Path

MOST_EXTRA_MIB = 150
LARGEST_BYTES = 16 << 20


def resident_mib():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def growth(steps):
    """Return the most that resident memory had grown by in each third of the steps."""
    import numpy as np
    import tensorflow as tf

    random = np.random.default_rng(0)
    values = tf.constant(random.random((LARGEST_BYTES // 4 // 256, 256), np.float32))

    def layer(x):
        y = tf.tanh(x * 2.0 + 1.0)
        return tf.reduce_sum(tf.nn.softmax(y) * tf.exp(-x) + y)

    graph = tf.function(layer, input_signature=[tf.TensorSpec([None, 256])])
    graph(values[:8])
    start, seen = resident_mib(), []
    for step in range(steps):
        (graph if step % 2 else layer)(values[: random.integers(1, len(values))])
        seen.append(resident_mib() - start)
    return [round(float(third.max())) for third in np.array_split(np.array(seen), 3)]


def measure(steps, onednn, kernels):
    env = os.environ | {
        "TF_ENABLE_ONEDNN_OPTS": str(int(onednn)),
        "TFBUILD_DISABLE_KERNELS": str(int(not kernels)),
    }
    command = [sys.executable, __file__, "--one-side", str(steps)]
    done = subprocess.run(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, check=True)
    return json.loads(done.stdout)


def main():
    if sys.argv[1:2] == ["--one-side"]:
        import tfbuild_kernels

        assert tfbuild_kernels.active() == (os.environ.get("TFBUILD_DISABLE_KERNELS") != "1")
        print(json.dumps(growth(int(sys.argv[2]))))
        return 0
    steps = int(sys.argv[1]) if sys.argv[1:] else 1500
    extras = []
    for onednn in (False, True):
        stock, ours = (measure(steps, onednn, kernels) for kernels in (False, True))
        extras.append(max(ours) - max(stock))
        verdict = "met" if extras[-1] <= MOST_EXTRA_MIB else "MISSED"
        print(
            f"oneDNN {'on' if onednn else 'off'}: MiB grown by each third of {steps} steps: stock {stock}, "
            f"kernels {ours}. Extra: {extras[-1]} MiB (at most {MOST_EXTRA_MIB}: {verdict})"
        )
    return int(max(extras) > MOST_EXTRA_MIB)


if __name__ == "__main__":
    sys.exit(main())
