"""The shipped notebook, on a real kernel."""

import nbformat
import pytest
from jupyter_client import KernelManager

from tests.runs import ROOT, metrics, wait_for


@pytest.fixture
def kernel(tmp_path):
    manager = KernelManager(kernel_name="python3")
    manager.start_kernel(cwd=tmp_path)
    client = manager.client()
    client.start_channels()
    client.wait_for_ready(120)
    yield manager, client
    client.stop_channels()
    manager.shutdown_kernel(now=True)


@pytest.mark.slow
def test_a_cell_is_interrupted_the_model_is_looked_at_and_training_goes_on(kernel, tiny_model, tmp_path):
    manager, client = kernel
    cells = nbformat.read(ROOT / "recipes/notebooks/sums.ipynb", 4).cells
    names, data, make, train, look, save = (cell.source for cell in cells if cell.cell_type == "code")
    log = tmp_path / "runs/notebook/metrics.jsonl"

    def run(*sources):
        for source in sources:
            reply = client.execute(source, reply=True, timeout=300)["content"]
            assert reply["status"] == "ok", "\n".join(reply["traceback"])

    run(names, f"model_id, max_steps = {tiny_model!r}, 10_000", data, make)
    client.execute(train, stop_on_error=False)
    wait_for(lambda: log.exists() and log.read_text().count("\n") > 2)
    manager.interrupt_kernel()
    assert client.get_shell_msg(timeout=120)["content"]["ename"] in ("Interrupted", "KeyboardInterrupt")
    stopped_at = metrics(log.parent)[-1]["step"]
    assert (log.parent / f"checkpoints/step-{stopped_at}").is_dir()
    run(look, f"trainer.args.max_steps = {stopped_at + 2}", train, look, save)
    assert [row["step"] for row in metrics(log.parent)] == list(range(stopped_at + 3))
    assert (log.parent / "adapter/adapter_model.safetensors").exists()
