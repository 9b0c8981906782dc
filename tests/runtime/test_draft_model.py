"""A draft model on the last stage, as real processes. The model at bf16 stands in for a smaller relative."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from flodl_deploy.supply.models.folder import open_folder
from flodl_deploy.supply.models.model import Model
from flodl_deploy.workloads.pipeline.view import show as print_pipeline
from flodl_runtime.protocol import DraftOrder, Sampling
from flodl_runtime.stage.draft import DraftModel
from flodl_runtime.stage.engine import load_stage

from .rig import Rig

pytestmark = pytest.mark.slow
ASKS = [{"max_tokens": 150}, {"max_tokens": 150, "temperature": 0.8, "seed": 3}]
GREEDY = Sampling(0, 1, 0, 0)


def unit_files(model, folder, kind):
    """One file for each unit, as a deploy leaves them."""
    folder.mkdir(exist_ok=True)
    tensors = {key: one for name in model.files for key, one in load_file(model.folder / name).items()}
    for unit, names in model.units.items():
        save_file({name: tensors[name].to(kind) for name in names}, folder / f"{unit}.safetensors")
    return [str(folder / f"{unit}.safetensors") for unit in model.units]


@pytest.fixture(scope="module")
def model(tiny, tmp_path_factory):
    return open_folder(tiny, tmp_path_factory.mktemp("cache"), lambda text: None)


@pytest.fixture(scope="module")
def draft(model, tmp_path_factory):
    """Its settings and its files."""
    small = Model("small", None, model.folder, model.files, model.tensors, is_draft=True)
    files = unit_files(small, tmp_path_factory.mktemp("draft"), torch.bfloat16)
    return {"name": "small", "prefix": small.prefix, "config": model.config}, files


def answers(rig):
    return [rig.ask(**options)["token_ids"] for options in ASKS]


def until_it_has_drafted(rig, wanted):
    """Whether a draft pays is judged by the clock, so a busy machine may need several answers."""
    before = rig.state()["draft_model"]["accepted"]
    for _ in range(100):
        assert answers(rig) == wanted
        if (state := rig.state()["draft_model"])["accepted"] > before:
            return state
    pytest.fail("the draft model was never used")


def test_guesses_go_on_from_the_accepted_tokens_whatever_the_cache_held(model):
    arch = model.architecture
    stage = load_stage(arch, (0, arch.layers), [model.folder / name for name in model.files])

    def greedy(text, count):
        text = list(text)
        for _ in range(count):
            text += stage.sample(stage.forward(stage.embed(text), stage.new_cache(64), 0)[-1:], [GREEDY])
        return text[-count:]

    with torch.inference_mode():
        drafter = DraftModel(stage, 16, arch.vocab)
        assert drafter.guess(DraftOrder(0, [5, 6, 7], 0, []), [9]).read == 3
        first = drafter.guess(DraftOrder(3, [8], 3, [GREEDY] * 3), [9])
        text = [5, 6, 7, 8, 9]
        assert (first.tokens, first.read) == (greedy(text, 3), 5)

        other = (first.tokens[1] + 1) % arch.vocab  # the second guess was wrong
        second = drafter.guess(DraftOrder(5, first.tokens, 2, [GREEDY] * 5), [first.tokens[0], other, 1, 1])
        assert (second.tokens, second.read) == (greedy([*text, first.tokens[0], other], 2), 7)

        text = [5, 6, *range(20, 32)]  # another request, near the context's end
        last = drafter.guess(DraftOrder(2, text[2:-1], 8, [GREEDY] * 8), text[-1:])
        assert last.tokens == greedy(text, 2)


def test_answers_stay_the_same_with_it_and_after_a_failover_to_a_node_without_it(
    tiny, draft, tmp_path, capsys
):
    settings, files = draft
    main = sorted(map(str, tiny.glob("*.safetensors")))
    with Rig(tmp_path, tiny, [0, 2, 6], standbys=[1]) as rig:
        rig.start_controller(speculation=False)
        rig.start_stage(0)
        rig.start_stage(1, draft=settings, weights=[*main, *files])
        rig.start_stage(2)
        assert rig.settled()["draft_model"] is None
        plain = answers(rig)

        rig.controller.kill()
        rig.start_controller(draft=settings)
        rig.settled()
        assert until_it_has_drafted(rig, plain)["addr"] == rig.addrs[1]
        print_pipeline(rig.state())
        assert f"Draft model: small is on {rig.addrs[1]}" in capsys.readouterr().out

        events = rig.client.generate(prompt="Hello", **ASKS[1])
        next(events)
        rig.stages.pop(1).kill()
        assert list(events)[-1]["token_ids"] == plain[1]
        assert answers(rig) == plain
        print_pipeline(rig.state())
        assert f"small is not in use: the last stage, {rig.addrs[2]}, was" in capsys.readouterr().out


def test_a_node_that_dials_in_fetches_the_controllers_draft_model_and_follows_a_change(
    tiny, model, draft, tmp_path
):
    settings, files = draft
    main = unit_files(model, tmp_path / "units", torch.float32)
    rules = {"discovery": True, "min_rank_start": 1, "target_ranks": 1, "roster": [], "tunnel_only": False}
    rules |= {"join_timeout": 600, "max_join_timeout": 600, "start": "auto", "open_admission": False}
    with Rig(tmp_path, tiny, [0, 6]) as rig:

        def restart(**changes):
            if rig.controller:
                rig.controller.kill()
            rig.start_controller(stages=[], admission=rules, weights=[*main, *files], **changes)
            return rig.serving()["draft_model"]

        rig.start_stage(0, layers=None, weights=[], fetch_dir=str(tmp_path / "fetched"))
        assert restart(speculation=False) is None
        plain = answers(rig)

        assert restart(draft=settings)["addr"] == rig.addrs[0]
        assert len(list((tmp_path / "fetched").glob("*/draft-*"))) == len(files)
        assert answers(rig) == plain

        state = restart(draft={**settings, "prefix": "draft-000000000000-"})
        assert "could not fetch its weights" in state["reason"]
        assert not list((tmp_path / "fetched").glob("*/draft-*"))
        assert answers(rig) == plain
