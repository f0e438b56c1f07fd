"""The backbones and text towers with the hub's weights, against PyTorch's implementations."""

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from ovwsod_jax.data.canvases import pad
from ovwsod_jax.data.images import read_image, resize
from ovwsod_jax.data.sources import read_dataset
from ovwsod_jax.nets import backbones
from ovwsod_jax.nets.box_head import BoxHead
from ovwsod_jax.nets.pixels import normalise
from ovwsod_jax.nets.resnet import Res5
from ovwsod_jax.nets.text import TextEncoder
from ovwsod_jax.nets.weights import Tensors, locate
from tests.support import assert_relative

pytestmark = pytest.mark.acceptance

SIZE = np.array([154, 224])


@pytest.fixture
def run(cache):
    """Our map of a padded image, the parameters, and the image as PyTorch's models take it."""
    import torch

    image = resize(read_image(read_dataset("scenes://test/5", cache).records[0].path), tuple(SIZE))
    scaled = (image / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)

    def run(name, source):
        params = backbones.load(name, source)
        module = backbones.build(name, params["backbone"])
        constants = params.get("constants", {}).get("backbone", {})
        variables = {"params": params["backbone"], "constants": constants}
        inputs = pad(image, SIZE + 28), SIZE, SIZE
        features, (h, w) = jax.jit(module.apply)(variables, *inputs)
        return features[:h, :w], params, torch.tensor(scaled).float().permute(2, 0, 1)[None]

    with torch.no_grad():
        yield run


@pytest.mark.parametrize("source", ["facebook/dinov2-small", "facebook/dinov2-base"])
def test_dinov2_matches_transformers(run, source):
    from transformers import Dinov2Model

    ours, _, pixels = run("dinov2", source)
    theirs = Dinov2Model.from_pretrained(source)(pixels).last_hidden_state[0, 1:]
    assert_relative(ours, theirs.reshape(ours.shape).numpy(), 1e-4)


def test_vgg16_with_fc6_and_fc7_matches_torchvision(run):
    import torch
    import torchvision

    ours, params, pixels = run("vgg16", "timm/vgg16.tv_in1k")
    model = torchvision.models.vgg16().eval()
    names = {"pre_logits.fc1": "classifier.0", "pre_logits.fc2": "classifier.3"}
    for name, value in load_file(locate("timm/vgg16.tv_in1k")).items():
        layer, _, part = name.rpartition(".")
        if layer != "head.fc":
            target = model.get_parameter(f"{names.get(layer, layer)}.{part}")
            target.copy_(torch.tensor(value).reshape(target.shape))
    model.features[23].stride = 1
    for i in (17, 19, 21, 24, 26, 28):
        model.features[i].dilation = model.features[i].padding = (2, 2)
    maps = model.features[:30](pixels)
    assert_relative(ours, maps[0].permute(1, 2, 0).numpy(), 1e-4)

    boxes = np.array([[0, 0, 224, 154], [30, 20, 130, 99]], np.float32)
    pooled = torchvision.ops.roi_pool(maps, [torch.tensor(boxes)], 7, 1 / 8)
    head = BoxHead(8).apply({"params": params["box_head"]}, ours, np.array(ours.shape[:2]), boxes)
    assert_relative(head, model.classifier[:5](pooled.flatten(1)).numpy(), 1e-4)


