"""What only concerns the entries that an older release stored.

Three integrations also look under the key that 0.2.0 used, which takes a `FileGroup` and so cannot
be done here: `triton/manager.py`, `inductor/binaries.py` and `flashinfer/modules.py`.
"""
