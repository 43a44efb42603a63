"""A seeded slice of the random programs. `python -m programs FIRST COUNT` runs any other."""

import inspect

import programs
import pytest


@pytest.mark.parametrize("first", range(0, 120, 40))
def test_random_programs_are_right_or_raise(first, each_way):
    trials = [programs.trial(seed) for seed in range(first, first + 40)]
    assert [description for verdict, description in trials if verdict == "differs"] == []
    # Raising is allowed, so a product or a grammar that always raised would pass without this.
    assert sum(verdict == "equal" for verdict, _ in trials) >= 25


def test_a_program_has_its_source():
    program = programs.Program.draw(0)
    assert inspect.getsource(program.function()) == program.source
