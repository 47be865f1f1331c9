import pytest

from grpo.runtime.errors import RunError, UserError
from grpo.runtime.supervisor import Supervisor


def test_each_process_has_its_own_row_of_restarts_which_useful_work_ends(capsys):
    supervisor = Supervisor(2, max_restarts=2)
    for number in (0, 1):
        assert not supervisor.all_have_started
        supervisor.note_ready(number)
    assert supervisor.all_have_started

    for number in (0, 1, 0):
        supervisor.note_loss(number, f"Server {number}", "it died")
    supervisor.note_useful_work(0)
    for number in (0, 1):
        supervisor.note_loss(number, f"Server {number}", "it died")
    with pytest.raises(RunError, match=r"^Server 1 is lost, after 2 restarts in a row: it hung\. Its log$"):
        supervisor.note_loss(1, "Server 1", "it hung", "Its log")

    assert supervisor.restarts == 5
    assert capsys.readouterr().out.splitlines() == [
        f"Server {number} is lost: it died. Its work will be sent again. Restart {in_a_row} of 2."
        for number, in_a_row in [(0, 1), (1, 1), (0, 2), (0, 1), (1, 2)]
    ]


def test_a_process_that_never_started_is_not_replaced():
    with pytest.raises(UserError, match=r"^Server 0 did not start: it refused its flags\.$"):
        Supervisor(1, max_restarts=3).note_loss(0, "Server 0", "it refused its flags", start_error=UserError)
