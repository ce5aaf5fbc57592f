"""What each rank of the benchmark does. Every time is the slowest rank's."""

import collections
import concurrent.futures
import ctypes
import gc
import os
import shutil
import statistics
import time
import warnings

import contestants
import dcpd
import torch
import torch.distributed as dist
import workloads
from floors import DEPTHS, Floors
from processes import cores_each, memory_available

# The first saves touch memory and fill caches.
WARM_UP = 2
# Seconds of training before a Checkpointer's first save.
TRAINING = 5


def join(rank, options, port):
    warnings.simplefilter("ignore")
    torch.set_num_threads(cores_each(options.ranks))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    dist.init_process_group("gloo", rank=rank, world_size=options.ranks)
    torch.manual_seed(rank)


def leave(results, found):
    if dist.get_rank() == 0:
        results.put(found)
    dist.barrier()
    dist.destroy_process_group()


def cpu_seconds():
    """The CPU time of this rank. Rank 0 adds that of the daemon, from its CPU clock."""
    daemon = int(os.environ.get("BENCH_DAEMON", 0)) if dist.get_rank() == 0 else 0
    return time.process_time() + (time.clock_gettime(~daemon << 3 | 2) if daemon else 0)


def python_step():
    """Stands for a training step that is bound by the interpreter."""
    total = 0
    for number in range(20_000):
        total += number * number % 7
    return total


