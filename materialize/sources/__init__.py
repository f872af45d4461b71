"""What users bring, and how to draw item number i from it reproducibly."""
