"""The `xcrun` double. It knows two tools, and refuses any flag that it does not know."""

import json
import re
import sys

from compiler import Compiler, Rejected, to_metallib

MISSING = (
    "error: cannot execute tool 'metal' due to missing Metal Toolchain; "
    "use: xcodebuild -downloadComponent MetalToolchain"
)
_DIALECT = re.compile(
    r"-std=(macos-metal2\.[34]|metal3\.[012]|metal4\.[01])|-mmacosx-version-min=\d+\.\d+"
    r"|-f(no-)?fast-math|-fmetal-math-mode=(safe|relaxed|fast)"
    r"|-fmetal-math-fp32-functions=(precise|fast)"
)


def main(gxx, folder, xcode, *arguments):
    with open(f"{xcode}/Contents/version.plist") as file:
        installed = json.load(file)
    match arguments:
        case ("-sdk", "macosx", "--show-sdk-version"):
            print(installed["sdk"])
        case ("-sdk", "macosx", "metal" | "metallib", *_) if not installed["metal"]:
            raise Rejected(MISSING)
        case ("-sdk", "macosx", "metal", "--version"):
            print("Apple metal version {metal} (metalfe-{metal})".format_map(installed))
            print(f"Target: air64-apple-darwin{installed['darwin']}\nThread model: posix")
            print(f"InstalledDir: {xcode}/mount{installed['darwin']}/bin")
        case ("-sdk", "macosx", "metal", *flags, "-c", source, "-o", output):
            compiler = Compiler(gxx, folder)
            library = compiler.build(compiler.preprocess([*_for_preprocessor(flags), source]))
            with open(output, "w") as file:
                json.dump(library, file)
        case ("-sdk", "macosx", "metallib", source, "-o", output):
            with open(source) as air, open(output, "wb") as file:
                data = to_metallib(json.load(air))
                file.write(data[: len(data) - installed["lost_bytes"]])
        case _:
            raise Rejected(f"xcrun: error: unknown command: {arguments}")


def _for_preprocessor(flags):
    remaining = iter(flags)
    for flag in remaining:
        if flag in ("-I", "-iquote", "-include", "-MF"):
            yield from (flag, next(remaining))
        elif flag == "-MMD" or flag.startswith("-D"):
            yield flag
        elif not _DIALECT.fullmatch(flag):
            raise Rejected(f"metal: error: unknown argument: '{flag}'")


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except Rejected as error:
        sys.exit(str(error))
