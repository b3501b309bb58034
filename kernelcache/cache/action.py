"""What a build cache is asked for (an action), and what a build gives it (its outputs)."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from hashlib import sha256
from pathlib import Path
from typing import Any, Protocol

from kernelcache.base.hashes import Key, RequestId, entry_key, request_id
from kernelcache.errors import CompileError, SpecError, ToolchainError
from kernelcache.store.inputs import InputSet
from kernelcache.store.records import Record

VARIANT = "contents"
"""The name in an entry's ABI that tells a key's variants apart."""

Code = Callable[[Mapping[str, Path]], Mapping[str, str | bytes | Path]]


@dataclass(frozen=True)
class Library:
    """What a library adapter built. Its `load` gets this back with the stored paths."""

    path: Path
    extras: Mapping[str, Path] = field(default_factory=dict, kw_only=True)
    """More files to store, by a name of the adapter's choice."""
    dependencies: Iterable[Path] = field(default=(), kw_only=True)
    """Files that the build read. A change to one rebuilds."""
    metadata: Mapping[str, Any] = field(default_factory=dict, kw_only=True)
    """Anything that JSON can hold."""
    device: int | None = field(default=None, kw_only=True)
    """For `load`: the N of a target such as `cuda:N`."""

    def __post_init__(self) -> None:
        path = self.path if isinstance(self.path, Path) else Path(self.path)
        self.__dict__.update(path=path, extras=self.extras or {}, metadata=self.metadata or {})


@dataclass(eq=False, repr=False)
class Inputs:
    """Everything besides the request that went into a build."""

    user: InputSet = field(default_factory=InputSet)
    """Checked at every load."""
    system: InputSet = field(default_factory=InputSet)
    """Checked once per cache object, and not at all where there is no toolchain."""
    untracked: str | None = None
    """Why the two sets are not the whole story. Such a build is used once and never stored."""

    def update(self, other: "Inputs") -> None:
        self.user.update(other.user)
        self.system.update(other.system)
        self.untracked = self.untracked or other.untracked

    def listings(self) -> list[tuple[str, bytes]]:
        """Each set that is not empty, by name, as it is stored."""
        groups = {"user": self.user, "system": self.system}
        return [(group, listed.encode()) for group, listed in groups.items() if listed]


@dataclass(eq=False, repr=False)
class Outputs:
    """What a build made, what it read, and what it said."""

    library: Library
    inputs: Inputs = field(default_factory=Inputs)
    commands: list[list[str]] = field(default_factory=list)
    log: str = ""

    def checked(self, folder: Path, backend: str) -> "Outputs":
        """With files that exist, and metadata as JSON gives it back. Paths start from `folder`."""

        def existing(path: Path) -> Path:
            if not (folder / path).is_file():
                raise CompileError(f"the {backend} build reported {path}, which is not a file")
            return folder / path

        try:
            metadata = json.loads(json.dumps(dict(self.library.metadata), allow_nan=False))
        except (TypeError, ValueError) as error:
            raise SpecError(f"the metadata of a {backend} library must be JSON: {error}") from None
        extras = {str(name): existing(path) for name, path in self.library.extras.items()}
        library = Library(existing(self.library.path), extras=extras, metadata=metadata)
        return replace(self, library=library)


@dataclass(eq=False, repr=False)
class Label:
    """How an entry is listed. None of it is keyed: what must be keyed goes in `parts` too."""

    name: str
    target: str
    backend: str
    kind: str = "kernel"
    """`kernel`; `support` for what kernels need at run time; `step` for a part of a build."""


class Text(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def text(self) -> str: ...


@dataclass(eq=False, repr=False)
class Needs:
    """What a build asks of the machine and its tools, whatever the source."""

    roots: Mapping[str, str] = field(default_factory=dict)
    """The folder that each named root of the inputs stands for on this machine."""
    toolchain: Mapping[str, str] = field(default_factory=dict)
    missing_tool: ToolchainError | None = None
    """Set where nothing can be built. An entry then fits whatever toolchain made it."""
    abi: Mapping[str, str] = field(default_factory=dict)
    """What the binary assumes of the machine. It must match, toolchain or none."""
    compatible: Mapping[str, Callable[[str], bool]] = field(default_factory=dict)
    """For a name in an entry's ABI: whether a value other than ours would run here too."""
    obstacle: Callable[[Record], str | None] = lambda record: None
    """Why an entry whose ABI fits cannot run here all the same, such as too old a driver."""

    def assume(self, **abi: str) -> None:
        self.abi = {**self.abi, **abi}


@dataclass(eq=False, repr=False)
class Check:
    """How `run --verify` compares a build with the stored entry."""

    code: Code | None = None
    """Gives what to compare of an entry's files, if not all of them."""
    no_code: str = ""
    """Why the files cannot be compared without `code`."""
    varies: str = ""
    """Why two right builds may differ."""
    is_done: bool = False
    """Whether the action has been built, so that it may now find its own build."""


@dataclass(eq=False, repr=False)
class Action(Needs):
    """What a cache is asked for: all that decides whether an earlier build fits."""

    _: KW_ONLY
    label: Label
    parts: Mapping[str, str]
    """The request. It holds no absolute path, and nothing that needs a toolchain to learn."""
    units: Sequence[Text] = ()
    """Kept beside the entry for `inspect`."""
    device: int | None = None
    """Set where each device needs a module of its own. It is not keyed."""
    refused: dict[str, str] = field(default_factory=dict)
    """The stored binaries that turned out to be gone or not to load, each with the reason."""
    passed_over: set[Key] = field(default_factory=set)
    """The variants that the caller has seen and does not want."""
    untracked: str | None = None
    """Why the parts are not the whole story. Such an action always misses, and is never stored."""
    about: Callable[[], Mapping[str, str]] = dict
    """Gives what went into an opaque part, such as shapes. It is not keyed, and explains a miss."""
    counted: bool = True
    """False for what saves time and is no compile, such as a compiler's answers."""
    check: Check = field(default_factory=Check)
    exact_tools: bool = False
    """Set where the toolchain must be equal even for an entry in a package's layer."""
    request: RequestId = field(init=False)

    def __post_init__(self) -> None:
        self.request = request_id(self.parts)

    @property
    def kind(self) -> str:
        """As events have it."""
        return self.label.kind if self.counted else "note"

    def key(self, inputs: Inputs) -> Key:
        """The key of an entry that was built for this action from `inputs`."""
        groups = {group: sha256(data).hexdigest() for group, data in inputs.listings()}
        return entry_key(self.request, self.toolchain, self.abi, groups)
