"""When a lost process is replaced: a vLLM server, a Ray rollout worker, or one of SAC's collectors."""

from grpo.runtime.console import warn
from grpo.runtime.errors import RunError


class Supervisor:
    """Decides, for each process of a numbered group, whether its loss leads to a replacement or ends the run.

    A process that never became ready is not replaced, since another would fail in the same way. Otherwise it is
    replaced up to `max_restarts` times in a row. Doing useful work ends the row, so a long run outlives any number of
    separate faults. The owner starts the replacement, and sends the lost work again.
    """

    def __init__(self, count: int, max_restarts: int) -> None:
        self.restarts = 0  # of all the processes, for the metrics
        self._max_restarts = max_restarts
        self._was_ready = [False] * count
        self._restarts_in_a_row = [0] * count

    @property
    def all_have_started(self) -> bool:
        return all(self._was_ready)

    def note_ready(self, number: int) -> None:
        """Records that the process has started, and can take work."""
        self._was_ready[number] = True

    def note_useful_work(self, number: int) -> None:
        """Records that the process has done work that was kept, which ends its row of restarts."""
        self._restarts_in_a_row[number] = 0

    def note_loss(
        self, number: int, name: str, cause: str, post_mortem: str = "", start_error: type[Exception] = RunError
    ) -> None:
        """Returns if the process is to be replaced, and otherwise raises the error that ends the run.

        Args:
            number: Its place in the group, which its replacement takes.
            name: What messages call it.
            cause: Why it is taken to be lost, as a clause.
            post_mortem: What helps to find the fault, such as the end of its log.
            start_error: What to raise if it never became ready.
        """
        limit = self._max_restarts
        if not self._was_ready[number]:
            raise start_error(f"{name} did not start: {cause}. {post_mortem}".rstrip())
        if self._restarts_in_a_row[number] == limit:
            raise RunError(f"{name} is lost, after {limit} restarts in a row: {cause}. {post_mortem}".rstrip())
        self._restarts_in_a_row[number] += 1
        self.restarts += 1
        in_a_row = self._restarts_in_a_row[number]
        warn(f"{name} is lost: {cause}. Its work will be sent again. Restart {in_a_row} of {limit}.")
