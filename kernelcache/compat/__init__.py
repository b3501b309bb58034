"""Drop-in replacements for the JIT builders of other packages."""
