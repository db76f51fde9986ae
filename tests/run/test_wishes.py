from drawbar.run.wishes import NOTHING, Vote, Wish, decide


def test_the_rank_that_is_furthest_on_sets_the_step_and_any_rank_the_deed():
    votes = [Vote(7, Wish(barriers=("a",), every_steps=0)), Vote(8, NOTHING), Vote(7, Wish(("b", "a"), True))]
    assert decide(votes) == Vote(8, Wish(barriers=("a", "b"), stop=True, every_steps=0))
