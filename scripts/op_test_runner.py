"""Runs one of TensorFlow's test files for `op-tests`, in the Python that has TensorFlow. The job is JSON on stdin."""

import importlib.machinery
import importlib.util
import json
import os
import random
import re
import sys
import time
import unittest
from pathlib import Path

job = json.load(sys.stdin)
log = Path(job["log"]).open("a", buffering=1)  # noqa: SIM115


def record(kind, name=None, detail=None):
    log.write(json.dumps([kind, name, detail]) + "\n")


class TestHelpers:
    """Finds the helper modules that tests share. The source has them, and the wheel does not."""

    @staticmethod
    def find_spec(name, path=None, target=None):
        location = Path(job["source"], *name.split("."))
        if not name.startswith("tensorflow.python.kernel_tests"):
            return None
        if location.is_dir():
            return importlib.machinery.ModuleSpec(name, None, is_package=True)
        if location.with_suffix(".py").is_file():
            return importlib.util.spec_from_file_location(name, location.with_suffix(".py"))
        return None


def flattened(suite):
    for item in suite:
        if isinstance(item, unittest.TestSuite):
            yield from flattened(item)
        else:
            yield item


def optimise_sessions():
    """Undo the test framework's `opt_level=L0`, under which the graph pass stays off."""
    from tensorflow.python.framework import test_util

    start = test_util.ErrorLoggingSession.__init__

    def start_optimised(self, *arguments, config, **others):
        options = config.graph_options.optimizer_options
        options.opt_level = options.L1
        start(self, *arguments, config=config, **others)

    test_util.ErrorLoggingSession.__init__ = start_optimised


def load_tests():
    """Run the file as a program, as some make their tests only then, but stop where it would start them."""
    from absl import flags
    from tensorflow.python.platform import googletest, test

    test.main = googletest.main = lambda *_, **__: None
    sys.meta_path.append(TestHelpers)
    if not importlib.util.find_spec("tensorflow.python.training.training_ops"):  # Later releases moved it.
        moved = importlib.import_module("tensorflow.python.ops.gen_training_ops")
        sys.modules["tensorflow.python.training.training_ops"] = moved
    spec = importlib.util.spec_from_file_location("__main__", job["file"])
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    flags.FLAGS(["test"])
    return list(flattened(unittest.defaultTestLoader.loadTestsFromModule(module)))


def run(test, name):
    record("started", name)
    result = unittest.TestResult()
    unittest.TestSuite([test]).run(result)
    if problems := result.errors + result.failures:
        record("failed", name, problems[0][1][-1500:])
    else:
        record("skipped" if result.skipped else "passed", name)


def main():
    del sys.path[0]
    import tfbuild_kernels

    if tfbuild_kernels.active() != job["kernels"]:
        sys.exit(f"The kernels are not in use, because {tfbuild_kernels.reason()}.")
    tfbuild_kernels.seconds()
    if job["graphs"]:
        import tensorflow as tf

        tf.compat.v1.disable_v2_behavior()
        optimise_sessions()
    try:
        tests = load_tests()
    except Exception as error:
        record("unloadable", detail=f"{type(error).__name__}: {error}")
        return
    if job["seconds"]:
        random.Random(0).shuffle(tests)  # A short run then samples the whole file.
    start = time.monotonic()
    for test in tests:
        name = test.id().removeprefix("__main__.")
        if job["seconds"] and time.monotonic() - start > job["seconds"]:
            break
        is_chosen = name in job["only"] if job["only"] else re.search(job["match"], name)
        if is_chosen and name not in job["skip"] and not name.endswith(".test_session"):
            run(test, name)
            record("reached", detail=list(tfbuild_kernels.seconds_by_kernel()))


main()
os._exit(0)  # Threads that a test left behind must not hold the process.
