import dataclasses


@dataclasses.dataclass(frozen=True)
class SaveReport:
    """How a save went, as this rank saw it. Times are in seconds."""

    __module__ = "dcpd"

    folder: str
    stall: float
    """How long the call blocked the trainer. For `save`, it counts until the save was staged."""
    prepare: float
    """The time to walk the state, with its `state_dict()` calls. `plan`, `copy`, `write` and
    `commit` follow it, in that order."""
    plan: float = 0
    """The time spent waiting for the other ranks' calls, and for the plan."""
    copy: float = 0
    """The time from the plan until the save was staged."""
    write: float = 0
    """The time from then until this node's files were synced."""
    commit: float = 0
    """The time from then until the save was durable, which includes waiting for the other nodes'
    files."""
    bytes: int = 0
    """The size of the shard files of all ranks. `rank_bytes` is that of this rank's."""
    rank_bytes: int = 0

    @property
    def seconds(self) -> float:
        """The time from the call until the save was durable."""
        return self.prepare + self.plan + self.copy + self.write + self.commit

    def __str__(self) -> str:
        phases = ("prepare", "plan", "copy", "write", "commit")
        times = ", ".join(f"{phase} {getattr(self, phase):.3f}" for phase in phases)
        return (
            f"saved {self.bytes / 1e6:,.1f} MB to {self.folder} in {self.seconds:.3f} s ({times}), "
            f"with a stall of {self.stall:.3f} s"
        )