class Run:
    def __init__(self, options, workload, scale=None, with_floors=True):
        self.root, self.workload = options.folder, workload
        self.scale = options.scale if scale is None else scale
        self.state = workloads.build(workload, self.scale)
        self.tensors = workloads.local_tensors(self.state)
        self.version = 0
        workloads.fill(self.state)
        if with_floors:
            self.floors = Floors(self.tensors)
            self.kernels = self.floors.kernels()
        self.times = collections.defaultdict(list)

    def gather(self, operation, *numbers):
        gathered = torch.tensor(numbers, dtype=torch.float64)
        dist.all_reduce(gathered, operation)
        return gathered.tolist()

    def slowest(self, *seconds):
        return self.gather(dist.ReduceOp.MAX, *seconds)

    def costs(self, function, *arguments):
        """The slowest rank's seconds, and all ranks' seconds of CPU."""
        dist.barrier()
        cpu, start = cpu_seconds(), time.perf_counter()
        function(*arguments)
        seconds, cpu = time.perf_counter() - start, cpu_seconds() - cpu
        return self.slowest(seconds)[0], self.gather(dist.ReduceOp.SUM, cpu)[0]

    def timed(self, function, *arguments):
        dist.barrier()
        start = time.perf_counter()
        function(*arguments)
        return self.slowest(time.perf_counter() - start)[0]

    def drop_cached(self, folder):
        for path in folder.iterdir() if dist.get_rank() == 0 else ():
            with open(path, "rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def remove(self, folder):
        """Syncs afterwards, so that the next contestant does not pay for the deletion."""
        dist.barrier()
        if dist.get_rank() == 0:
            shutil.rmtree(folder)
            os.sync()
        dist.barrier()

    def measure_floors(self):
        folder, writes, reads = self.root / "floor", [], []
        for depth in DEPTHS:
            folder.mkdir(exist_ok=True)
            writes.append(self.costs(self.floors.disk, folder, True, depth))
            reads.append(self.timed(self.floors.disk, folder, False, depth))
            self.remove(folder)
        copy = min(self.costs(self.floors.copy, kernel) for kernel in self.kernels)
        self.times["floor", "stall"].append(copy[0])
        self.times["floor", "durable"].append(min(writes)[0])
        self.times["floor", "load"].append(min(reads))
        self.times["floor", "cpu"].append(copy[1] + min(writes)[1])

    def measure_fio(self):
        folder = self.root / "fio"
        folder.mkdir(exist_ok=True)
        for what in ("durable", "load"):
            dist.barrier()
            if seconds := self.slowest(self.floors.fio(folder, what == "durable") or 0)[0]:
                self.times["fio", what].append(seconds)
        self.remove(folder)

    def measure_save(self, name, contestant, folder):
        def save():
            start = time.perf_counter()
            pending = contestant.save(self.state, folder)
            stalls.append(time.perf_counter() - start)
            pending.result()

        stalls = []
        durable, cpu = self.costs(save)
        self.times[name, "stall"] += self.slowest(*stalls)
        self.times[name, "durable"].append(durable)
        if name.startswith("dcpd"):
            self.times[name, "cpu"].append(cpu)

    def measure_load(self, name, contestant, folder, state=None, what="load"):
        """Loads into the saved tensors, unless others are given."""
        state = state or self.state
        for tensor in workloads.local_tensors(state):
            tensor.zero_()
        self.drop_cached(folder)
        self.times[name, what].append(self.timed(contestant.load, state, folder))
        assert workloads.holds(state, self.version), f"{name} loaded wrong bytes"

    def measure_slowdown_floor(self):
        folder = self.root / "floor"
        folder.mkdir(exist_ok=True)
        with concurrent.futures.ThreadPoolExecutor(1) as writer:
            write = (self.floors.disk, folder, True, DEPTHS[0])
            self.measure_slowdown("floor", lambda: writer.submit(*write), folder)

    def measure_slowdown(self, name, save, folder):
        """How much longer steps take while a save is written, and the seconds that this costs."""

        def step_time():
            start = time.perf_counter()
            for _ in range(200):
                python_step()
            return (time.perf_counter() - start) / 200

        dist.barrier()
        before = step_time()
        dist.barrier()
        pending = save()
        steps, start = 0, time.perf_counter()
        while not pending.done() or not steps:
            python_step()
            steps += 1
        elapsed = time.perf_counter() - start
        pending.result()
        dist.barrier()
        undisturbed = steps * statistics.mean((before, step_time()))
        slowdown, lost = self.slowest(elapsed / undisturbed - 1, elapsed - undisturbed)
        self.times[name, "slowdown"].append(slowdown)
        self.times[name, "lost"].append(lost)
        self.remove(folder)

    def measure(self, name, contestant, number, in_full=False):
        """Of the rounds that warm up, the last one loads too."""
        folder, loading = self.root / "checkpoint", number >= WARM_UP - 1
        in_full &= number >= WARM_UP
        if contestant.saves:
            self.measure_save(name, contestant, folder)
        elif loading:
            contestant.prepare(self.state, folder)
        else:
            return
        if loading and contestant.loads:
            self.measure_load(name, contestant, folder)
        if in_full and name in ("dcpd", "dcp.save, dcp.load"):
            columns = workloads.build(self.workload, self.scale, dim=1)
            self.measure_load(name, contestant, folder, columns, "columns")
            del columns
        self.remove(folder)
        if in_full and contestant.in_background and "lazy" not in name:
            self.measure_slowdown(name, lambda: contestant.save(self.state, folder), folder)
        self.make_room()

    def make_room(self):
        """Peers leave copies of the state as garbage. Freed memory is quicker to use again than
        fresh, so it goes back to the system only when that runs short."""
        if self.workload != "small":
            gc.collect()
        if memory_available() < 3 * workloads.bytes_of(self.workload, self.scale):
            ctypes.CDLL(None).malloc_trim(0)

    def next_version(self):
        self.version += 1
        workloads.fill(self.state, self.version)

    def summary(self, rounds):
        return {
            "bytes": workloads.bytes_of(self.workload, self.scale),
            "tensors": len(self.tensors),
            "times": {key: seconds[-rounds:] for key, seconds in self.times.items()},
        }


def compare(rank, options, port, results, workload, rounds):
    """Every contestant in turn, round after round."""
    join(rank, options, port)
    run = Run(options, workload)
    entered, absent = contestants.enter(options.contestants, len(run.tensors))
    model, optimizer = workloads.as_objects(run.state)
    for number in range(WARM_UP + rounds):
        warm = number >= WARM_UP
        run.next_version()
        if warm and workload == "dense":
            run.measure_fio()
            run.measure_slowdown_floor()
        if warm:
            seconds = run.timed(lambda: (model.state_dict(), optimizer.state_dict()))
            run.times["state_dict()", "stall"].append(seconds)
            # Last, and so next to dcpd's turn: a shared machine's speed drifts within seconds.
            run.measure_floors()
        for name, contestant in entered.items():
            run.measure(name, contestant, number, in_full=workload == "dense")
        if rank == 0 and workload != "small":
            print(f"{workload}: round {number + 1} of {WARM_UP + rounds}", flush=True)
    for contestant in entered.values():
        contestant.close()
    leave(results, run.summary(rounds) | {"absent": absent})


def first_save(rank, options, port, results, name):
    """Measures in processes, and with a daemon, that have done nothing else."""
    join(rank, options, port)
    run = Run(options, "dense", with_floors=False)
    entered, _ = contestants.enter([name], len(run.tensors))
    for contestant in entered.values():
        run.measure_save(name, contestant, options.folder / "first")
        if name == "dcpd":
            run.measure_load(name, contestant, options.folder / "first")
        run.remove(options.folder / "first")
        contestant.close()
    leave(results, run.summary(1))


def scheduled_saves(rank, options, port, results, until_first):
    """A new Checkpointer, with a new daemon, that saves after `until_first` seconds of training,
    and then after each few seconds."""
    join(rank, options, port)
    run = Run(options, "dense", with_floors=False)
    folder = options.folder / "scheduled"
    with dcpd.Checkpointer(folder, run.state, every=2, keep=1) as checkpointer:
        for step in range(2, 10, 2):
            checkpointer.step(step - 1)
            end = time.perf_counter() + (until_first if step == 2 else TRAINING)
            while time.perf_counter() < end:
                python_step()
            name = f"first save, after {until_first} s" if step == 2 else "later saves"
            run.times[name, "stall"].append(run.timed(checkpointer.step, step))
    run.measure_load("first save", contestants.Dcpd(), folder / f"step-{step}")
    del run.times["first save", "load"]
    run.remove(folder)
    leave(results, run.summary(step))


def alone(rank, options, port, results, workload, scale, rounds):
    """dcpd by itself, at another size."""
    join(rank, options, port)
    run = Run(options, workload, scale, with_floors=False)
    for number in range(WARM_UP + rounds):
        run.measure("dcpd", contestants.Dcpd(), number)
    leave(results, run.summary(rounds))
