"""Who owns a job's folder, and who may take it over."""

from dataclasses import dataclass, replace

from drawbar.signs import FatalError

_FORMER_OWNERS = 32


@dataclass(frozen=True)
class Owner:
    """A script that runs outside any job has no name and no UID."""

    job: str = ""
    uid: str = ""
    created: float = 0
    attempt: int = 0
    former_uids: tuple[str, ...] = ()
    rewound_to: int | None = None

    @property
    def title(self) -> str:
        return f"job {self.job}" if self.job else "a script outside any job"


def succeed(owner: Owner, claimant: Owner) -> tuple[Owner, str]:
    """The record that follows `owner`'s and a note for users, unless `claimant` is the older of the two.

    Whether a job of another name still lives is for the caller to find out.
    """
    record = replace(claimant, former_uids=owner.former_uids, rewound_to=owner.rewound_to)
    if claimant.uid == owner.uid:
        if claimant.attempt < owner.attempt:
            raise FatalError("Superseded", f"attempt {owner.attempt} has started; this is {claimant.attempt}")
        return record, ""
    same_name = claimant.job == owner.job
    # Creation times are whole seconds, so they alone cannot order two jobs.
    if claimant.uid in owner.former_uids or (same_name and claimant.created < owner.created):
        successor = f"a newer {owner.title}" if same_name else owner.title
        raise FatalError("FolderInUse", f"{successor} has taken over the checkpoint folder")
    if owner.uid:
        record = replace(record, former_uids=(*owner.former_uids, owner.uid)[-_FORMER_OWNERS:])
    return (
        record,
        f"the folder was written by {'an earlier job of the same name' if same_name else owner.title}",
    )
