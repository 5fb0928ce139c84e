"""TensorFlow programs that exercise the graph pass. This file runs beside TensorFlow.

`graph_programs.py record FILE`, with the kernels off, stores stock's results.
`graph_programs.py check FILE` compares with them, and prints a report for each program as JSON.
GRAPHS sets the number of random graphs.
"""

import functools
import json
import os
import pickle
import random
import re
import sys
import tempfile
import threading
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
import tfbuild_kernels

GRAPHS = int(os.environ.get("GRAPHS", "45"))
SHAPES = [(3, 5), (2, 3, 16), (4, 1, 7), (2, 5, 3, 8), (40, 130)]
# None of these magnifies rounding much, so that one tolerance serves a whole graph.
UNARY = [
    tf.negative,
    tf.abs,
    tf.tanh,
    tf.sigmoid,
    tf.math.erf,
    tf.math.erfc,
    tf.nn.relu,
    tf.nn.relu6,
    tf.nn.leaky_relu,
    tf.nn.silu,
    tf.identity,
    tf.stop_gradient,
    lambda x: tf.square(tf.tanh(x)),
    lambda x: tf.exp(-tf.abs(x)),
    lambda x: tf.sqrt(tf.abs(x) + 1),
    lambda x: tf.math.rsqrt(tf.abs(x) + 1),
    lambda x: tf.math.log(tf.abs(x) + 1),
    lambda x: tf.reshape(tf.reshape(x, [-1]) * 0.5, tf.shape(x)),
    lambda x: tf.squeeze(tf.expand_dims(x, 0) + 1, 0),
    tf.sin,  # No chain holds this one or the next.
    lambda x: tf.reverse(x, [0]),
]
BINARY = [
    tf.add,
    tf.subtract,
    tf.maximum,
    tf.minimum,
    lambda x, y: x * tf.tanh(y),
    lambda x, y: x / (tf.abs(y) + 1),
    lambda x, y: tf.math.squared_difference(tf.tanh(x), tf.tanh(y)),
    lambda x, y: tf.add_n([x + y, x - y, tf.broadcast_to(y, tf.shape(x + y))]) * 0.25,
]


def outcome(run):
    """Return the arrays that `run` gives, or the type of its error and the line that states the cause."""
    try:
        return [np.asarray(value) for value in tf.nest.flatten(run())]
    except tf.errors.OpError as error:
        lines = [line for line in error.message.splitlines() if line.strip()]
        cause = next(i for i, line in enumerate(lines) if "[[" in line)
        text = re.sub(r"{{function_node .*?}} ", "", lines[cause - 1])  # Its name holds a counter.
        return type(error).__name__, text, "tfbuild" in error.message.lower()


def counted(run):
    """Return what `run` gives, with how many chains took their fast path and how many were replayed."""

    def calls():
        return {
            "fused": tfbuild_kernels.calls("_TfbuildChain/float32"),
            "updates": tfbuild_kernels.calls("_TfbuildUpdate/float32"),
            "replayed": sum(tfbuild_kernels.calls(f"_Tfbuild{op}/replayed") for op in ("Chain", "Update")),
        }

    calls()
    return {"result": run(), **calls()}


def grow(choose, values, steps, nested=False):
    """Add random nodes, all of one rank, to `values`. The first value is an input, so comparing it is exact."""
    values = list(values)
    rank = values[0].shape.rank
    for _ in range(steps):
        x, y, kind = choose.choice(values[-3:]), choose.choice(values), choose.random()
        with tf.control_dependencies([choose.choice(values)] if choose.random() < 0.15 else []):
            if kind < 0.3:
                value = choose.choice(UNARY)(x)
            elif kind < 0.7 or (nested and kind >= 0.92):
                value = choose.choice(BINARY)(x, y)
            elif kind < 0.84:
                axes = [axis for axis in range(rank) if choose.random() < 0.5]
                value = tf.reduce_mean(x, axes, keepdims=True)
            elif kind < 0.88:
                value = tf.where(values[0] > 0.3, x, y)
            elif kind < 0.92:
                value = x * tf.cast((values[0] <= 0.5) & ~(values[0] < -1), tf.float32)
            else:
                value = control_flow(choose.randrange(1 << 30), values[0], x, y)
        values.append(value)
    return values


