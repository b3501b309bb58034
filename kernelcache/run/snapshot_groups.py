"""The stored snapshots of one folder: the variants of a `FileGroup`, each with two files.

    folder.tar      the folder's files and links, with their modes and times
    contents.json   what `snapshots.py` or `driver_snapshots.py` notes of them

A snapshot never changes. One that has grown is a new variant, which takes the old one's place.
"""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace

from kernelcache.base.hashes import Key
from kernelcache.cache.action import VARIANT, Action
from kernelcache.cache.hit import Hit, Miss
from kernelcache.integrations import FileGroup
from kernelcache.store import tags
from kernelcache.store.records import Record

ARCHIVE, CONTENTS = "folder.tar", "contents.json"


class SnapshotGroup(FileGroup):
    """Unlike a framework's files, snapshots are searched by age, merged and replaced."""

    def prefer_newest(self) -> None:
        """The last one used is tried first, but a pull or an import may have brought a newer."""
        store = self._builds.store
        variants = store.variants(self._action.request)
        created = [(file.record.created, file.path) for file in variants if file.record]
        for _, path in sorted(each for each in created if each > created[0]):
            store.touch(path)

    def search(
        self, find: Callable[[Action], Hit | Miss], passed_over: set[Key]
    ) -> Iterator[Hit | Miss]:
        """Each one that fits, and then the miss. The caller may add to `passed_over` meanwhile."""
        action = replace(self._action, passed_over=passed_over)
        while isinstance(found := find(action), Hit):
            passed_over.add(found.record.key)
            yield found
        yield found

    def retire(self, keys: Collection[str], successor: str, *, alone: bool = False) -> None:
        """Remove those with these `keys`, if `successor` is stored.

        If it stands `alone`, the tag also forgets the others for its program and machine.
        """
        store, request = self._builds.store, self._action.request
        others = {file.record.key: file for file in store.variants(request) if file.record}
        ours = others.pop(Key(successor), None)
        if ours is None or ours.record is None:
            return
        gone = {Key(key) for key in keys if key != successor}
        if tag := self._builds.settings.tag:
            alike = {k for k, file in others.items() if _same_place(file.record, ours.record)}
            untagged = gone | alike if alone else gone
            tags.forget(store, tag, [tags.Member(request, key) for key in untagged])
        for key in others.keys() & gone:
            store.discard(others[key], ours.record)


def _same_place(one: Record | None, other: Record) -> bool:
    needs = [each and (each.toolchain, {**each.abi, VARIANT: ""}) for each in (one, other)]
    return needs[0] == needs[1]
