"""Pictures of samples, as a contact sheet or in a notebook."""
