"""Records, blobs, locks and eviction. Nothing here knows a backend."""
