"""A source's identity: its key, and the record of the files that it reads.

- `source_key` is the way in. It makes a `key`, which can say how it differs from a stored one.
- `walker` follows the user's code and names the ingredients. `project` says which code that is,
  `members` what of it counts, and `code` hashes one function.
- `hasher` hashes a value. `values`, `objects` and `libraries/` say what counts of each kind, in the
  terms of `parts`. `places` are the paths to those parts, in messages and in `ignore=`.
- `files` hashes files. `reads` watches which the source opens, with `native` for those that Python
  does not see, and `scope` says which of them are data.
"""
