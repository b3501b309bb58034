"""Other frameworks' caches, kept in our store."""

from kernelcache.integrations.compilers import identify_compiler
from kernelcache.integrations.groups import FileGroup
from kernelcache.integrations.registry import install

__all__ = ["FileGroup", "identify_compiler", "install"]
