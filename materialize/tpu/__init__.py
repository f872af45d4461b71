"""Explains what stands between a `tf.data` pipeline and a TPU."""
