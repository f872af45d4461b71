"""From the files of a cache to a tf.data graph with no Python in it. Knows nothing of sources."""