def control_flow(seed, first, x, y):
    """Return the result of a random branch or loop."""

    def body(carried, offset=0):
        value = grow(random.Random(seed + offset), [first, y, carried], 5, nested=True)[-1]
        return tf.reshape(tf.tanh(value + first), tf.shape(first))

    if seed % 2:
        return tf.cond(tf.reshape(first, [-1])[0] > 0, lambda: body(x), lambda: body(x, 1))
    start = tf.ensure_shape(tf.reshape(x + first, tf.shape(first)), first.shape)
    step = lambda i, carried: (i + 1, tf.ensure_shape(body(carried), first.shape))  # noqa: E731
    return tf.while_loop(lambda i, _: i < 3, step, (0, start))[1]


def random_outputs(seed, inputs):
    choose = random.Random(seed)
    values = grow(choose, inputs, choose.randrange(5, 30))
    return [values[-1], *choose.sample(values, 2)]


def random_graph(seed):
    """Run one graph on good inputs of two sizes, as a function or in a session."""
    choose, numbers = random.Random(seed), np.random.default_rng(seed)
    full = choose.choice(SHAPES)
    shapes = [full, full, *([size if choose.random() < 0.5 else 1 for size in full] for _ in range(2))]
    arrays = [numbers.normal(size=shape).astype(np.float32) for shape in shapes]
    feeds = [arrays]
    if seed % 3:
        shapes = [[None] * len(full) if seed % 3 == 1 else [None, *shape[1:]] for shape in shapes]
        feeds += [[array[:1] for array in arrays]]
    if seed % 4:
        signature = [tf.TensorSpec(shape) for shape in shapes]
        function = tf.function(lambda *xs: random_outputs(seed, xs), signature, autograph=False)
        return [outcome(lambda feed=feed: function(*feed)) for feed in feeds]
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        inputs = [tf.compat.v1.placeholder(tf.float32, shape) for shape in shapes]
        outputs = random_outputs(seed, inputs)
        return [
            outcome(lambda f=feed: session.run(outputs, dict(zip(inputs, f, strict=True)))) for feed in feeds
        ]


def random_graphs():
    return [result for seed in range(GRAPHS) for result in random_graph(seed)]


def random_update(seed):
    """Run a random mix of computations with reads and writes of variables, three times."""
    choose, numbers = random.Random(seed), np.random.default_rng(seed)
    shape = choose.choice(SHAPES)
    x = tf.constant(numbers.normal(size=shape), tf.float32)
    variables = [tf.Variable(numbers.normal(size=shape), dtype=tf.float32) for _ in range(3)]

    def program(x):
        values = [x]
        for _ in range(12):
            variable, kind = choose.choice(variables), choose.randrange(8)
            values = grow(choose, values, choose.randrange(3), nested=True)
            change = tf.tanh(choose.choice(values[-3:]) + x)
            if kind < 4:
                values.append(variable.read_value())
            else:
                write = [variable.assign_add, variable.assign_add, variable.assign_sub, variable.assign][
                    kind - 4
                ]
                write(change, read_value=False)
        return [values[-1], choose.choice(values)]

    function = tf.function(program, autograph=False)
    return outcome(lambda: [[function(x) for _ in range(3)], [v.read_value() for v in variables]])


