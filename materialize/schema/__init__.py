"""What a sample is: its structure, its fields, and their bytes. Imports no TensorFlow."""
