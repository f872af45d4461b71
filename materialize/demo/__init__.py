"""The main job on a real image. Needs the `demo` extra."""
