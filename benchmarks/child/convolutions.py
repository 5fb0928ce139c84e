"""Times the convolutions of Keras's Inception v3, each alone."""

import collections

import numpy as np
import tensorflow as tf
from tfbuild_child import timing


def layers():
    """Each distinct layer, and how often the network has it."""
    model = tf.keras.applications.InceptionV3(weights=None)
    counts = collections.Counter(
        (
            layer.input.shape[1],
            layer.output.shape[1],
            tuple(layer.kernel.shape),
            layer.strides[0],
            layer.padding.upper(),
        )
        for layer in model.layers
        if isinstance(layer, tf.keras.layers.Conv2D)
    )
    names = ("side", "output_side", "kernel", "stride", "padding")
    return [[dict(zip(names, layer, strict=True)), count] for layer, count in counts.items()]


def prepare(batch, side, kernel, stride, padding, **_):
    random = np.random.default_rng(0)
    images = tf.constant(random.standard_normal((batch, side, side, kernel[2]), np.float32))
    weights = tf.constant(random.standard_normal(kernel, np.float32))
    timing.use(lambda: tf.nn.conv2d(images, weights, stride, padding))
