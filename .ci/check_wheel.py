"""A wheel holds every file of the package, and nothing else."""

import sys
import zipfile
from pathlib import Path

places = {
    "kernelcache": "kernelcache",
    "adapters": "kernelcache/adapters",
    "store": "kernelcache/store",
}
expected = {
    f"{inside}/{path.relative_to(folder)}"
    for folder, inside in places.items()
    for path in Path(folder).rglob("*")
    if path.is_file() and "__pycache__" not in path.parts
} | {"kernelcache.pth"}
found = {name for name in zipfile.ZipFile(sys.argv[1]).namelist() if ".dist-info/" not in name}
if found != expected:
    sys.exit(f"the wheel lacks {sorted(expected - found)}, and adds {sorted(found - expected)}")
