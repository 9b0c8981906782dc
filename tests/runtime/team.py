"""A controller with several pipelines of one stage each, whose plan can be changed as a deploy would."""

import json
from pathlib import Path

from .rig import Rig


class Team(Rig):
    """`entry` describes a pipeline, `activate` gives the controller a plan, and `start_node` runs a stage."""

    def __init__(self, folder, model, nodes, **common):
        layers = json.loads(Path(model, "config.json").read_text())["num_hidden_layers"]
        super().__init__(folder, model, [0, layers], standbys=[0] * (nodes - 1), **common)
        self._releases = 0

    def _identity(self, model):
        return {"name": f"org/{model.name}", "signature": model.name}

    def entry(self, index, model, *aliases):
        stage = {"addr": self.addrs[index], "host": f"h{index}", "precision": "f32", "device": "cpu"}
        return {
            "model": {**self._identity(model), "commit": None, "dir": str(model)},
            "aliases": aliases,
            "stages": [{**stage, "layers": self.layers[index]}],
        }

    def activate(self, *pipelines):
        """Start the controller, or else switch its release. Returns that release's name."""
        self._releases += 1
        release, file = f"r{self._releases}", self.folder / "plan.json"
        changes = {"pipelines": pipelines, "release": release, "plan_file": str(file)}
        self.controller = self.controller or self.start_controller(**changes)
        settings = json.loads((self.controller.folder / "config.json").read_text())
        (self.folder / "next.json").write_text(json.dumps({**settings, **changes}))
        (self.folder / "next.json").replace(file)
        return release

    def start_node(self, index, model, **changes):
        config = json.loads((model / "config.json").read_text())
        weights = sorted(map(str, model.glob("*.safetensors")))
        changes |= {"weights": weights, "plan_file": str(self.folder / f"plan-{index}")}
        return self.start_stage(index, model={**self._identity(model), "config": config}, **changes)

    def all_serving(self, release):
        return self.state(
            lambda state: state["release"] == release and all(one["serving"] for one in state["pipelines"])
        )
