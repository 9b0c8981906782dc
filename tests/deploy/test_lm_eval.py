"""lm-eval, unchanged, scores a deployed model as its own transformers backend does."""

import json
import subprocess
import sys
import sysconfig
from pathlib import Path

import huggingface_hub
import pytest
import yaml

from .project import SMOL, Project, node

pytestmark = [pytest.mark.hosts, pytest.mark.long]
FACTS = [
    ("The capital of France is", "Paris", "Berlin"),
    ("Water freezes at zero degrees", "Celsius", "north"),
    ("One, two, three,", "four", "seven"),
    ("The largest city of Switzerland is", "Zürich", "Geneva"),
    ("A week has seven", "days", "hours"),
    ("The opposite of cold is", "hot", "ice"),
    ("Kangaroos live in", "Australia", "the wild"),
    ("Twelve times twelve is", "144", "twelve"),
]
TASKS = {
    "choice": {"output_type": "multiple_choice", "doc_to_choice": "options", "doc_to_target": 0},
    "next": {"output_type": "loglikelihood", "doc_to_target": " {{answer}}"},
    "whole": {"output_type": "loglikelihood_rolling", "doc_to_target": "{{start}} {{answer}}."},
    "write": {
        "output_type": "generate_until",
        "doc_to_target": " {{answer}}",
        "generation_kwargs": {"until": [".", ",", "\n"], "max_gen_toks": 8, "do_sample": False},
    },
}


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """An environment on top of ours, where lm-eval's packages would slow each import of transformers."""
    folder = tmp_path_factory.mktemp("lm-eval")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    (packages / "ours.pth").write_text(sysconfig.get_path("purelib"))
    install = ["-m", "pip", "install", "--quiet", "--no-compile", "lm-eval[api]==0.4.13", "accelerate"]
    subprocess.run([folder / "bin/python", *install], check=True)
    return folder / "bin/python"


def write_tasks(folder):
    folder.mkdir()
    rows = [{"start": start, "answer": right, "options": [right, wrong]} for start, right, wrong in FACTS]
    (folder / "facts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(folder / "facts.jsonl")}}}
    for name, settings in TASKS.items():
        task = {"task": name, **data, "test_split": "test", "doc_to_text": "{{start}}", **settings}
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(task))


def evaluate(project, python, backend, arguments, **env):
    """Each task's scores, and all that the model gave for each of its questions."""
    out = project.folder / backend
    project.run(
        python,
        *("-m", "lm_eval", "--model", backend, "--model_args", arguments, "--batch_size", 4),
        *("--tasks", *(f"tasks/{name}.yaml" for name in TASKS), "--device", "cpu"),
        *("--log_samples", "--output_path", out),
        env={"HF_HOME": str(project.folder / "hf"), "HF_HUB_OFFLINE": "1", **env},
    )
    [summary] = out.glob("*/results_*.json")
    scores = {
        (task, name): value
        for task, found in json.loads(summary.read_text())["results"].items()
        for name, value in found.items()
        if isinstance(value, float) and "stderr" not in name
    }
    given = {}
    for task in TASKS:
        [samples] = out.glob(f"*/samples_{task}_*.jsonl")
        given[task] = [json.loads(line)["filtered_resps"] for line in samples.read_text().splitlines()]
    return scores, given


def test_lm_eval_scores_a_deployed_model_as_its_transformers_backend_does(make_bed, cache, python, tmp_path):
    model = huggingface_hub.snapshot_download(SMOL, allow_patterns=["*.json", "model.safetensors"])
    with make_bed(1) as bed:
        project = Project(tmp_path, cache, bed)
        project.write(SMOL, [node("h1")])
        write_tasks(tmp_path / "tasks")
        project.cli("up")
        access = project.json("key")
        served = f"base_url={access['base_url']}/completions,model={SMOL},tokenizer={model}"
        scores, given = evaluate(project, python, "local-completions", served, OPENAI_API_KEY=access["key"])
        wanted_scores, wanted = evaluate(project, python, "hf", f"pretrained={model},dtype=float32")

    assert {task for task, _ in scores} == set(TASKS) and 0 < scores["next", "acc,none"] < 1
    assert scores == pytest.approx(wanted_scores, rel=1e-4)
    assert given["write"] == wanted["write"] and len(given["write"]) == len(FACTS)
    for ours, theirs in zip(given["choice"], wanted["choice"], strict=True):
        assert [float(one[0]) for one in ours] == pytest.approx([float(one[0]) for one in theirs], abs=1e-3)
