"""From a source to a finished cache: workers write the journal, and one thread seals it."""
