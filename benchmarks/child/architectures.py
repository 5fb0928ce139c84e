"""What `keras.applications` holds."""

import tensorflow as tf


def families():
    """The names of the architectures, grouped by the module that defines them."""
    by_module = {}
    for name in dir(tf.keras.applications):
        if name[0].isupper():
            by_module.setdefault(getattr(tf.keras.applications, name).__module__, []).append(name)
    return list(by_module.values())
