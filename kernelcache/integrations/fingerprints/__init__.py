"""`fingerprint`: a digest of a Python value, with all that calling it can depend on."""

from kernelcache.integrations.fingerprints.walk import Unkeyable, fingerprint, is_installed

__all__ = ["Unkeyable", "fingerprint", "is_installed"]
