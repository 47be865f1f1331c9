"""Writes small folders, and reads a page back without a browser."""

import html
import json
import re

import yaml

from grpo.cli import main
from tests.evaluation.commands import write_rows


def write_run(folder, rows=(), responses=(), facts=(), **config):
    (folder / "rollouts").mkdir(parents=True)
    (folder / "run.json").write_text(json.dumps({"format_version": 1, "algorithm": "grpo", **dict(facts)}))
    (folder / "config.yaml").write_text(yaml.safe_dump({"output_dir": str(folder), **config}))
    write_rows(folder / "metrics.jsonl", rows)
    for step in {one["step"] for one in responses}:
        write_rows(folder / f"rollouts/step-{step:06d}.jsonl", [one for one in responses if one["step"] == step])
    return folder


def response(step, prompt, completion, reward, **more):
    return {
        "step": step,
        "group_id": prompt,
        "prompt_id": 0,
        "prompt": prompt,
        "completion": completion,
        "reward": reward,
        **more,
    }


class Page:
    def __init__(self, path, *runs):
        assert main(["report", *map(str, runs), "--output", str(path)]) == 0
        self.path, whole = path, path.read_text()
        self.text = whole[whole.index("<main>") : whole.index("</main>")]

    def section(self, name):
        return self.text.partition(f'<section id="{name}">')[2].partition("</section>")[0]

    def figures(self):
        """Those of the page's head: the value and what it was measured on, by the title."""
        found = re.findall(r"<dt>(.*?)</dt>(.*?)</div>", self.text)
        return {title: re.findall(r">([^<]+)</dd>", rest) for title, rest in found}

    def charts(self, section):
        """The traces, by the chart's title."""
        found = re.findall(r"<figcaption>(.*?)</figcaption>.*?json\">(.*?)</script>", self.section(section), re.S)
        return {html.unescape(title): json.loads(chart)["data"] for title, chart in found}

    def table(self, section, index=0):
        """The cells, by the row's name."""
        rows = re.findall(
            r"<tr>(.*?)</tr>", re.findall(r"<tbody>(.*?)</tbody>", self.section(section), re.S)[index], re.S
        )
        cells = (map(html.unescape, re.findall(r"<t[hd]>(.*?)</t[hd]>", row, re.S)) for row in rows)
        return {name: rest for name, *rest in cells}

    def collections(self):
        return json.loads(re.search(r"json\">(.*?)</script>", self.section("groups"))[1])
