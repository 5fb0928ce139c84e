"""Which entries to remove, by age, count and size."""

from collections import Counter
from collections.abc import Sequence

from tfbuild.cache.store import Entry
from tfbuild.wheels import known_faults


def _expendability(entry: Entry) -> tuple[bool, bool, bool, float]:
    is_unmeasured = any(target.measured is False for target in entry.manifest.targets)
    return entry.yanked is not None, known_faults.has_faults(entry.manifest), is_unmeasured, -entry.created


def doomed(
    entries: Sequence[Entry], now: float, age: float | None, keep: int | None, size: int | None
) -> list[Entry]:
    """Chooses the entries to remove: first the yanked, then the faulty, the unmeasured and the oldest.

    `keep` counts among builds that could replace each other. An add-on goes when its full wheel does.
    """
    seen: Counter[object] = Counter()
    total, found = 0, []
    for entry in sorted(entries, key=_expendability):
        m = entry.manifest
        group = (
            m.name,
            m.tensorflow,
            m.python,
            m.arch,
            tuple(t.features for t in m.targets),
            m.cuda and m.cuda.capabilities,
            m.against and m.against.sha256,
        )
        seen[group] += 1
        is_doomed = (age is not None and now - entry.created > age) or (
            keep is not None and seen[group] > keep
        )
        total += 0 if is_doomed else entry.size
        if is_doomed or (size is not None and total > size):
            found.append(entry)
    gone, names = {entry.sha256 for entry in found}, {entry.filename for entry in found}
    orphans = (entry for entry in entries if entry.manifest.against and entry.manifest.against.sha256 in gone)
    return found + [entry for entry in orphans if entry.filename not in names]
