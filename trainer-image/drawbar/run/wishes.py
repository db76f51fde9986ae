"""What a rank wants done between two steps, and what all the ranks' wishes add up to."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Wish:
    barriers: tuple[str, ...] = ()
    stop: bool = False
    save: bool = False
    every_steps: int | None = None  # a new interval; 0 for none
    not_finite: str = ""  # what was not, where and when


NOTHING = Wish()


@dataclass(frozen=True)
class Vote:
    step: int  # the rank can still act when this many steps are complete
    wish: Wish


def combine(wishes: list[Wish]) -> Wish:
    """One rank's wish is enough."""
    return Wish(
        barriers=tuple(dict.fromkeys(barrier for wish in wishes for barrier in wish.barriers)),
        stop=any(wish.stop for wish in wishes),
        save=any(wish.save for wish in wishes),
        every_steps=next((wish.every_steps for wish in wishes if wish.every_steps is not None), None),
        not_finite=min((wish.not_finite for wish in wishes if wish.not_finite), default=""),
    )


def decide(votes: list[Vote]) -> Vote:
    """The first step that no rank has gone past."""
    return Vote(max(vote.step for vote in votes), combine([vote.wish for vote in votes]))
