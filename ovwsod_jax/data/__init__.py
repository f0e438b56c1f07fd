"""From files to records, derived data and padded batches."""
