"""A framework that embeds kernelcache itself."""

from kernelcache.integrations import FileGroup

group = FileGroup("myjit", {"source": "a + b"}, name="add")
with group.claim() as files:
    files = files or group.put({"add.bin": b"A + B", "add.json": b"{}"})
    assert files["add.json"].read_text() == "{}"
    print(files["add.bin"].read_text())
