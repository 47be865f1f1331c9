"""A verifiers task set with a tool, which verifiers serves over MCP. Each right result earns 1."""

import verifiers.v1 as vf

__all__ = ["DoublingTaskset"]


class DoublingToolset(vf.Toolset[vf.ToolsetConfig]):
    TOOL_PREFIX = "sums"

    @vf.tool
    def double(self, number: int) -> int:
        """Doubles a number."""
        return 2 * number


class DoublingTask(vf.Task[vf.TaskData]):
    @classmethod
    def toolsets(cls, config):
        return [DoublingToolset(vf.ToolsetConfig())]

    @vf.reward
    async def results(self, trace: vf.Trace) -> float:
        results = [message.content for message in trace.branches[-1].messages if message.role == "tool"]
        return sum(vf.verify_boxed_math_answer(f"\\boxed{{{result}}}", "42") for result in results)


class DoublingTaskset(vf.Taskset[DoublingTask]):
    def load(self):
        return [DoublingTask(vf.TaskData(prompt="Double 21."))]


if __name__ == "__main__":
    DoublingToolset.run()
