"""A trainer that talks to the CUDA driver itself, so that it runs on a real or a simulated one."""

import ctypes

import torch
from dcpd import _native

INT32 = _native.dtype_number("int32")
CHUNK = 2 << 20
# The kinds of memory, with the transport that each is expected to take.
KINDS = {"plain": "ipc", "vmm": "vmm", "unexportable": "copy", "managed": "copy", "pool": "copy"}
_DEVICE, _PINNED, _POSIX_DESCRIPTOR, _READ_WRITE = 1, 1, 1, 3


class Gpu:
    def __init__(self, library, ordinal=0):
        self.driver, self.ordinal = ctypes.CDLL(str(library)), ordinal
        self.stream, context = ctypes.c_void_p(), ctypes.c_void_p()
        self._chunk_counts, self._in_use = {}, []
        self.call("cuInit", 0)
        self.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), ordinal)
        self.call("cuCtxPushCurrent_v2", context)
        self.call("cuStreamCreate", ctypes.byref(self.stream), 1)

    def call(self, name, *arguments):
        words = (ctypes.c_uint64(a) if isinstance(a, int) else a for a in arguments)
        result = getattr(self.driver, name)(*words)
        assert result == 0, f"{name} returned {result}"

    def _map_chunks(self, address, size, handle_types):
        count, handle = -(-size // CHUNK), ctypes.c_uint64()
        kind = (ctypes.c_int * 8)(_PINNED, handle_types, _DEVICE, self.ordinal)
        self.call("cuMemAddressReserve", ctypes.byref(address), count * CHUNK, 0, 0, 0)
        for number in range(count):
            self.call("cuMemCreate", ctypes.byref(handle), CHUNK, kind, 0)
            self.call("cuMemMap", address.value + number * CHUNK, CHUNK, 0, handle, 0)
            self.call("cuMemRelease", handle)
        access = (ctypes.c_int * 3)(_DEVICE, self.ordinal, _READ_WRITE)
        self.call("cuMemSetAccess", address, count * CHUNK, access, 1)
        self._chunk_counts[address.value] = count

    def put(self, tensor, kind="plain"):
        address = ctypes.c_uint64()
        if kind in ("vmm", "unexportable"):
            self._map_chunks(address, tensor.nbytes, _POSIX_DESCRIPTOR * (kind == "vmm"))
        else:
            name, *more = {
                "plain": ["cuMemAlloc_v2"],
                "managed": ["cuMemAllocManaged", 1],
                "pool": ["cuMemAllocAsync", self.stream],
            }[kind]
            self.call(name, ctypes.byref(address), tensor.nbytes, *more)
        self.call("cuMemcpyHtoDAsync_v2", address, tensor.data_ptr(), tensor.nbytes, self.stream)
        return address.value

    def put_later(self, address, tensor, microseconds):
        """Stands for a kernel that is still queued, and runs after this time."""
        self._put_after(address, tensor, ctypes.CDLL(None).usleep, microseconds)

    def put_when_released(self, address, tensor):
        """Stands for a kernel that stays queued until the returned function is called."""
        libc, semaphore = ctypes.CDLL(None), (ctypes.c_uint64 * 4)()
        self._in_use.append(semaphore)
        assert libc.sem_init(semaphore, 0, 0) == 0
        self._put_after(address, tensor, libc.sem_wait, semaphore)
        return lambda: libc.sem_post(semaphore)

    def _put_after(self, address, tensor, function, argument):
        self._in_use.append(pinned := tensor.clone())
        self.call("cuMemHostRegister_v2", pinned.data_ptr(), pinned.nbytes, 1)
        self.call("cuLaunchHostFunc", self.stream, function, argument)
        self.call("cuMemcpyHtoDAsync_v2", address, pinned.data_ptr(), pinned.nbytes, self.stream)

    def get(self, address, like):
        tensor = torch.empty_like(like)
        self.call("cuMemcpyDtoHAsync_v2", tensor.data_ptr(), address, tensor.nbytes, self.stream)
        self.call("cuStreamSynchronize", self.stream)
        return tensor

    def free(self, address):
        self.call("cuStreamSynchronize", self.stream)
        if count := self._chunk_counts.pop(address, 0):
            for number in range(count):
                self.call("cuMemUnmap", address + number * CHUNK, CHUNK)
            self.call("cuMemAddressFree", address, count * CHUNK)
        else:
            self.call("cuMemFree_v2", address)

    def state(self, address, views, on_host=None, shapes=None, offsets=None):
        """`views` of a host tensor stand for the same views of the allocation."""
        state, addresses = _native.State(), []
        for name, view in (views | (on_host or {})).items():
            leaf = state.add_tensor((name,), INT32, (shapes or {}).get(name, view.shape))
            stream = self.stream.value if name in views else None
            state.add_shard(leaf, (offsets or {}).get(name), view.shape, view.stride(), stream)
            addresses.append(address + 4 * view.storage_offset() if stream else view.data_ptr())
        state.set_data(addresses)
        return state


def views(block):
    """Several tensors in one allocation, as PyTorch's allocator packs them."""
    return {
        "dense": block[1:900],
        "columns": block[900:1000, 5:700],
        "transposed": block[1000:1020, :30].t(),
        "stepped": block[1020:1040].view(4, 5, -1)[:, 1:, ::100],
        "scalar": block[1040, 7],
    }


def connect(*place):
    """`place` is the attempt, rank, world size, coordinator and many_nodes of a larger job."""
    return _native.Client("gpu-test", *(place or (None, 0, 1)))


def save(client, state, folder):
    client.save(state, bytes(folder)).wait(_native.DONE)


def load(client, state, folder):
    client.load(state, _native.Source(bytes(folder)), None).wait(_native.DONE)
