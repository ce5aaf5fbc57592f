"""dcpd and its peers, each at its best settings and with fsync. A contestant's save() returns
when the trainer may go on, with a future for when the checkpoint is durable."""

import concurrent.futures
import importlib.util
import logging
import os
import resource

import dcpd
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import workloads
from processes import cores_each
from stagers import stagers
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

# At import, so that it holds in the processes that peers start too.
logging.disable(logging.WARNING)


class Contestant:
    saves = loads = True
    in_background = True
    module = None  # that it needs

    def load(self, state, folder):
        raise NotImplementedError

    def close(self):
        pass


class Dcpd(Contestant):
    def __init__(self, lazy=False):
        self.lazy, self.loads = lazy, not lazy

    def save(self, state, folder):
        return dcpd.async_save(state, folder, lazy=self.lazy)

    def load(self, state, folder):
        dcpd.load(state, folder)


class TorchDcp(Contestant):
    """dcp.save and dcp.load, with a cached plan."""

    in_background = False

    def __init__(self, name="sync"):
        self.planner = dcp.DefaultSavePlanner(enable_plan_caching=True)
        self.planner._cached_plans_key += name

    def writer(self, folder):
        threads = min(cores_each(dist.get_world_size()), 8)
        return dcp.FileSystemWriter(folder, sync_files=True, thread_count=threads)

    def save(self, state, folder):
        done = concurrent.futures.Future()
        done.set_result(dcp.save(state, storage_writer=self.writer(folder), planner=self.planner))
        return done

    def load(self, state, folder):
        dcp.load(state, checkpoint_id=folder)


class TorchDcpAsync(TorchDcp):
    """dcp.async_save, with a stager that is reused. Its files are those of dcp.save."""

    loads, in_background = False, True

    def __init__(self, kind):
        super().__init__(kind.name)
        self.kind, self.group = kind, dist.new_group(backend="gloo")
        self.stagers = stagers(shared=kind == AsyncCheckpointerType.PROCESS)

    def save(self, state, folder):
        return dcp.async_save(
            state,
            storage_writer=self.writer(folder),
            planner=self.planner,
            process_group=self.group,
            async_checkpointer_type=self.kind,
            async_stager=next(self.stagers),
        )


def sync_all(folder):
    for path in (*folder.iterdir(), folder, folder.parent):
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


class TorchCheckpointing(Contestant):
    """Runs without a resharder, which is its fastest way. It has no fsync, so this adds one."""

    module = "torch_checkpointing"

    def __init__(self, in_background):
        self.in_background, self.loads = in_background, not in_background
        self.manager, self.syncer = None, concurrent.futures.ThreadPoolExecutor(1)

    def build(self):
        import torch_checkpointing as peer
        from torch_checkpointing.storage.filesystem import LocalFileSystemStorageConfig

        staging = peer.CheckpointStagerConfig(use_async_staging=False)
        saver = peer.SyncCheckpointSaverConfig()
        if self.in_background:
            saver = peer.AsyncCheckpointSaverConfig(staging_config=staging)
        saver.writer_config.file_write_max_threads = 2
        # Its direct writes are not aligned, which ext4 and XFS refuse.
        storage = LocalFileSystemStorageConfig(use_direct_io=False)
        return peer.CheckpointManager.Config(save=saver, storage_config=storage).build()

    def save(self, state, folder):
        self.manager = self.manager or self.build()
        written = self.manager.save(str(folder), state)

        def finish():
            if written:
                written.result()
            if dist.get_rank() == 0:
                sync_all(folder)

        synced = self.syncer.submit(finish)
        if not self.in_background:
            synced.result()
        return synced

    def load(self, state, folder):
        self.manager.load(str(folder), into=state)

    def close(self):
        if self.manager:
            self.manager.close()


class Safetensors(Contestant):
    """Each rank reads a file of its own shards, so it knows nothing of sharding."""

    saves = in_background = False
    module = "safetensors"

    def file(self, folder):
        return str(folder / f"{dist.get_rank()}.safetensors")

    def prepare(self, state, folder):
        from safetensors.torch import save_file

        folder.mkdir(exist_ok=True)
        save_file(dict(workloads.named_locals(state)), self.file(folder))
        dist.barrier()
        sync_all(folder)

    def open(self, file):
        import safetensors

        return safetensors.safe_open(file, "pt")

    def load(self, state, folder):
        with self.open(self.file(folder)) as file, torch.no_grad():
            for name, tensor in workloads.named_locals(state):
                tensor.copy_(file.get_tensor(name))


class FastSafetensors(Safetensors):
    module = "fastsafetensors"

    def open(self, file):
        import fastsafetensors

        return fastsafetensors.fastsafe_open([file], nogds=True)


CONTESTANTS = {
    "dcpd": Dcpd,
    "dcpd, lazy": lambda: Dcpd(lazy=True),
    "dcp.save, dcp.load": TorchDcp,
    "dcp.async_save, thread": lambda: TorchDcpAsync(AsyncCheckpointerType.THREAD),
    "dcp.async_save, process": lambda: TorchDcpAsync(AsyncCheckpointerType.PROCESS),
    "torch-checkpointing": lambda: TorchCheckpointing(in_background=False),
    "torch-checkpointing, async": lambda: TorchCheckpointing(in_background=True),
    "safetensors": Safetensors,
    "fastsafetensors": FastSafetensors,
}


def enter(names, tensors):
    """Returns the contestants that can run here, and why the others cannot."""
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (files, files))
    # Peers with a process of their own otherwise hold a few descriptors for each tensor.
    if 4 * tensors > files:
        torch.multiprocessing.set_sharing_strategy("file_system")
    entered, absent = {}, {}
    for name in names:
        contestant = CONTESTANTS[name]()
        if contestant.module and not importlib.util.find_spec(contestant.module):
            absent[name] = "it is not installed"
        else:
            entered[name] = contestant
    return entered, absent
