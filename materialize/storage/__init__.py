"""The files of a cache: journal, shards and manifest. See docs/format.md."""
