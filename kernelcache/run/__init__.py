"""`kernelcache run`: a command, with every framework's kernels kept in our store."""
