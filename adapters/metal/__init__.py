"""The Metal backends."""
