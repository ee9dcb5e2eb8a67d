"""Makes seeded calls of whichever `nixl` is found, and prints what each gave: nixl_script.py FIRST_SEED SEEDS

No choice depends on an address, so two implementations that agree print the same. The script keeps clear of what
docs/moving-from-nixl.md lists as different, much of which is undefined in NIXL.
"""

import os
import random
import sys
import time
import zlib
from functools import partial

import numpy as np
from nixl._api import nixl_agent, nixl_agent_config

PAGE, PAGES, STEPS = 512, 256, 600
HALF = PAGES // 2


class Side:
    def __init__(self, name, seed):
        self.name = name
        self.agent = nixl_agent(name, nixl_agent_config(enable_prog_thread=False, capture_telemetry=name == "a"))
        self.pool = np.frombuffer(random.Random(f"{seed}{name}").randbytes(PAGES * PAGE), np.uint8).copy()
        self.regions, self.lists, self.handles = [], [], []
        self.notifications_due = 0

    def has_all_notifications(self):
        return sum(map(len, self.agent.notifs.values())) == self.notifications_due

    def address(self, page):
        return self.pool.ctypes.data + page * PAGE


class Script:
    """Local pages are in the lower half of a pool and remote ones in the upper, so the two never overlap."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.sides = [Side(name, seed) for name in "abc"]

    def call(self, method, *arguments, show=lambda _: "", **keywords):
        try:
            given = method(*arguments, **keywords)
        except Exception as error:
            status = str(error).partition(":")[0] if type(error).__name__.startswith("nixl") else ""
            print(" ", method.__name__, "raised", type(error).__name__, status)
            return None
        print(" ", method.__name__, "gave", type(given).__name__, show(given))
        return given

    def is_wrong(self):
        return self.random.random() < 0.04

    def name_of(self, side):
        return "nobody" if self.is_wrong() else self.random.choice([side.name, side.name.encode()])

    def message(self):
        return self.random.choice([b"", b"", b"\0\xff", "né", self.random.randbytes(self.random.choice([1, 9000]))])

    def pages(self, side, is_remote, count):
        """Different pages, which are mostly registered."""
        half = range(HALF * is_remote, HALF * (1 + is_remote))
        known = [page for page in half if any(0 <= page - first < length for first, length in side.regions)]
        chosen = self.random.sample(known if len(known) >= count and not self.is_wrong() else half, count)
        return sorted(chosen) if self.random.random() < 0.5 else chosen

    def descriptors(self, agent, side, pages, lengths):
        rows = [(side.address(page), length, 0) for page, length in zip(pages, lengths, strict=True)]
        if self.is_wrong():
            rows[-1] = self.random.choice([(rows[-1][0], rows[-1][1], 1), (rows[-1][0], PAGES * PAGE + 1, 0)])
        form = self.random.choice([list, lambda it: np.array(it, np.uint64), lambda it: np.array(it, np.int64)])
        descs = agent.get_xfer_descs(form(rows), self.random.choice(["DRAM", "cpu"]))
        if self.random.random() < 0.2:
            descs = agent.deserialize_descs(agent.get_serialized_descs(descs))
        assert [descs[index] for index in range(descs.descCount())] == rows
        return descs

    def registered(self, side, regions):
        return side.agent.get_reg_descs(
            [(side.address(first), length * PAGE, 0, "") for first, length in regions], "DRAM"
        )

    def register(self, side, _):
        regions = []
        for first in self.random.sample(range(0, PAGES, 16), self.random.randint(1, 8)):
            end = min(first + self.random.choice([16, 16, 40, 128]), PAGES)
            others = [(start, start + length) for start, length in side.regions + regions]
            # They may overlap, but NIXL misses a region behind one that lies inside it.
            if all((start - first) * (stop - end) >= 0 and (start, stop) != (first, end) for start, stop in others):
                regions.append((first, end - first))
        if regions:
            self.call(side.agent.register_memory, self.registered(side, regions), show=lambda it: it.descCount())
            side.regions += regions

    def deregister(self, side, _):
        if self.random.random() < 0.3 or not side.regions:
            return self.call(side.agent.deregister_memory, self.registered(side, [(3, 1)]))
        # NIXL would go on using the region through its handles, and through the metadata that peers have.
        for other in self.sides:
            other.handles.clear()
            other.lists.clear()
            other.agent.remove_remote_agent(side.name)
        region = side.regions.pop(self.random.randrange(len(side.regions)))
        self.call(side.agent.deregister_memory, self.registered(side, [region]))

    def load(self, side, owner):
        if self.is_wrong():
            metadata = self.random.randbytes(40)
        elif owner.regions and self.random.random() < 0.2:
            some = self.registered(owner, [(3, 1)] if self.is_wrong() else self.random.sample(owner.regions, 1))
            metadata = self.call(owner.agent.get_partial_agent_metadata, some, True)
        else:
            metadata = owner.agent.get_agent_metadata()
        if metadata:
            self.call(side.agent.add_remote_agent, metadata, show=repr)

    def remove(self, side, owner):
        self.call(side.agent.remove_remote_agent, self.name_of(owner))

    def check(self, side, owner):
        descs = self.descriptors(side.agent, owner, self.pages(owner, True, 3), [PAGE] * 3)
        if owner is not side:
            self.call(
                side.agent.check_remote_metadata, self.name_of(owner), self.random.choice([None, descs]), show=repr
            )

    def prepare(self, side, owner):
        is_remote = self.random.random() < 0.6
        owner, name = (owner, self.name_of(owner)) if is_remote else (side, self.random.choice(["", "NIXL_INIT_AGENT"]))
        if self.random.random() < 0.5:
            count = self.random.randint(1, 40)
            descs = self.descriptors(side.agent, owner, self.pages(owner, is_remote, count), [PAGE] * count)
        else:
            blocks = sorted({page // 16 for page in self.pages(owner, is_remote, 4)})
            runs = [(owner.address(16 * block), PAGE, 0, self.random.choice([1, 2]) * PAGE, 8) for block in blocks]
            if self.is_wrong():
                runs[0] = (*runs[0][:3], *self.random.choice([(PAGE - 1, 8), (PAGE, 0), (PAGE, PAGES + 1)]))
            descs, count = np.array(runs, np.uint64), 8 * len(runs)
        if handle := self.call(side.agent.prep_xfer_dlist, name, descs, "DRAM"):
            side.lists.append((handle, count, owner if is_remote else None))

    def select(self, side, _):
        ours, theirs = ([it for it in side.lists[-8:] if bool(it[2]) == is_remote] for is_remote in (False, True))
        if not ours or not theirs:
            return
        (local, local_count, _), (remote, remote_count, owner) = self.random.choice(ours), self.random.choice(theirs)
        count = self.random.randint(1, min(local_count, remote_count))
        columns = [self.random.sample(range(limit), count) for limit in (local_count, remote_count)]
        if self.random.random() < 0.5:
            columns = [sorted(column) for column in columns]
        if self.is_wrong():
            columns[1] = self.random.choice([[], [*columns[1], 0], [*columns[1][1:], remote_count], [-1] * count])
        if self.is_wrong():
            local, remote = remote, local
        form = self.random.choice([list, tuple, *(partial(np.array, dtype=kind) for kind in ("i2", "i4", "i8"))])
        operation, message = self.random.choice(["READ", "WRITE"]), self.message()
        handle = self.call(
            side.agent.make_prepped_xfer, operation, local, form(columns[0]), remote, form(columns[1]), message
        )
        self.keep(side, owner, handle, message)

    def initialize(self, side, owner):
        count = self.random.choice([1, 1, 5, 30])
        lengths = [self.random.choice([PAGE, PAGE, 1, 77]) for _ in range(count)]
        local = self.descriptors(side.agent, side, self.pages(side, False, count), lengths)
        remote = self.descriptors(side.agent, owner, self.pages(owner, True, count), lengths)
        if self.is_wrong():
            remote.addDesc(remote[0])
        operation, message = "read" if self.is_wrong() else self.random.choice(["READ", "WRITE"]), self.message()
        handle = self.call(side.agent.initialize_xfer, operation, local, remote, self.name_of(owner), notif_msg=message)
        self.keep(side, owner, handle, message)

    def keep(self, side, owner, handle, message):
        if handle:
            side.handles.append([handle, owner, message])
            if self.random.random() < 0.2:
                self.call(side.agent.check_xfer_state, handle)
                self.call(side.agent.get_xfer_telemetry, handle)
            self.post(side, owner, side.handles[-1])

    def post(self, side, _, kept=None):
        if not side.handles:
            return
        kept, message = kept or self.random.choice(side.handles), self.message()
        handle, owner, _ = kept
        if self.call(side.agent.transfer, handle, message):
            self.wait_until(lambda: side.agent.check_xfer_state(handle) == "DONE")
            kept[2] = message or kept[2]
            owner.notifications_due += bool(kept[2])
            self.call(side.agent.get_xfer_telemetry, handle, show=lambda it: it.totalBytes)
            print("  moved", [zlib.crc32(each.pool) for each in self.sides])

    def release(self, side, _):
        for kept, method in (
            (side.handles, side.agent.release_xfer_handle),
            (side.lists, side.agent.release_dlist_handle),
        ):
            if kept:
                handle = kept.pop(self.random.randrange(len(kept)))[0]
                self.call(method, handle)
                self.call(method, handle)

    def notify(self, side, owner):
        def send_notif():
            side.agent.send_notif(self.name_of(owner), self.message())
            owner.notifications_due += 1

        self.call(send_notif)

    def take_notifications(self, side, _):
        for name, messages in sorted(side.agent.notifs.items()):
            print("  from", repr(name), [zlib.crc32(message) for message in messages])
        self.call(side.agent.check_remote_xfer_done, "a", b"n", show=repr)
        side.agent.notifs.clear()
        side.notifications_due = 0

    def run(self):
        weights = {self.register: 3, self.deregister: 0.4, self.load: 8, self.remove: 0.7, self.check: 2}
        weights |= {self.prepare: 8, self.select: 8, self.initialize: 6, self.post: 3, self.release: 1}
        weights |= {self.notify: 2, self.take_notifications: 2}
        for number in range(STEPS):
            step = self.register if number < 6 else self.random.choices(list(weights), list(weights.values()))[0]
            side, owner = self.random.choice(self.sides), self.random.choice(self.sides)
            print(number, step.__name__, side.name, owner.name)
            step(side, owner)
            # NIXL may lose a notification that is on its way when its sender removes the receiver.
            self.wait_until(lambda: all(each.has_all_notifications() for each in self.sides))

    def wait_until(self, is_done):
        """NIXL's agents have no threads here, and make progress when they are asked for notifications."""
        deadline = time.monotonic() + 20
        while not is_done():
            assert time.monotonic() < deadline, "it never came"
            for side in self.sides:
                side.agent.update_notifs()
            os.sched_yield()


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    print("on", nixl_agent.__module__.partition(".")[0])
    for seed in range(first, first + count):
        print("seed", seed)
        Script(seed).run()
    sys.stdout.flush()
    # NIXL can crash while the interpreter finalises.
    os._exit(0)
