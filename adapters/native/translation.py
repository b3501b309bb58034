"""The text that the compiler is given for one source.

It is always a copy of what was keyed, so a file that changes meanwhile cannot get into the build.
"""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from kernelcache.adapters import directives
from kernelcache.adapters.headers import Text
from kernelcache.adapters.native.backend import Glue
from kernelcache.adapters.native.flags import link_name
from kernelcache.adapters.native.workspace import TEXT_FOLDER, Workspace
from kernelcache.sources import Unit

_OPENING = r"(?:\s+|//[^\n\\]*(?=\n)|/\*(?:[^*]|\*(?!/))*\*/|#[ \t]*include[ \t]*(?:%s))*+"
_OPENING_ANGLE = re.compile(_OPENING % r"<[^>\n]+>")
_OPENING_ANY = re.compile(_OPENING % r'<[^>\n]+>|"[^"\n]+"')


@dataclass(frozen=True)
class Translation:
    unit: Unit
    index: int
    glue: Glue

    @property
    def root(self) -> str | None:
        return f"src{self.index}" if self.unit.folder else None

    @cached_property
    def opening(self) -> str:
        """The includes that the source begins with, as far as they do not depend on its folder."""
        match = (_OPENING_ANGLE if self.root else _OPENING_ANY).match(self.unit.text)
        return match[0] if match else ""

    @cached_property
    def search_flags(self) -> list[str]:
        """Only for names that are not spelled out, since this puts the folder on every search."""
        scanned = directives.scan(self.unit.text) if self.root else None
        hidden = scanned and (scanned.computed or "__has_" in scanned.text)
        return ["-iquote", link_name(self.root)] if hidden and self.root else []

    def write(
        self, space: Workspace, name: str, defines: Mapping[str, str], *, precompiled: bool = False
    ) -> list[Text]:
        """Write the file `name`, and return what to trace. `defines` go in as directives."""
        unit, body = self.unit, self.unit.text
        if precompiled:
            body = re.sub(r"[^\n]", " ", self.opening) + body[len(self.opening) :]
        shown = f"{link_name(self.root or '') if unit.on_disk else TEXT_FOLDER}/{unit.name}"
        if not unit.on_disk:
            space.write(shown, unit.text)
        head = "" if precompiled else self.glue.before
        head += "".join(f"#define {macro} {value}\n" for macro, value in defines.items())
        escaped = shown.replace("\\", "\\\\").replace('"', '\\"')
        tail = f'\n\n#line 1 "<kernelcache binding>"\n{self.glue.after}'
        space.write(name, f'{head}#line 1 "{escaped}"\n{self._from_its_folder(body)}{tail}')
        folder = (self.root, "") if self.root else None
        return [Text(unit.name, body, folder), Text("the binding", head + self.glue.after)]

    def _from_its_folder(self, body: str) -> str:
        """Point each quoted include that is found beside the source at that file."""
        folder, root = self.unit.folder, self.root
        if folder is None or root is None:
            return body

        def beside(name: str) -> str:
            found = not os.path.isabs(name) and os.path.isfile(os.path.join(folder, name))
            return f"{link_name(root)}/{name}" if found else name

        return directives.rename_quoted_includes(body, beside)
