"""Training while a cache fills or refreshes."""
