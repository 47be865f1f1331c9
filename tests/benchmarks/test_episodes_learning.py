import re
from statistics import fmean

import pytest

from benchmarks.episodes_learning import ENVIRONMENTS, ScrambledDoors, games_won
from grpo.envs import Doors

COLOURS = "red green blue yellow black white orange purple"
SEEDS = range(4000)
NOISE = 0.03  # nearly four standard errors of a share of that many games


def safe_colour(room):
    return re.search(r"(\w+) door is safe", room)[1]


def deadly_colour(room):
    return re.search(r"(\w+) door hides", room)[1]


def rewards(game, second_answer):
    """Of a player who passes the first room, and answers the second with a function of its text."""
    results = []
    for seed in SEEDS:
        room, *_ = game.step(safe_colour(game.reset(seed)))
        results.append(game.step(second_answer(room))[1])
    return results


def test_reading_wins_every_true_game_and_one_scrambled_game_in_eight():
    assert fmean(rewards(Doors(), safe_colour)) == 1
    assert fmean(rewards(ScrambledDoors(), safe_colour)) == pytest.approx(1 / 8, abs=NOISE)


@pytest.mark.parametrize(("first_choice", "true_share"), [(safe_colour, 1), (deadly_colour, 0)])
def test_a_scrambled_sign_tells_nothing_about_which_door_is_safe(first_choice, true_share):
    def answer(room):
        return f"{first_choice(room)} {COLOURS}"  # always opens a door

    assert fmean(rewards(Doors(), answer)) == true_share
    assert fmean(rewards(ScrambledDoors(), answer)) == pytest.approx(1 / 2, abs=NOISE)


def test_a_player_who_reads_no_reply_wins_the_same_half_of_the_games_in_both():
    blind = rewards(Doors(), lambda room: COLOURS)
    assert rewards(ScrambledDoors(), lambda room: COLOURS) == blind
    assert fmean(blind) == pytest.approx(1 / 2, abs=NOISE)


def test_the_control_keeps_the_first_room_and_repeats_by_seed():
    games = [Doors(), ScrambledDoors(), ScrambledDoors()]
    (room,) = {game.reset(seed=1) for game in games}
    true, scrambled, again = (game.step(safe_colour(room)) for game in games)
    assert true != scrambled == again


@pytest.mark.slow
def test_the_recipe_learns_to_read_the_replies():
    before, after = games_won(ENVIRONMENTS["true"], seed=0)
    best_without_replies = 1 / 2
    assert before < best_without_replies
    assert after > best_without_replies + 0.3