def random_updates():
    return [random_update(seed) for seed in range(GRAPHS // 3)]


def bad_inputs():
    """Shapes that only the run reveals, and that no chain's fast path takes."""
    floats, integers = tf.TensorSpec(None), tf.TensorSpec(None, tf.int32)
    x = tf.ones([2, 3])
    programs = [
        (lambda a, b: tf.tanh(a * 2) + b, floats, [tf.ones([4]), tf.ones([0, 1, 1])]),
        (
            lambda a, b: tf.tanh(b * tf.sigmoid(b)) + a,
            floats,
            [tf.ones([0, 1, 1])],
        ),  # oneDNN has an op for it.
        (lambda a, b: tf.nn.bias_add(tf.tanh(a), b) * 2, floats, [tf.ones([1]), tf.ones([1, 3])]),
        (lambda a, b: tf.add_n([tf.tanh(a), b, a]) * 2, floats, [tf.ones([3])]),
        (lambda a, b: tf.reshape(tf.tanh(a), b) + 1, integers, [[4, -1], [-1, -1], [[6]]]),
        (lambda a, b: tf.reduce_sum(tf.tanh(a), b) + 1, integers, [[2], [1, -1]]),
        (lambda a, b: tf.tile(tf.tanh(a), b) + 1, integers, [[1, -1], [2], [0, 1]]),
        (lambda a, b: tf.broadcast_to(tf.tanh(a), b) + a, integers, [[1, 3]]),
    ]
    results = []
    for program, spec, arguments in programs:
        function = tf.function(program, [floats, spec], autograph=False)
        results += [outcome(lambda f=function, b=argument: f(x, b)) for argument in arguments]
    return results


def special_values():
    """Every pair of special values, through chains whose single ops are exact."""
    special = np.array([0.0, -0.0, 1, -1, 6, 49, 0.1, 3e38, -3e38, np.inf, -np.inf, np.nan], np.float32)
    x, y = (np.ascontiguousarray(grid) for grid in np.meshgrid(special, special))
    raw = tf.raw_ops
    programs = [
        lambda a, b: a * b + a,
        lambda a, b: tf.math.divide_no_nan(a, b) - b,
        lambda a, b: tf.math.squared_difference(a, b) / b,
        lambda a, b: tf.nn.leaky_relu(a - b),
        lambda a, b: raw.ReluGrad(gradients=a * b, features=b),
        lambda a, b: raw.Relu6Grad(gradients=a * b, features=b),
        lambda a, b: raw.LeakyReluGrad(gradients=a * b, features=b),
        lambda a, b: tf.where((a >= b) | tf.not_equal(a, a), a, -b),
        lambda a, b: tf.equal(a + b, b),
        lambda a, b: tf.reduce_sum(tf.stack([a, b]) * 0.0, 0),
        lambda a, b: tf.tile(a * b, [2, 3]) - 1,
    ]
    return [outcome(lambda p=program: tf.function(p, autograph=False)(x, y)) for program in programs]


def normalised_network():
    keras.utils.set_random_seed(0)
    layers = keras.layers
    return keras.Sequential(
        [
            keras.Input((12, 12, 3)),
            layers.Conv2D(16, 3, use_bias=False),
            layers.BatchNormalization(),
            layers.Activation("swish"),
            layers.Conv2D(24, 3, use_bias=False),
            layers.BatchNormalization(),
            layers.Activation("tanh"),
            layers.LayerNormalization(),
            layers.GlobalAveragePooling2D(),
            layers.Dense(3),
        ]
    )


def training():
    """Train with two batch sizes, of which the second makes Keras forget the size."""
    model = normalised_network()
    model.compile(keras.optimizers.Adam(epsilon=0.1), "mse")
    numbers = np.random.default_rng(0)
    for size in (8, 8, 5, 6):
        model.train_on_batch(numbers.normal(size=(size, 12, 12, 3)), numbers.normal(size=(size, 3)))
    return [outcome(model.get_weights)]


def optimizers():
    """Three steps of each, for a small variable, one that threads share, and a scalar."""
    names = ["SGD", "Adam", "AdamW", "RMSprop", "Adagrad", "Adadelta", "Adamax", "Nadam", "Ftrl"]
    made = [getattr(keras.optimizers, name)() for name in names]
    made += [
        keras.optimizers.SGD(momentum=0.9, nesterov=True),
        keras.optimizers.Adam(amsgrad=True, global_clipnorm=1.0),
    ]
    numbers = np.random.default_rng(0)

    def train(optimizer):
        shapes = [(5, 3), (300, 400), ()]
        variables = [keras.Variable(numbers.normal(size=shape), dtype="float32") for shape in shapes]
        optimizer.build(variables)
        step = tf.function(lambda gradients: optimizer.apply(gradients, variables), autograph=False)
        for _ in range(3):
            step([tf.constant(numbers.normal(size=shape), tf.float32) for shape in shapes])
        return [variable.numpy() for variable in variables + optimizer.variables]

    return [outcome(functools.partial(train, optimizer)) for optimizer in made]


def variable_updates():
    """Values that were read before or after an update stay as they were, whatever then happens to the variable."""

    def update(first, second, change):
        before = first.read_value()
        first.assign_add(tf.tanh(change) * before)
        between = first.read_value()
        second.assign_sub(between * 0.5 + second)
        first.assign_sub(change * 2)
        return before, between, first.read_value(), second.read_value()

    def twice(first, second, change):
        function = tf.function(lambda c: update(first, second, c), [tf.TensorSpec(None)], autograph=False)
        held = [first.read_value(), function(change), function(change)]
        first.scatter_add(tf.IndexedSlices([100.0], [0]))  # From here on, TensorFlow updates it in place.
        held += [function(change)]
        first.scatter_add(tf.IndexedSlices([100.0], [0]))
        return held, first.read_value(), second.read_value()

    def fresh(size=40):
        return tf.Variable(tf.range(size, dtype=tf.float32) / 8)

    def aliased():
        handles = [tf.TensorSpec((), tf.resource)] * 2

        def on_handles(first, second):
            added = tf.raw_ops.AssignAddVariableOp(resource=first, value=tf.tanh(tf.ones(40) * factor))
            with tf.control_dependencies([added]):
                read = tf.raw_ops.ReadVariableOp(resource=first, dtype=tf.float32)
                tf.raw_ops.AssignSubVariableOp(resource=second, value=read * 0.25)

        both, factor = fresh(), tf.Variable(2.0)
        tf.function(on_handles, handles, autograph=False)(both.handle, both.handle)
        return both.read_value()

    return [
        outcome(lambda: twice(fresh(), fresh(), tf.ones(40))),
        outcome(lambda: twice(fresh(), fresh(), tf.ones([2, 40]))),
        outcome(aliased),
    ]


def batch_norm_ops():
    """Return the ops that a training step of batch normalisation executes, with a known and an unknown batch size."""
    from tensorflow.python.eager import context

    layer = keras.layers.BatchNormalization()
    layer.build((None, 6, 6, 16))

    def step(x, gradient):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.nn.relu(layer(x, training=True))
        return y, tape.gradient(y, [x, *layer.trainable_weights], gradient)

    found, x = [], tf.ones((4, 6, 6, 16))
    for size in (4, None):
        function = tf.function(step, [tf.TensorSpec((size, 6, 6, 16))] * 2, autograph=False)
        context.enable_run_metadata()
        function(x, x)
        graphs = context.export_run_metadata().function_graphs
        context.disable_run_metadata()
        found.append([node.op for node in graphs[-1].post_optimization_graph.node])
    return found


def chain(x):
    return tf.tanh(x * 2 + 1) * x


def exports():
    """Search all that a program can export after it has run."""
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    module = tf.Module()
    module.weight = tf.Variable(tf.ones([8]))
    module.run = tf.function(lambda x: chain(x * module.weight), [tf.TensorSpec([None, 8])], autograph=False)
    module.run(tf.ones([2, 8]))
    concrete = module.run.get_concrete_function()
    graphs = [concrete.graph, convert_variables_to_constants_v2(concrete).graph]
    with tf.Graph().as_default() as graph, tf.compat.v1.Session() as session:
        x = tf.compat.v1.placeholder(tf.float32, [8])
        session.run(chain(x), {x: np.ones(8)})
        graphs.append(graph)
    with tempfile.TemporaryDirectory() as folder:
        tf.saved_model.save(module, folder)
        saved = [path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()]
    exported = saved + [graph.as_graph_def().SerializeToString() for graph in graphs]
    return {
        "with the chain's ops": sum(b"Tanh" in data for data in exported),
        "with ours": sum(b"_Tfbuild" in data for data in exported),
    }


def xla():
    return [outcome(lambda: tf.function(chain, jit_compile=True, autograph=False)(tf.ones([4, 8])))]


def switched_off():
    os.environ["TFBUILD_DISABLE_GRAPH_PASS"] = "1"
    try:
        return [outcome(lambda: tf.function(chain, autograph=False)(tf.ones([4, 8])))]
    finally:
        del os.environ["TFBUILD_DISABLE_GRAPH_PASS"]


def loop_body():
    @tf.function(autograph=False)
    def loop(x, count):
        return tf.while_loop(lambda i, _: i < count, lambda i, y: (i + 1, chain(y)), (0, x))[1]

    return [outcome(lambda: loop(tf.ones([4, 8]), tf.constant(7)))]


def waiting():
    """Programs that hang or fail if an early result is held back until a later input comes."""
    v1 = tf.compat.v1
    with (
        tf.Graph().as_default(),
        v1.Session(config=v1.ConfigProto(operation_timeout_in_ms=20_000)) as session,
    ):
        x, late = v1.placeholder(tf.float32, [4]), v1.placeholder(tf.float32, [4])
        is_taken = v1.placeholder(tf.bool, [])
        feed, early = {x: np.ones(4)}, chain(x)

        untaken = chain(early + tf.raw_ops.Switch(data=x, pred=is_taken)[1])
        either = tf.raw_ops.Merge(inputs=[untaken, tf.raw_ops.Switch(data=x, pred=is_taken)[0]])[0]
        results = [outcome(lambda: session.run([early, either], {**feed, is_taken: False}))]

        there, back = (tf.queue.FIFOQueue(1, tf.float32, [[4]]) for _ in range(2))
        echo = threading.Thread(target=session.run, args=[back.enqueue(there.dequeue())])
        fetches = [there.enqueue(early), chain(early + back.dequeue())]
        echo.start()
        results.append(outcome(lambda: session.run(fetches, feed)[1]))
        echo.join()

        second = chain(early + late)
        handle = session.partial_run_setup([early, second], [x, late])
        results.append(outcome(lambda: session.partial_run(handle, early, feed)))
        results.append(outcome(lambda: session.partial_run(handle, second, {late: np.ones(4)})))
    return results


COMPARED = [
    random_graphs,
    random_updates,
    bad_inputs,
    special_values,
    training,
    optimizers,
    variable_updates,
    xla,
    switched_off,
    loop_body,
    waiting,
]
INSPECTED = [batch_norm_ops, exports]


def agree(ours, stock, exactly):
    """Whether two outcomes are the same error, or the same arrays."""
    if isinstance(ours, tuple) or isinstance(stock, tuple):
        return type(ours) is type(stock) and ours == stock
    if [(a.shape, a.dtype) for a in ours] != [(b.shape, b.dtype) for b in stock]:
        return False
    if exactly:
        return all(repr(a.tolist()) == repr(b.tolist()) for a, b in zip(ours, stock, strict=True))
    return all(np.allclose(a, b, rtol=1e-4, atol=2e-5) for a, b in zip(ours, stock, strict=True))


def check(recorded):
    reports = {}
    for program in COMPARED:
        report = reports[program.__name__] = counted(program)
        pairs = list(zip(report.pop("result"), recorded[program.__name__], strict=True))
        report["errors"] = sum(isinstance(ours, tuple) for ours, _ in pairs)
        report["differences"] = [
            f"{number}: {ours!r:.300} is not {stock!r:.300}"
            for number, (ours, stock) in enumerate(pairs)
            if not agree(ours, stock, exactly=program is special_values)
        ]
    for program in INSPECTED:
        report = reports[program.__name__] = counted(program)
        report["found"] = report.pop("result")
    return reports


if __name__ == "__main__":
    action, path = sys.argv[1], Path(sys.argv[2])
    if action == "record":
        path.write_bytes(pickle.dumps({program.__name__: program() for program in COMPARED}))
        print(json.dumps({"kernels are active": tfbuild_kernels.active()}))
    else:
        print(json.dumps(check(pickle.loads(path.read_bytes()))))
