"""Our reading and writing of safetensors, against the library's, and the host's memory that a staged copy may take."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from grpo.runtime.host_memory import room_in_cgroups
from grpo.runtime.tensor_files import StoredSpan, StoredTensor, map_tensors, write_tensors


def test_the_library_reads_what_is_written_in_any_order_dtype_and_stride(tmp_path):
    tensors = {
        "odd": torch.arange(3, dtype=torch.uint8),
        "half": torch.randn(3, 5).bfloat16().T,
        "step": torch.tensor(7),
        "lone": torch.randn(4, 4)[:1, 1],
        "mask": torch.tensor([True, False, True]),
        "none": torch.empty(0, 3),
        "weight": torch.nn.Parameter(torch.randn(2, 3)),
    }
    write_tensors(tmp_path / "file", {name: one.to("meta") for name, one in tensors.items()}, tensors.items())
    torch.testing.assert_close(load_file(tmp_path / "file"), tensors, rtol=0, atol=0)
    save_file(
        {name: one.contiguous().clone() for name, one in load_file(tmp_path / "file").items()}, tmp_path / "theirs"
    )
    torch.testing.assert_close(map_tensors(tmp_path / "theirs")[0], tensors, rtol=0, atol=0)


@pytest.mark.parametrize(("given", "fault"), [({}, "lacks a"), ({"a": torch.ones(2).half()}, "a is torch.float16")])
def test_a_tensor_that_is_missing_or_of_another_kind_is_not_written_as_noise(tmp_path, given, fault):
    with pytest.raises(ValueError, match=fault):
        write_tensors(tmp_path / "file", {"a": torch.ones(2)}, given.items())


def test_every_span_is_read_from_the_parts_that_hold_it_and_no_other(tmp_path):
    whole = torch.randn(10)
    spans = []
    for elements in (range(4), range(4, 5), range(5, 10)):
        path = tmp_path / str(elements.start)
        save_file({"before": torch.ones(3), "w": whole[elements].clone()}, path)
        spans.append(StoredSpan(elements, path, map_tensors(path)[1]["w"]))
    stored = StoredTensor((2, 5), torch.float32, tuple(spans))
    assert stored.read().equal(whole.view(2, 5))
    for start in range(11):
        for stop in range(start, 11):
            assert stored.read(range(start, stop)).equal(whole[start:stop])
    spans[0].path.unlink()
    assert stored.read(range(4, 10)).equal(whole[4:])


@pytest.mark.parametrize(
    ("files", "rooms"),
    [
        ({}, []),
        (
            {
                "proc/self/cgroup": "0::/job/step\n",
                "sys/fs/cgroup/job/step/memory.max": "max\n",
                "sys/fs/cgroup/job/memory.max": "1000\n",
                "sys/fs/cgroup/job/memory.stat": "anon 300\nfile 650\nshmem 50\n",
            },
            [650],
        ),
        (
            {
                "proc/self/cgroup": "5:cpu,cpuacct:/\n4:memory:/docker/hidden\n",
                "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000\n",
                "sys/fs/cgroup/memory/memory.stat": "total_cache 900\ntotal_rss 100\n",
            },
            [900],
        ),
    ],
    ids=["no cgroups", "a batch job", "a container on cgroups v1"],
)
def test_a_control_groups_limit_counts_and_its_file_cache_does_not(tmp_path, files, rooms):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert room_in_cgroups(tmp_path) == rooms
