"""The loop of a resume, which tries the steps that libdcp offers."""

from typing import Any

from . import _native
from ._errors import CheckpointError
from ._initial_weights import Load
from ._job import Job
from ._messages import warn


def resume_from_offers(job: Job, state: Any, step: int | None, load: Load) -> _native.Offer | None:
    """Loads the first step on offer that is not damaged, and returns it. Returns None if the root
    has no step."""
    with job.calling():
        with job.preparing():
            pass
        job.client.begin_resume(step)
        offer = job.client.next_offer()
        while offer:
            try:
                load(state, offer.folder)
                break
            except CheckpointError as error:
                failed, damaged = offer, job.client.count_damaged()
                offer = job.client.next_offer()
                if not offer:
                    raise
                if job.client.count_damaged() > damaged:
                    warn(
                        f"DAMAGED CHECKPOINT: {failed.describe()} does not load, so the run goes "
                        f"back to {offer.describe()}. The cause: {error}",
                        RuntimeWarning,
                        stacklevel=3,
                    )
        job.client.end_resume()
    return offer
