import json

import yaml

from grpo.cli import main


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def command(name, folder, *flags, **settings):
    """The words of a command whose settings are in a file."""
    config = folder.with_name(f"{folder.name}.yaml")
    config.write_text(yaml.safe_dump({"precision": "fp32", "scoring": {"workers": 0}, **settings}))
    return [name, "--config", str(config), "--output_dir", str(folder), *map(str, flags)]


def results(name, folder, *flags, **settings):
    assert main(command(name, folder, *flags, **settings)) == 0
    return json.loads((folder / "results.json").read_text())


def error(capsys, name, folder, *flags, **settings):
    assert main(command(name, folder, *flags, **settings)) == 2
    return capsys.readouterr().err
