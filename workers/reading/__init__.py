"""The first stage: readers turn indices into drafts. A mix and `materialize` wrap other readers."""
