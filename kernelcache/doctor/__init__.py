"""What `kernelcache doctor` finds out. `findings.py` puts it together."""
