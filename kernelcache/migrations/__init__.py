"""What only concerns the entries that an older release stored."""
