"""Other frameworks' caches, kept in our store. These names are all that an integration needs."""

from kernelcache.adapters.machine import this_machine
from kernelcache.base.hashes import digest
from kernelcache.base.installed import package_infos, recorded_files
from kernelcache.cache.journal import phase
from kernelcache.integrations.compilers import Tools, find_tools, identify_compiler
from kernelcache.integrations.fingerprints import Unkeyable, fingerprint, is_installed
from kernelcache.integrations.folder_hashes import folder_hash
from kernelcache.integrations.groups import Cache, FileGroup, compiled_outside
from kernelcache.integrations.headers import Headers, flags_in
from kernelcache.integrations.named_files import Files
from kernelcache.integrations.registry import install
from kernelcache.integrations.working_folders import working_folder

__all__ = [
    "Cache",
    "FileGroup",
    "Files",
    "Headers",
    "Tools",
    "Unkeyable",
    "compiled_outside",
    "digest",
    "find_tools",
    "fingerprint",
    "flags_in",
    "folder_hash",
    "identify_compiler",
    "install",
    "is_installed",
    "package_infos",
    "phase",
    "recorded_files",
    "this_machine",
    "working_folder",
]
