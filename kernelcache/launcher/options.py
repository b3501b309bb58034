"""Which options and variables are known to have a compiler read and write no further file."""

import os
import re

from kernelcache.adapters.toolchain.arguments import WITH_VALUE, Argument, Role

# With these, a compiler writes a file or a log of its own, or edits its command line.
UNSAFE_VARIABLES = (
    *("DEPENDENCIES_OUTPUT", "SUNPRO_DEPENDENCIES", "GCC_COMPARE_DEBUG", "CCC_OVERRIDE_OPTIONS"),
    *("CC_PRINT_OPTIONS", "CC_PRINT_HEADERS", "CC_PRINT_HEADERS_FORMAT", "CC_PRINT_PROC_STAT"),
    *("CC_PRINT_INTERNAL_STAT", "CC_LOG_DIAGNOSTICS", "RC_DEBUG_OPTIONS", "RC_DEBUG_PREFIX_MAP"),
    "EXPERIMENTAL_SARIF_SOCKET",
)

_LANGUAGES = ("c", "c++", "cu")
_PLAIN_ROLES = (Role.STANDARD, Role.SETTING, Role.GPU_CODE, Role.ARCHITECTURE, Role.RELOCATABLE)

# The options outside the flag table. These are patterns and not compiled ones, since compiling
# those that a command never needs would slow every hit.
_HOST_OPTIONS = (
    r"-[Ofm].*|-W(?![alp]$)[^,]*|-Wa,--noexecstack|-Wp,-[DU][^,]*|-w|-ansi|-pedantic.*|-pipe"
    r"|-pthread|-nostdinc.*|-stdlib=.*|-Qunused-arguments|-rdynamic|-shared|-g(gdb|dwarf-?)?\d?"
    r"|-gz|-gline-tables-only|-g(no-)?(record-gcc-switches|strict-dwarf|column-info)"
)
_NVCC_OPTIONS = (
    r"--?(expt-.*|extended-lambda|use_fast_math|forward-unknown-.*|allow-unsupported-compiler"
    r"|generate-line-info|lineinfo|device-debug|G|debug|disable-warnings|res(ource)?-usage|restrict"
    r"|extra-device-vectorization|(ftz|fmad|prec-div|prec-sqrt|compress-mode|split-compile)=.*"
    r"|(static-global-template-stub|device-entity-has-hidden-visibility)=.*|no-compress|t\d+"
    r"|shared|Werror=.*|W[\w-]{2,})"
)
_LINK_OPTIONS = r"-(s|static(-pie|-libgcc|-libstdc\+\+)?|(no-)?pie|no(stdlib|defaultlibs))"
# What may follow `-Wl,`. Each option here opens no file of its own.
_LINKER_OPTION = (
    r"-O\d|-[sSxXE]|-B(symbolic(-functions)?|static|dynamic)|-z,[\w=-]+|--?(rpath|soname)[,=][^,]+"
    r"|--(no-)?(as-needed|undefined|whole-archive|gc-sections|allow-shlib-undefined)"
    r"|--(start|end)-group|--(en|dis)able-new-dtags|--?export-dynamic|--strip-(all|debug)"
    r"|--sort-common|--hash-style=\w+|--build-id(=(none|sha1|md5))?|--exclude-libs[,=][\w.]+"
)
# One of the options for ptxas and its like. Any other value might name a file to write.
_TOOL_OPTION = (
    r"--?diag[_-]\w+[= ]\w+|--?(O|opt-level[= ])?\d|\d+|[\w-]+=\d+"
    r"|--?(?!o$|output)[\w-]+([= ](\d+|true|false|c[agsv]|w[bt]))?"
)
# Of the options that start with -f, those that use more files or more compilers, or that put the
# command line in the output.
_SPECIAL_FEATURES = (
    *("plugin", "pass-plugin", "module", "cxx-modules", "prebuilt", "implicit-module", "deps-"),
    *("profile", "auto-profile", "cs-profile", "memory-profile", "branch-prob", "test-coverage"),
    *("coverage", "condition-coverage", "dump", "stack-usage", "callgraph", "save-opt", "opt-info"),
    *("optimization-record", "time-", "mem-report", "proc-stat", "pch", "preprocessed", "crash"),
    *("directives-only", "sycl", "offload", "openmp-targets", "cuda", "gpu", "hip", "thin"),
    *("embed", "compare-debug", "diagnostics-format", "diagnostics-add", "diagnostics-set", "xray"),
    *("input-charset", "depfile", "device-time-trace", "basic-block-sections", "no-integrated"),
    *("record-", "path-coverage", "analyzer", "debug-cpp", "temporal-profile", "codegen-data"),
)


def is_for_linker(argument: Argument) -> bool:
    """Whether only the link reads the option, and the linker reports all that it leads to."""
    if argument.role is Role.LIBRARY:
        return bool(argument.value)
    return bool(re.fullmatch(rf"{_LINK_OPTIONS}|-Wl(,({_LINKER_OPTION}))+", argument.words[0]))


def is_harmless(argument: Argument, for_nvcc: bool) -> bool:
    """Whether the option's words are all that it adds to a compile."""
    role, value, (first, *rest) = argument
    if first in WITH_VALUE and not rest:
        return False
    if role in (Role.DEFINE, Role.UNDEFINE):
        return True
    if role is Role.NAME:
        return first.startswith("-x") and value.removeprefix("=") in _LANGUAGES
    if role is Role.SDK_FOLDER:  # Keyed by its path. The search path shows the headers below it.
        return "sysroot" in first and os.path.isabs(value)
    if role in _PLAIN_ROLES:
        return "native" not in value
    if role is Role.TUNING:
        options = filter(None, re.split(r",| +(?=-)", value.strip("\"' ")))
        return "mllvm" not in first and all(re.fullmatch(_TOOL_OPTION, o) for o in options)
    name, _, value = first.partition("=")
    if role is not Role.OTHER or name.endswith(("list", "file")):
        return False
    if "/" in value or os.path.isfile(value):
        return False
    if first.startswith("-f") and first[2:].startswith(_SPECIAL_FEATURES):
        return False
    return bool(
        re.fullmatch(_HOST_OPTIONS, first) or (for_nvcc and re.fullmatch(_NVCC_OPTIONS, first))
    )
