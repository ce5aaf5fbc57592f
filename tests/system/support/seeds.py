"""Inputs for tests/fuzz to start from, made by the product and its peers. Each function fills a
folder of its own, and returns the inputs."""

import collections
import struct

import dcpd
import torch
import torch.distributed.checkpoint as dcp
from cluster import spread_over
from dcpd import _values
from harness import ROOT, Ranks, numbered, sharded, write_hugging_face
from programs import INSTRUMENTED
from runs import state_at, train

VALUES = [
    None,
    2**70,
    "ü",
    [1, (2.5, b"x", True), {"a": {}, 3: [[]]}],
    collections.OrderedDict(b={1, 2}, c=range(3), d=1j),
    (torch.Size([2]), torch.float16, bytearray(2), collections.deque([1])),
]


def field(number, data):
    head, size = bytearray([number << 3 | 2]), len(data)
    while size >= 0x80:
        head.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*head, size]) + data


def fields_of(data):
    """Yields the number, the content and the whole encoding of each field of a valid message."""
    at = 0

    def varint():
        nonlocal at
        start = at
        while data[at] & 0x80:
            at += 1
        at += 1
        return sum((byte & 0x7F) << 7 * place for place, byte in enumerate(data[start:at]))

    while at < len(data):
        start, key = at, varint()
        content = None if key & 7 == 5 else varint()
        if key & 7:
            size = 4 if content is None else content
            content, at = data[at : at + size], at + size
        yield key >> 3, content, data[start:at]


def files_of(folder):
    files = (path for path in sorted(folder.iterdir()) if path.name != "manifest.dcpd")
    return b"".join(field(1, field(1, p.name.encode()) + field(2, p.read_bytes())) for p in files)


def manifest_of(folder):
    data = (folder / "manifest.dcpd").read_bytes()
    (size,) = struct.unpack_from("<I", data, 12)
    head, bodies = list(fields_of(data[16 : 16 + size])), data[20 + size :]
    seed = field(2, b"".join(whole for number, _, whole in head if number != 5))
    for section in (content for number, content, _ in head if number == 5):
        fields = {number: content for number, content, _ in fields_of(section)}
        size = fields.get(2, 0)
        seed, bodies = seed + field(2 + fields[1], bodies[:size]), bodies[size:]
    return seed


def small_state():
    tensors = {
        "w": sharded(numbered(4, 3).half(), 1),
        "empty": numbered(0, 2),
        "list": [numbered(1)],
    }
    return tensors | {"values": VALUES[:4], "nothing": {}}


def manifest(start_daemon, folder):
    start_daemon()
    state = lambda: small_state() | {"own": dcpd.RankLocal(numbered(2))}  # noqa: E731
    Ranks(2, lambda rank: dcpd.save(state(), folder)).results()
    return [manifest_of(saved) + files_of(saved) for saved in (folder, ROOT / "tests/formats/1")]


def safetensors(start_daemon, folder):
    fp8 = {
        "a.weight": torch.ones(5, 3).to(torch.float8_e4m3fn),
        "b": numbered(2, 1),
        "c": numbered(),
    }
    config = {"quantization_config": {"weight_block_size": [2, 2]}}
    write_hugging_face(folder / "fp8", fp8, {"a.weight_scale_inv": torch.ones(3, 2)}, config=config)
    fp4 = {"x_blocks": numbered(1, 2, 2, 16).byte(), "x_scales": numbered(1, 2, 2).byte()}
    write_hugging_face(folder / "fp4", fp4, index=False)

    def save(rank):
        writer = dcp.HuggingFaceStorageWriter(str(folder / "shards"), save_distributed=True)
        dcp.save({"w": sharded(numbered(4, 3).float())}, storage_writer=writer)

    Ranks(2, save).results()
    folders = {path.parent for path in folder.rglob("*.safetensors")}
    return [files_of(saved) for saved in sorted(folders)]


def torch_dcp(start_daemon, folder):
    state = lambda: small_state() | {"pair": (numbered(3, 2).T, {"a": 1.5})}  # noqa: E731
    Ranks(2, lambda rank: dcp.save(state(), checkpoint_id=folder) and None).results()
    return [files_of(folder)]


def values(start_daemon, folder):
    return [field(1, _values.encode(value, (), False)) for value in VALUES]


def config(start_daemon, folder):
    lines = (ROOT / "deploy" / "dcpd.conf").read_text().splitlines()
    settings = [line[1:] for line in lines if line[1:2].isalpha() and " = " in line]
    own = (
        "memory = 50% ; half\n[user ada]\nlisten = tcp:[::1]:7\nroot = a\n[User 1000]\nlinger: 3h\n"
    )
    texts = ["\n".join(settings), own]
    return [field(1, t.encode(way)) for t in texts for way in ("utf-8", "utf-8-sig")]


def received_messages(start_daemon, folder, nodes, work):
    """Returns the messages that each daemon receives during the work."""
    places = [folder / f"{work.__name__}-{node}" for node in range(nodes)]
    for place in places:
        place.mkdir()
        (place / "received").touch()
    daemons = [start_daemon(program=INSTRUMENTED, DCPD_TEST_FAULTS=str(place)) for place in places]
    Ranks(nodes, lambda rank: work(folder / work.__name__), spread_over(daemons)).results()
    return [(place / "received").read_bytes() for place in places]


def save_and_load(folder):
    dcpd.save(small_state(), folder)
    dcpd.load({"w": sharded(torch.zeros(4, 3))}, folder, strict=False)


def save_and_export(folder):
    dcpd.save({"w": sharded(numbered(4, 3))}, folder, export=folder / "out")


def snapshots(folder):
    state = state_at(0, rows=2)
    with dcpd.Checkpointer(folder, state, every=2, memory_every=1, keep=1) as saver:
        train(saver, state, saver.resume() + 1, 3)
        assert saver.resume() == 3


def frames(start_daemon, folder, nodes=1):
    works = (save_and_load, save_and_export, snapshots)
    return [seed for work in works for seed in received_messages(start_daemon, folder, nodes, work)]


def peers(start_daemon, folder):
    return frames(start_daemon, folder, 2)


TARGETS = {f.__name__: f for f in (frames, peers, manifest, values, safetensors, torch_dcp, config)}
