"""The trained networks in `examples/weights` have the figures that the docs give."""

import subprocess

import pytest
import torch
from torchvision.transforms.functional import to_pil_image

import lightning_utils as lu
from lightning_utils.binary import accelerate, export_library
from lightning_utils.cli import main
from tests.binary.inference.systems import CortexM4
from tests.binary.inference.test_library import needs_cc
from tests.helpers import ROOT, assert_identical

FAST, TINY = (ROOT / f"examples/weights/cifar10_{name}.safetensors" for name in ("fast", "tiny"))


@pytest.mark.parametrize(("path", "right"), [(FAST, 9114), (TINY, 8921)], ids=["fast", "tiny"])
@torch.no_grad()
def test_the_score_in_the_engine(path, right, whole_cifar10, cache):
    model, data = lu.load_model(path), lu.CIFAR10DataModule(whole_cifar10, cache_dir=cache)
    images, labels = map(torch.cat, zip(*data.test_dataloader(), strict=True))
    fast = accelerate(model, images[:1])
    predictions = torch.cat([fast(x).argmax(1) for x in images.split(100)])
    assert list(fast.popcount_report.values()).count("integers: 1 / 4 bits") == 6
    assert int((predictions == labels).sum()) == pytest.approx(right, abs=15)  # torch folds the BatchNorms
    assert (model(images[:300]).argmax(1) != predictions[:300]).sum() <= 6
    assert path.stat().st_size < 600_000


@torch.no_grad()
def test_the_tiny_one_fits_a_cortex_m4():
    model, images = lu.load_model(TINY), torch.randint(256, (1, 3, 32, 32), dtype=torch.uint8)
    export_library(model, images / 255, "net.o", target="cortex-m4")
    assert_identical((library := CortexM4("net.o"))(images), accelerate(model, images / 255)(images / 255))
    assert library.numbers["WORKSPACE_BYTES"] + library.stack_bytes < 41 * 1024
    assert 0 <= library.numbers["FLASH_BYTES"] - len(library.image) < 200
    assert len(library.image) < 84 * 1024


@needs_cc
def test_the_readmes_c_program_names_real_pictures(whole_cifar10, cache):
    main(["export", str(FAST), "net.o"])
    subprocess.run(["cc", "-O2", "-I.", ROOT / "examples/c/classify.c", "net.o", "-o", "classify"], check=True)
    data, right = lu.CIFAR10DataModule(whole_cifar10, cache_dir=cache), 0
    for index in range(0, 10_000, 250):
        image, label = data.dataset_test[index]
        to_pil_image(image).resize((160, 160)).save("photo.ppm")
        right += subprocess.check_output(["./classify", "photo.ppm"], text=True).split()[0] == data.class_names[label]
    assert right >= 30
