"""Which steps are replayed, and that a replay is the step. `make gpu` runs the same cases on real graphs."""

from functools import partial

import pytest

from gan_common.run import cuda_graphs, run
from graph_cases import EDITS, RECIPES, REPLAYED, assert_replays_change_nothing, train_edit, train_recipe
from graph_stand_in import GraphStandIn


@pytest.fixture(autouse=True)
def _stand_in(monkeypatch):
    for module in (cuda_graphs, run):
        monkeypatch.setattr(module, "CudaGraph", GraphStandIn)
    monkeypatch.setattr(GraphStandIn, "replays", 0)


@pytest.mark.parametrize("name", RECIPES)
def test_a_replayed_recipe_is_the_eager_one(name, pictures, tmp_path):
    printed = assert_replays_change_nothing(partial(train_recipe, name, pictures), tmp_path)
    assert REPLAYED in printed and "without a CUDA graph" not in printed
    assert GraphStandIn.replays >= 6 + 2  # of steps 8 to 15 and 4 to 7, all but the first of each branch


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_is_followed_or_stays_eager_with_its_cause(name, tmp_path):
    says = EDITS[name].says
    assert says in assert_replays_change_nothing(partial(train_edit, name), tmp_path)
    assert GraphStandIn.replays >= 18 if says == REPLAYED else not GraphStandIn.replays
