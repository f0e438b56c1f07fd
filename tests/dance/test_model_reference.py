"""The whole VGG16 model, imported, against the authors' code: features, updates and inference."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest
from PIL import Image

from ovwsod_jax import workdir
from ovwsod_jax.dance.batches import Batch, Source
from ovwsod_jax.dance.examples import make_view
from ovwsod_jax.dance.inference import Predictor, views_of
from ovwsod_jax.dance.method import Dance
from ovwsod_jax.dance.prepare import Prepared
from ovwsod_jax.data.cache import Store
from ovwsod_jax.data.canvases import stack
from ovwsod_jax.data.proposals import Proposals
from ovwsod_jax.data.records import Record
from ovwsod_jax.engine import optimizer
from ovwsod_jax.engine.mesh import place
from ovwsod_jax.engine.step import State, make_step, sharded_loss
from tests.dance import parity
from tests.support import assert_relative, drawn_tensors, final_params, imported, mesh_of, under

pytestmark = pytest.mark.reference


@pytest.fixture(scope="module")
def case(reference, tmp_path_factory):
    values = reference("dance/model_vgg16")
    overrides = {
        "precision": "float32",
        "model.box_head.width": str(values["box_features"].shape[1]),
        "eval.short_side": str(min(values["test_image"].shape[:2])),
        "eval.tta_short_sides": str(values["tta_sizes"][::2].min(axis=1).tolist()),
    }
    folder = tmp_path_factory.mktemp("vgg16")
    folder = imported("dance_voc07", drawn_tensors(values), folder, overrides)
    (config, classes, *_), params = workdir.read(folder, {}), final_params(folder)
    assert classes[14] == "person"
    method = Dance(config, classes)
    return SimpleNamespace(
        values=values, config=config, method=method, params=params, network=method.network(params)
    )


def pair(values, spare):
    """The two images as one block, with noise in the padding and NaN in the unused slots."""
    extent, slots = values["image_size"].max(axis=0), values["num_proposals"].max() + spare
    rows = []
    for i, boxes in enumerate(parity.per_image(values, values["boxes"])):
        size = height, width = values["image_size"][i]
        view = make_view(
            values[f"image{i}"][..., ::-1], size, extent, boxes, (*extent + spare, slots)
        )
        view.image[height:], view.image[:, width:], view.boxes[~view.valid] = 200, 90, np.nan
        rows.append(Batch(view, parity.supervision(values, i, slots, spare)))
    return stack(rows)


@pytest.mark.parametrize("spare", [0, 21])
def test_features(case, spare):
    values, views = case.values, pair(case.values, spare).view

    @jax.jit
    @jax.vmap
    def features(view):
        _, kept = case.network.apply({"params": case.params}, view, capture_intermediates=True)
        return [kept["intermediates"][name]["__call__"][0] for name in ("backbone", "box_head")]

    def check(maps, sizes, expected):
        assert (sizes == expected.shape[-2:]).all()
        height, width = expected.shape[-2:]
        assert_relative(np.moveaxis(maps[..., :height, :width, ::16], -1, -3), expected, 1e-4)

    (maps, sizes), pooled = jax.device_get(features(views))
    check(maps, sizes, values["backbone_batch"])
    assert_relative(pooled[views.valid], values["box_features"], 1e-4)
    (maps, sizes), _ = jax.device_get(features(views._replace(extent=views.size)))
    check(maps[0], sizes[0], values["backbone_alone0"])


@pytest.mark.parametrize(("spare", "devices"), [(0, 1), (21, 2)])
def test_three_updates(case, spare, devices):
    values, batch, mesh = case.values, pair(case.values, spare), mesh_of(devices)
    start, frozen = optimizer.split(case.params, case.config.model.frozen)
    transform = optimizer.create(case.config.optimizer, case.config.train.steps)
    step = make_step(case.method.loss, transform, mesh, seed=0)
    loss = sharded_loss(case.method.loss, mesh)
    gradient = jax.jit(jax.grad(lambda p, f: loss(optimizer.merge(p, f), batch, None)[0]))

    state = place(State(jax.tree.map(np.copy, start), transform.init(start)), mesh)
    losses, norms = [], []
    for i in range(len(values["losses"])):
        grads = jax.device_get(gradient(state.params, frozen))
        tensors = (parity.their_tensor(grads, name) for name in values["trained_names"])
        norms.append([np.linalg.norm(tensor.astype(np.float64)) for tensor in tensors])
        state, metrics = step(state, frozen, batch, i)
        losses.append([metrics[name] for name in values["loss_names"]])

    assert len(jax.tree.leaves(start)) == len(values["trained_names"])
    assert_relative(losses, values["losses"], 1e-4)
    assert_relative(norms, values["grad_norms"], 5e-4)
    change = jax.tree.map(np.subtract, jax.device_get(state.params), start)
    for name, expected in under(values, "delta/").items():
        actual = parity.their_tensor(change, name)
        actual = actual[:, ::49] if name.endswith("fc1.weight") else actual
        np.testing.assert_allclose(actual, expected, rtol=0, atol=3e-7)


def test_learning_rates(case):
    rate = optimizer.schedule(case.config.optimizer, case.config.train.steps)
    rates = [rate(step) for step in case.values["lr_steps"]]
    np.testing.assert_allclose(rates, case.values["lr_values"], rtol=0, atol=1e-9)


@pytest.fixture
def prepared(case, tmp_path):
    Image.fromarray(case.values["image0"][..., ::-1]).save(tmp_path / "0.png")
    records = [Record.of("0", tmp_path / "0.png")]
    boxes = parity.per_image(case.values, case.values["boxes"])[0]
    entry = Proposals.plain(boxes, np.linspace(1, 0, len(boxes)))._asdict()
    return Prepared(records, Store([tmp_path], "proposals", {}).fill(records, lambda _: [entry]))


def test_views(case, prepared):
    def views(tta):
        case.config.eval.tta = tta
        source = Source(case.config, prepared)
        return list(views_of(case.config, source, prepared.records[0]))

    ((pixels, _, boxes),) = views(tta=False)
    np.testing.assert_array_equal(pixels[..., ::-1], case.values["test_image"])
    np.testing.assert_array_equal(boxes, case.values["test_boxes"])
    sizes = [pixels.shape[:2] for pixels, _, _ in views(tta=True)]
    np.testing.assert_array_equal(sizes, case.values["tta_sizes"])


@pytest.mark.parametrize("mode", ["test", "tta"])
def test_inference(case, prepared, mode):
    case.config.eval.tta = mode == "tta"
    expected = under(case.values, f"{mode}_")
    predictor = Predictor(case.config, case.network, case.params, mesh_of(1))
    ((_, (regions,)),) = predictor.regions(prepared)
    assert_relative(regions.scores[regions.valid], expected["scores"], 1e-4)
    assert_relative(regions.boxes[regions.valid, 0], expected["boxes"], 1e-5)
    ((_, found),) = predictor(prepared)
    theirs = (expected[f"det_{name}"] for name in ("boxes", "scores", "classes"))
    parity.assert_same_detections(found, *theirs, 1e-4)
