"""Entries that need no compiler, for tests that are about moving them."""

import gzip
import io
import subprocess
import tarfile
from types import SimpleNamespace

import kernelcache as kc
from kernelcache.bundles import choosing, exports
from kernelcache.store.upkeep import Selection
from tests.support import cli_json, need_program


class Echo:
    """A library adapter whose binary is its source. Each `version` makes another variant."""

    name = "echo"
    targets = ("cpu",)

    def __init__(self, version="1", metadata=None):
        self.version = version
        self.metadata = metadata or {}

    def identity(self, spec):
        return {"version": self.version}

    def build(self, spec, workdir):
        (path := workdir / "kernel.bin").write_text(f"{spec.source} {self.version}")
        return kc.Library(path, metadata=self.metadata)

    def load(self, library):
        return SimpleNamespace(text=library.path.read_text())


def echo(text="one", **fields):
    return kc.KernelSpec(text, backend="echo", **{"name": text[:20], **fields})


def open_cache(root, version="1", metadata=None, **settings):
    return kc.KernelCache(root, adapters=[Echo(version, metadata)], **settings)


def use(root, tag, texts, **settings):
    """Load a kernel for each text, and give where each came from."""
    cache = open_cache(root, tag=tag, **settings)
    return [cache.load(echo(text)).cache_info.origin for text in texts]


def names(*options, **variables):
    """What `ls` lists, as one sorted string."""
    return "".join(sorted(entry["name"] for entry in cli_json("ls", *options, **variables)))


def export(cache, path):
    exports.export_bundle(cache, choosing.matching(cache, [Selection()]), path)
    return path


def members(bundle):
    with tarfile.open(bundle) as archive:
        return [(member, archive.extractfile(member).read()) for member in archive]


def repack(path, items):
    output = io.BytesIO()
    with tarfile.open(fileobj=output, mode="w", format=tarfile.GNU_FORMAT) as archive:
        for member, data in items:
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    path.write_bytes(gzip.compress(output.getvalue()))
    return path


def skopeo(*words):
    """Copy an image, from or to a registry on loopback."""
    plain = ("--src-tls-verify=false", "--dest-tls-verify=false")
    command = [need_program("skopeo"), "--insecure-policy", "copy", *plain, *words]
    subprocess.run(command, check=True)


def unpacked(image, folder):
    """An image's filesystem, as a container runtime would make it."""
    skopeo(f"docker://{image}", f"oci:{folder}/layout:v1")
    command = [need_program("umoci"), "unpack", "--rootless", "--image", "layout:v1", "unpacked"]
    subprocess.run(command, cwd=folder, check=True)
    return folder / "unpacked/rootfs"


def stored_files(root):
    folders = (root / "v1" / name for name in ("records", "blobs", "tmp"))
    return sorted(path for folder in folders for path in folder.rglob("*") if path.is_file())
