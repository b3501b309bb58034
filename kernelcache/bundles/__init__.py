"""Entries as one file, to carry to another machine."""


def is_image(place: object) -> bool:
    """Whether the file of an `export` or `import` is in a container registry."""
    return str(place).lower().startswith("oci:")