@pytest.mark.parametrize("source", ["timm/resnet50.a1_in1k", "microsoft/resnet-50"])
def test_resnet50_matches_its_library(run, source):
    import timm
    import torch
    import torchvision
    from transformers import ResNetModel

    ours, params, pixels = run("resnet50", source)
    if source.startswith("timm"):
        model = timm.create_model(f"hf-hub:{source}", pretrained=True).eval()
        maps, res5 = model.forward_intermediates(pixels, intermediates_only=True)[3], model.layer4
    else:
        model = ResNetModel.from_pretrained(source).eval()
        maps, res5 = model(pixels, True).hidden_states[3], model.encoder.stages[3]
    assert_relative(ours, maps[0].permute(1, 2, 0).numpy(), 1e-4)

    boxes = np.array([[0, 0, 224, 154], [30, 20, 130, 99], [-40, 90, 60, 200]], np.float32)
    pooled = torchvision.ops.roi_align(maps, [torch.tensor(boxes)], 14, 1 / 16, aligned=True)
    variables = {"params": params["region_head"], "constants": params["constants"]["region_head"]}
    head = jax.jit(Res5(msra=False).apply)(variables, ours, np.array(ours.shape[:2]), boxes)
    assert_relative(head, res5(pooled).mean((2, 3)).numpy(), 1e-4)


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("swin", "timm/swin_tiny_patch4_window7_224.ms_in1k"),
        ("resnet50_fpn", "timm/resnet50.a1_in1k"),
    ],
)
def test_a_pyramids_backbone_matches_timm(name, source, cache):
    """At 448 pixels, where even Swin's last stage has several windows, and so timm shifts them."""
    import timm
    import torch

    size = np.array([448, 448])
    image = resize(read_image(read_dataset("scenes://test/5", cache).records[0].path), tuple(size))
    options = {"img_size": 448} if name == "swin" else {}
    model = timm.create_model(f"hf-hub:{source}", pretrained=True, **options).eval()
    with torch.no_grad():
        pixels = torch.tensor(np.array(normalise(image, size, "imagenet"))).permute(2, 0, 1)[None]
        maps = model.forward_intermediates(pixels, 3, intermediates_only=True)
    params = backbones.load(name, source)
    module, inputs = backbones.build(name, params["backbone"]), (pad(image, size + 32), size, size)
    own = {
        "params": params["backbone"],
        "constants": params.get("constants", {}).get("backbone", {}),
    }
    for i, theirs in enumerate(maps, 1):
        if name == "swin":  # A detector adds a new norm to each map.
            width = theirs.shape[1]
            own["params"][f"norm{i}"] = {
                "scale": np.ones(width, "f4"),
                "bias": np.zeros(width, "f4"),
            }
    for ours, theirs in zip(jax.jit(module.apply)(own, *inputs), maps, strict=True):
        theirs = theirs[0].permute(1, 2, 0)
        theirs = torch.layer_norm(theirs, theirs.shape[2:]) if name == "swin" else theirs
        assert_relative(ours[: len(theirs), : len(theirs)], theirs.numpy(), 1e-4)


def test_a_file_that_pytorch_saved(tmp_path):
    import torch

    model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(2, 3, 5, 5)).sum().backward()
    optimizer.step()
    state, weight = model.state_dict(), model[0].weight
    state.update(
        half=weight.half(), brain=weight.bfloat16(), view=weight.data[1:, 2].mT, whole=weight
    )
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [5]).state_dict()
    trainer = {"optimizer": optimizer.state_dict(), "scheduler": schedule, "iteration": 7}
    torch.save({"model": state, "trainer": trainer}, tmp_path / "model_final.pth")
    tensors = Tensors(str(tmp_path / "model_final.pth"))
    assert tensors.names == set(state)
    for name, value in state.items():
        np.testing.assert_array_equal(tensors[name], value.detach().float().numpy())


@pytest.mark.parametrize(
    "source", ["google/owlvit-base-patch32", "google/siglip-base-patch16-224", "a small CLIP"]
)
def test_text_towers_match_transformers(source, tiny_clip):
    import torch
    from transformers import AutoModel, AutoTokenizer, CLIPTextModelWithProjection

    texts = ["a cat", "A teddy bear, on a café's table.", "a very " * 50 + "long caption"]
    is_clip, source = "/" not in source, source if "/" in source else str(tiny_clip)
    encoder = TextEncoder(source)
    options = dict(padding="max_length", truncation=True, max_length=encoder.tokenize(["a"]).size)
    tokens = AutoTokenizer.from_pretrained(source)(texts, return_tensors="pt", **options).input_ids
    with torch.no_grad():
        if is_clip:
            model = CLIPTextModelWithProjection.from_pretrained(source, projection_dim=32)
            theirs = model(tokens).text_embeds
        else:
            theirs = AutoModel.from_pretrained(source).get_text_features(tokens).pooler_output
    assert_relative(encoder(texts), theirs.numpy(), 1e-4)
    assert_relative(encoder(texts[:1]), theirs[:1].numpy(), 1e-4)
