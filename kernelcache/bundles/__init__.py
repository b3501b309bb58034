"""Carrying entries to another machine: as a bundle, a layer, an image or a Hugging Face folder."""


def is_image(place: object) -> bool:
    """Whether the file of an `export` or `import` is in a container registry."""
    return str(place).lower().startswith("oci:")
