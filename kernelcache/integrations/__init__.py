"""Other frameworks' caches, kept in our store."""
