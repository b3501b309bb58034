"""kernelcache and its peers, side by side. Run `scripts/bench`."""
