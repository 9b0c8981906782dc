"""An adapter on the hub, whose base model is another repository."""

import hashlib
import json

import pytest
import torch
from safetensors.torch import save_file

from flodl_modules.module_utils.base.findings import Refusal

from .test_models import download_all, open_source

MODULE = "base_model.model.model.layers.1.self_attn.q_proj"


def publish(hub, folder, base):
    folder.mkdir()
    factors = {f"{MODULE}.lora_A.weight": torch.ones(8, 64), f"{MODULE}.lora_B.weight": torch.ones(64, 8)}
    save_file(factors, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "base_model_name_or_path": base}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    hub.others["lab/adapter"] = folder


def layer(source, slots):
    with source.unit("layer-1", slots) as upload:
        return upload.read(0, upload.size)


def test_a_unit_is_the_same_streamed_or_downloaded_and_both_commits_hold(hub, tmp_path, monkeypatch):
    publish(hub, tmp_path / "adapter", "lab/tiny")
    source = open_source("lab/adapter")
    assert source.model.commit == f"{hub.commit}+{hub.commit}"
    assert len(source.absent_files(["layer-1"])) > 1 and source.slots_for(["layer-1"]) == 0

    streamed = layer(source, 1)
    download_all(source)

    assert MODULE.encode() in streamed and layer(source, 0) == streamed
    assert hashlib.sha256(streamed).hexdigest() == source.known_hash("layer-1")
    assert not source.absent_files(source.model.units)
    hub.commit = "b" * 40
    monkeypatch.setenv("FLODL_HOME", str(tmp_path / "another-control-node"))
    assert open_source("lab/adapter", commit=source.model.commit).model.commit == source.model.commit


def test_a_base_that_the_hub_lacks_is_refused_with_the_key_that_names_it(hub, tmp_path):
    publish(hub, tmp_path / "adapter", "lab/gone")
    with pytest.raises(Refusal, match="lab/gone") as caught:
        open_source("lab/adapter")
    assert "base_model_name_or_path" in caught.value.findings[0].fix
