import dataclasses


@dataclasses.dataclass(frozen=True)
class SaveReport:
    """How a save went, as this rank saw it. Times are in seconds. A daemon from before 0.3 leaves
    all but `folder`, `stall` and `prepare` at 0."""

    __module__ = "dcpd"

    folder: str
    stall: float
    """For how long the call kept the trainer; for `save`, until the save was staged."""
    prepare: float
    """Walking the state, with its `state_dict()` calls. The next four follow it in turn."""
    plan: float = 0
    """Waiting for the other ranks' calls, and for the plan."""
    copy: float = 0
    """Until it was staged."""
    write: float = 0
    """Until this node's files were synced."""
    commit: float = 0
    """Until it was durable, which waits for the other nodes' files."""
    bytes: int = 0
    """In the shard files of all ranks."""
    rank_bytes: int = 0

    @property
    def seconds(self) -> float:
        """From the call until it was durable."""
        return self.prepare + self.plan + self.copy + self.write + self.commit

    def __str__(self) -> str:
        phases = ("prepare", "plan", "copy", "write", "commit")
        times = ", ".join(f"{phase} {getattr(self, phase):.3f}" for phase in phases)
        return (
            f"saved {self.bytes / 1e6:,.1f} MB to {self.folder} in {self.seconds:.3f} s ({times}), "
            f"with a stall of {self.stall:.3f} s"
        )
