"""Input at each limit works. Input past it is refused within a cap on memory and CPU time."""

import resource
import struct

import dcpd
import pytest
import raw
import torch
from harness import INSTALLED, LONG, Ranks, assert_same, numbered, on_ranks, raises
from programs import Workout, status_of
from waiting import wait_until

GIB = 1 << 30


@pytest.fixture
def capped(start_daemon):
    """A daemon whose memory and CPU time the kernel limits."""
    daemon = start_daemon(program=INSTALLED)
    resource.prlimit(daemon.pid, resource.RLIMIT_DATA, (GIB // 2,) * 2)
    resource.prlimit(daemon.pid, resource.RLIMIT_CPU, (10, 11))
    return daemon


def nested(depth, wrap, leaf):
    for _ in range(depth):
        leaf = wrap(leaf)
    return leaf


STATES = {
    "dimensions": (64, lambda n: {"x": torch.ones([1] * n)}, "limit of 64"),
    "keys": (128, lambda n: nested(n, lambda inner: {"x": inner}, numbered(2)), "128"),
    "lists": (128, lambda n: {"x": nested(n - 1, lambda inner: [inner], numbered(2))}, "128"),
    "values": (128, lambda n: {"x": nested(n - 1, lambda inner: [inner], 1)}, "128"),
}


@pytest.mark.parametrize("name", STATES)
def test_a_state_at_a_limit_saves_and_one_past_it_does_not(capped, tmp_path, name):
    limit, make, message = STATES[name]

    @on_ranks(1)
    def _(rank):
        dcpd.save(make(limit), tmp_path)
        for beyond in (limit + 2, 100 * limit):
            with raises(message):
                dcpd.save(make(beyond), tmp_path)
        assert_same(dcpd.read(tmp_path), make(limit))


def test_a_state_that_contains_itself_in_any_way(capped, tmp_path):
    class SelfContaining:
        def state_dict(self):
            return {"me": self}

        def load_state_dict(self, state):
            pass

    def looped(container, put):
        put(container)
        return container

    loops = [
        looped({}, lambda d: d.update(a=d, b=d)),
        looped([], lambda items: items.extend([items, items])),
        looped([numbered(1)], lambda items: items.extend([(items,), items])),
        looped(dcpd.RankLocal(None), lambda local: setattr(local, "value", local)),
        SelfContaining(),
    ]

    @on_ranks(1, seconds=30)
    def _(rank):
        dcpd.save({"x": 1}, tmp_path)
        for loop in loops:
            for call in (dcpd.save, dcpd.load):
                with raises("contains itself"):
                    call({"x": loop}, tmp_path)


def test_sizes_past_a_limit(capped, tmp_path):
    @on_ranks(1)
    def _(rank):
        with raises("'x'.*over the limit of 4.0 PiB"):
            dcpd.save({"x": torch.zeros(1, dtype=torch.uint8).expand(2**52 + 1)}, tmp_path)
        assert "1 to 1048576 ranks" in raw.Client(capped, ranks=2**20 + 1).error_message()

        client = raw.Client(capped)
        client.socket.sendall(struct.pack("<I", GIB + 1))
        assert "over the limit of 1.0 GiB" in client.error_message()

        count, client = 2**24 + 1, raw.Client(capped)
        tree = {"paths": {"ends": [0] * count}, "types": bytes(count), "dims": bytes(count)}
        client.save(tmp_path, raw.pack_layout(tree, {}))
        assert "16777216" in client.error_message()


@pytest.mark.parametrize(
    ("name", "start", "size", "message"),
    [
        ("model.safetensors", struct.pack("<Q", 10**8 + 1) + b"{", GIB, "header"),
        ("model.safetensors.index.json", b"{", GIB + 1, "over the limit of 1.0 GiB"),
        ("model.safetensors.index.json", b"[" * 10**6, 10**6, "not valid JSON"),
        (".metadata", b"\x80\x04", 4 * GIB + 1, "over the limit of 4.0 GiB"),
        ("manifest.dcpd", None, 16 * GIB + 1, "over the limit of 16.0 GiB"),
    ],
    ids=["header", "index", "nesting", "metadata", "manifest"],
)
def test_files_past_a_limit(capped, tmp_path, name, start, size, message):
    @on_ranks(1)
    def _(rank):
        if not start:
            dcpd.save({"x": 1}, tmp_path)
        with (tmp_path / name).open("ab") as file:
            file.write(start or b"")
            file.truncate(size)
        with raises(f"{name}.*{message}"):
            dcpd.read(tmp_path)


def test_more_saves_in_flight_than_a_connection_may_have_wait(daemon, tmp_path):
    daemon.stall("fsync")

    def save(rank):
        for pending in [dcpd.async_save({"n": n}, tmp_path / str(n)) for n in range(270)]:
            pending.result()

    ranks = Ranks(1, save)
    try:
        wait_until(lambda: [job["in_flight"] for job in daemon.status()["jobs"]] == [256], 60)
    finally:
        daemon.mend()
        ranks.results()


@pytest.mark.parametrize("size", [pytest.param(GIB, marks=LONG)])
def test_values_over_a_gibibyte_are_refused(capped, tmp_path, size):
    @on_ranks(1)
    def _(rank):
        with raises("over the limit of 1.0 GiB; keep bulk data in tensors"):
            dcpd.save({"x": bytes(size)}, tmp_path)


@pytest.mark.parametrize("rows", [pytest.param(66_000, marks=LONG)])
def test_a_tensor_of_over_4_gib_and_2_to_the_32_elements(daemon, tmp_path, rows):
    def row(number):
        return (numbered(66_001) % 251 + number % 241).to(torch.uint8)

    @on_ranks(1, seconds=600)
    def _(rank):
        tensor = torch.empty(rows, 66_001, dtype=torch.uint8)
        kinds = [row(number) for number in range(241)]
        for number in range(rows):
            tensor[number] = kinds[number % 241]
        assert tensor.numel() > 2**32
        dcpd.save({"x": tensor, "after": numbered(3)}, tmp_path / "rows")
        dcpd.save({"x": tensor.view(-1)}, tmp_path / "flat")
        dcpd.export(tmp_path / "rows", tmp_path / "out")
        del tensor
        # The first is loaded into rows that have gaps between them.
        block = torch.empty(rows * 66_002, dtype=torch.uint8)
        flat, spaced = block[: rows * 66_001], block.view(rows, -1)[:, 1:]
        for name, target in (("rows", spaced), ("flat", flat), ("out", flat.view(rows, -1))):
            block.zero_()
            state = {"x": target} | ({} if name == "flat" else {"after": numbered(3) * 0})
            dcpd.load(state, tmp_path / name)
            found = target if target.dim() == 2 else target.view(rows, -1)
            assert all(found[number].equal(kinds[number % 241]) for number in range(rows))
            assert name == "flat" or state["after"].equal(numbered(3))


@pytest.mark.parametrize("count", [pytest.param(10_000_000, marks=LONG)])
def test_ten_million_tensors(start_daemon, tmp_path, count):
    daemon = start_daemon(program=INSTALLED)
    settings = {"tensors": count, "rows": 1, "columns": 1, "steps": 1, "attempts": 2}
    with Workout(tmp_path, daemon, {"DCPD_TIMEOUT": "10min"}, **settings) as run:
        run.finish(1500)
        assert run.steps("resumed") == [0, 1]
    print(f"\nthe daemon's peak: {status_of(daemon.pid, 'VmHWM') / 2**20:.1f} GiB")
