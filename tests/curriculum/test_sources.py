import pytest

from grpo.curriculum.sources import ShuffledTasks
from grpo.runtime.errors import UserError


def draw(source, count):
    return [source.next() for _ in range(count)]


def test_each_task_once_per_epoch_in_a_new_order():
    source = ShuffledTasks(range(20), seed=0)
    first, second = draw(source, 20), draw(source, 20)
    assert sorted(first) == sorted(second) == list(range(20))
    assert first not in (second, draw(ShuffledTasks(range(20), seed=1), 20))
    assert draw(ShuffledTasks(range(3), 0, shuffle=False), 4) == [0, 1, 2, 0]


def test_a_restored_source_goes_on_where_the_original_does():
    source, restored = ShuffledTasks(range(20), 0), ShuffledTasks(range(20), 0)
    draw(source, 27)
    restored.load_state_dict(source.state_dict())
    assert draw(restored, 30) == draw(source, 30)
    with pytest.raises(UserError, match="20 training prompts"):
        ShuffledTasks(range(21), 0).load_state_dict(source.state_dict())
