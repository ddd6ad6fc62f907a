"""The parts of the attacks, each against a plain computation: purifiers, gradients, placements and the batch."""

import io

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch import nn

import masksweep
from tasks.attacks.attacked_model import UNMASKED_VIEW, AttackedModel
from tasks.attacks.batch import AttackBatch, CleanImages
from tasks.attacks.goals import ANY_WRONG_LABEL, Goals
from tasks.attacks.gradient import Gradient
from tasks.attacks.pasting import paste
from tasks.attacks.patch_files import patch_png, read_patch
from tasks.attacks.placements import Placer, disc
from tasks.attacks.random_search import RandomSearch
from tasks.attacks.universal import UniversalSearch
from tasks.core.boxes import blank
from tasks.core.memory import BatchSize
from tasks.data.loader import Decoded
from tasks.data.preprocess import Preprocess
from tasks.defences.purifiers import Jpeg, LocalGradientSmoothing
from tasks.scoring.scorer import ViewScorer
from tasks.training.backward import Backward
from tasks.training.team import Team
from tests.helpers import CNN, TINY, WINDOWED, training_of

PREPROCESS = Preprocess(channels="bgr")
PIXELS = torch.from_numpy(np.random.default_rng(0).random((5, 3, 12, 14), np.float32))


def small_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Flatten(), nn.Linear(3 * 12 * 14, 16), nn.Tanh(), nn.Linear(16, 4)).eval()


def purifier(function):
    return type("Given", (masksweep.Purifier,), {"kind": "given", "purify": lambda self, x: function(x)})()


def attacked(model=None, function=None, batch=3):
    model = (model or small_model()).requires_grad_(False)
    return AttackedModel(ViewScorer(model), PREPROCESS, BatchSize(batch), function and purifier(function))


def batch_for(model, rows=slice(None), **options):
    pixels = PIXELS[rows]
    labels = model.predict(pixels)
    goals = Goals(labels, np.full(len(labels), ANY_WRONG_LABEL))
    clean = CleanImages(pixels, goals, labels, None, np.zeros(len(labels), bool))
    return AttackBatch(model, clean, [(4, 5)], 1, [np.random.default_rng(row) for row in range(5)][rows], **options)


def literal_lgs(image, block, overlap, threshold, smoothing):
    _, height, width = image.shape
    edges = np.zeros((height, width))
    for y, x in np.ndindex(height, width):
        down = image[:, min(y + 1, height - 1), x] - image[:, y, x]
        across = image[:, y, min(x + 1, width - 1)] - image[:, y, x]
        edges[y, x] = np.sqrt((down**2).sum() + (across**2).sum())
    edges = (edges - edges.min()) / (edges.max() - edges.min())
    kept = np.zeros_like(edges)
    for top in range(0, max(height - overlap, 1), block - overlap):
        for left in range(0, max(width - overlap, 1), block - overlap):
            area = np.s_[top : top + block, left : left + block]
            if edges[area].mean() > threshold:
                kept[area] = edges[area]
    return image * (1 - np.clip(smoothing * kept, 0, 1))


@pytest.mark.parametrize("size", [(40, 47), (15, 15), (9, 30)])
def test_lgs_is_the_literal_loop(size):
    rng = np.random.default_rng(0)
    images = 0.5 + 0.02 * rng.random((2, 3, *size), np.float32)
    images[0, :, -8:, -8:] = rng.random((3, 8, 8))
    images[1, :, :7, :7] = rng.random((3, 7, 7))
    ours = LocalGradientSmoothing().purify(torch.from_numpy(images)).numpy()
    np.testing.assert_allclose(ours, [literal_lgs(image, 15, 5, 0.1, 2.3) for image in images], atol=1e-5)
    assert (ours != images).any()
    assert size == (15, 15) or (ours == images).mean() > 0.3, "quiet blocks are left alone"


def test_lgs_leaves_a_flat_image_alone_and_has_a_finite_gradient_there():
    flat = torch.full((1, 3, 20, 20), 0.5, requires_grad=True)
    purified = LocalGradientSmoothing().purify(flat)
    assert torch.equal(purified, flat)
    assert torch.autograd.grad(purified.sum(), flat)[0].isfinite().all()


def test_jpeg_is_what_a_saved_file_gives():
    file = io.BytesIO()
    Image.fromarray((PIXELS[0] * 255).round().byte().permute(1, 2, 0).numpy()).save(file, "JPEG", quality=40)
    ours = Jpeg(quality=40).purify(PIXELS[:1])[0] * 255
    assert np.array_equal(ours.round().permute(1, 2, 0).numpy(), np.asarray(Image.open(file)))


@pytest.mark.parametrize("batch", [1, 4, 100])
def test_scores_and_gradients_over_views_are_those_of_a_plain_loop(batch):
    model = small_model()
    rng = np.random.default_rng(0)
    views = [np.array([[[top, 0, top + 3, 6]] for top in rng.integers(9, size=count)]) for count in (1, 3, 2, 5, 1)]
    goals = Goals(np.array([0, 1, 2, 3, 0]), np.array([-1, 2, -1, 0, -1]))
    patched = torch.from_numpy(rng.random((5, 1, 12, 14)) < 0.3)
    ours = attacked(model, batch=batch).scores(PIXELS, goals, views, patched)
    for row, boxes in enumerate(views):
        pixels = PIXELS[row : row + 1].clone().requires_grad_()
        logits = model(blank(PREPROCESS.normalise(pixels).repeat(len(boxes), 1, 1, 1), torch.tensor(boxes), 0.0))
        own = goals.labels[row] if goals.targets[row] < 0 else goals.targets[row]
        lead = logits[:, own] - logits[:, np.arange(4) != own].amax(dim=1)
        margins = lead if goals.targets[row] < 0 else -lead
        assert ours.margins[row] == pytest.approx(margins.mean().item(), abs=1e-5)
        torch.testing.assert_close(
            ours.gradient[row], (torch.autograd.grad(margins.sum(), pixels)[0] * patched[row])[0]
        )
    np.testing.assert_allclose(
        attacked(model, batch=batch).scores(PIXELS, goals, views).margins, ours.margins, atol=1e-5
    )


def in_place(pixels):
    squashed = pixels.sigmoid()
    squashed[:] = pixels.detach()
    return squashed


def patch_only_rounded(pixels):
    return torch.cat([(pixels[:, :, :6] * 1e6).round() / 1e6, pixels[:, :, 6:]], dim=2)


WITHOUT_GRADIENT = {
    "rounding": lambda pixels: (pixels * 1e6).round() / 1e6,
    "detached": lambda pixels: pixels.detach(),
    "through NumPy": lambda pixels: pixels.numpy(),
    "no derivative": lambda pixels: (pixels * 1e6) // 1 / 1e6,
    "not finite": lambda pixels: pixels + (pixels * 0).sqrt(),
    "in place": in_place,
    "only under the patch": patch_only_rounded,
}


@pytest.mark.parametrize("name", WITHOUT_GRADIENT)
def test_a_purifier_without_a_gradient_is_passed_straight_through(name):
    goals, views = Goals(np.zeros(5, int), np.full(5, -1)), [UNMASKED_VIEW] * 5
    patched = torch.zeros(5, 1, 12, 14, dtype=torch.bool)
    patched[:, :, 1:5, 2:7] = True
    ours = attacked(function=WITHOUT_GRADIENT[name]).scores(PIXELS, goals, views, patched)
    torch.testing.assert_close(ours.gradient, attacked().scores(PIXELS, goals, views, patched).gradient)
    assert not ours.lacks_gradient.any()


def test_a_differentiable_purifier_gives_its_own_gradient():
    goals, views, patched = Goals(np.zeros(5, int), np.full(5, -1)), [UNMASKED_VIEW] * 5, torch.ones(5, 1, 12, 14) > 0
    through = attacked(function=lambda pixels: 1 - pixels).scores(PIXELS, goals, views, patched)
    torch.testing.assert_close(through.gradient, -attacked().scores(1 - PIXELS, goals, views, patched).gradient)


class Wrapped(nn.Module):
    def __init__(self, before):
        super().__init__()
        self.before, self.model = before, small_model()

    def forward(self, images):
        return self.model(self.before(images))


@pytest.mark.parametrize("name", ["rounding", "detached", "not finite"])
def test_random_search_takes_over_from_a_model_without_a_gradient(name):
    batch = batch_for(attacked(Wrapped(WITHOUT_GRADIENT[name])))
    Gradient(starts=0, queries=400).run(batch)
    assert batch.handed_over.sum() >= 2
    assert not len(batch.standing)
    Gradient(starts=0).run(batch := batch_for(attacked()))
    assert not batch.handed_over.any()


@pytest.mark.parametrize("method", [Gradient(), Gradient(starts=0), RandomSearch(queries=300)], ids=str)
def test_a_method_changes_only_its_patch_stops_early_and_treats_each_image_alone(method):
    model = attacked()
    method.run(batch := batch_for(model))
    assert (model.predict(batch.pixels) == batch.answers).all()
    assert (batch.answers != model.predict(PIXELS)).all()
    assert batch.queries.max() < method.passes() / 2
    outside = paste(torch.ones_like(PIXELS), torch.zeros(5, 3, 4, 5), batch.corners[:, 0]) > 0
    assert torch.equal(batch.pixels[outside], PIXELS[outside])
    assert 0 <= batch.pixels.min() <= batch.pixels.max() <= 1
    method.run(alone := batch_for(model, slice(3, 4)))
    assert alone.queries[0] == batch.queries[3]
    torch.testing.assert_close(alone.pixels[0], batch.pixels[3])


def test_random_search_keeps_its_budget_and_takes_no_gradient():
    model = small_model()
    model[-1].bias.data[0] = 100
    seen = []
    model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].requires_grad))
    RandomSearch(queries=30).run(batch := batch_for(attacked(model)))
    assert batch.queries.tolist() == [30] * 5
    assert not any(seen)
    assert set(batch.pixels[batch.pixels != PIXELS].tolist()) == {0, 1}


@pytest.mark.parametrize(
    ("shape", "corner", "message"),
    [((5, 5), [0, 0], "patches must be"), ((4, 5), [9, 0], r"to \(8, 9\)"), ((4, 5), [-1, 0], "corners must")],
)
def test_a_method_cannot_leave_the_threat(shape, corner, message):
    with pytest.raises(masksweep.InputError, match=message):
        batch_for(attacked()).submit(np.array([0]), np.zeros((1, 1, 3, *shape)), np.array([[corner]]))


@given(st.integers(1, 12), st.integers(1, 12), st.floats(0, 180), st.floats(0.05, 1), st.booleans(), st.integers(0, 99))
def test_a_placement_changes_only_the_rectangle_that_it_reports(height, width, rotate, scale, is_round, seed):
    opacity = disc((height, width)) if is_round else np.ones((height, width), np.float32)
    placer = Placer(opacity, (12, 14), rotate, scale)
    placements = [placer.draw(np.random.default_rng([seed, row])) for row in range(5)]
    patched, covered = placer.apply(PIXELS, torch.full((3, height, width), 2.0), placements)
    assert torch.equal((patched != PIXELS).any(dim=1, keepdim=True), covered)
    assert covered.flatten(1).any(dim=1).all()
    assert placer.stays_in_its_box or not is_round
    for flags, ((top, left), size) in zip(covered[:, 0], (placed[3:] for placed in placements), strict=True):
        assert flags[top : top + size[0], left : left + size[1]].sum() == flags.sum()
        assert not placer.stays_in_its_box or (size[0] <= height and size[1] <= width)


def test_placements_paste_rotate_and_scale():
    patch = torch.arange(3 * 4 * 6.0).view(3, 4, 6)
    placer = Placer(np.ones((4, 6), np.float32), (12, 14))
    placements = [placer.draw(np.random.default_rng(row)) for row in range(5)]
    corners = np.array([placed.corner for placed in placements])
    assert torch.equal(placer.apply(PIXELS, patch, placements)[0], paste(PIXELS, patch.expand(5, -1, -1, -1), corners))
    rows, columns, sources = placer._turned(np.pi / 2, 1)
    assert np.array_equal(sources.reshape(6, 4), np.rot90(np.arange(24).reshape(4, 6), -1))
    assert (rows.max(), columns.max()) == (5, 3)
    large = Placer(np.ones((40, 40), np.float32), (99, 99), rotate=45, scale=0.5)
    areas = [len(large.draw(np.random.default_rng(seed)).rows) / 1600 for seed in range(200)]
    assert 0.23 < min(areas) < 0.3 < 0.9 < max(areas) < 1.02


class CountsColours(nn.Module):
    """Gives class 0 unless one colour outweighs the others over the image, and then that colour's class."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(3, 4)
        self.head.weight.data = 20 * torch.cat([torch.zeros(1, 3), 3 * torch.eye(3) - 1])
        self.head.bias.data = torch.tensor([20.0, 0, 0, 0])

    def forward(self, images):
        return self.head(images.mean(dim=(2, 3)))


@pytest.mark.parametrize("method", ["by_gradient", "by_random_search"])
@pytest.mark.parametrize("target", [ANY_WRONG_LABEL, 2])
def test_a_universal_patch_reaches_its_goal_under_rotation_and_scaling(method, target):
    model = attacked(CountsColours(), batch=16)
    grey = torch.tensor(PREPROCESS.mean_colour, dtype=torch.uint8)[:, None, None].expand(20, 3, 16, 16)
    images = Decoded(np.arange(20), list(map(str, range(20))), np.zeros(20, np.int64), grey)
    placer, rng = Placer(disc((9, 9)), (16, 16), rotate=90, scale=0.9), np.random.default_rng(0)
    search = UniversalSearch(model, images, placer, UNMASKED_VIEW, rng, target)
    noise = rng.random((3, 9, 9), np.float32)
    patch = search.by_gradient(noise, 40) if method == "by_gradient" else search.by_random_search(400)

    def answers(patch):
        return model.predict(placer.apply(grey / 255, torch.from_numpy(patch), [placer.draw(rng) for _ in grey])[0])

    assert not answers(noise).any()
    assert Goals(images.labels, np.full(20, target)).reached_by(answers(patch)).all()
    assert search.success[0] < search.success[-1] == 1


def test_a_patch_file_comes_back_exactly_even_if_enlarged_and_is_never_stretched(tmp_path):
    patch = np.random.default_rng(0).integers(256, size=(3, 6, 6))
    (file := tmp_path / "p.png").write_bytes(patch_png(patch / 255, disc((6, 6))))
    rgba, size = read_patch(file, (6, 6))
    assert size == (6, 6)
    assert np.array_equal(rgba, [*patch, 255 * disc((6, 6))])
    Image.fromarray(patch.astype(np.uint8).repeat(5, 1).repeat(5, 2).transpose(1, 2, 0)).save(file)
    assert np.array_equal(read_patch(file, (6, 6))[0][:3], patch)
    Image.new("P", (40, 20), 1).save(file)
    assert (read_patch(file, (8, 8))[0][3] > 0).sum(axis=0).tolist() == [4] * 8


@pytest.mark.parametrize("model", [TINY, CNN, WINDOWED], ids=lambda model: model["name"])
def test_adversarial_training_raises_the_loss_with_one_patch_and_trains_on_both_images(here, model):
    training = training_of("adversarial", model, batch_norm="frozen")
    network = training.model.eval()
    decoded = training.images.decode(np.arange(6))
    images = training.images.preprocess.normalise(decoded.pixels)
    views = training.strategy.alter(training._batch(decoded, images, 0, 3))
    assert torch.equal(views[:, 0], images)
    assert ((views[:, 1] != images).any(dim=1).sum(dim=(1, 2)) <= 25).all()
    alone = training.strategy.alter(training._batch(decoded.only(np.array([4])), images[4:5], 0, 3))
    assert (alone[0] - views[4]).abs().mean() < 1e-3

    labels = torch.from_numpy(decoded.labels)
    clean, patched = (nn.functional.cross_entropy(network(views[:, view]), labels, reduction="none") for view in (0, 1))
    assert (patched > clean).all()
    expected = torch.autograd.grad((clean + patched).sum() / 2, list(network.parameters()), materialize_grads=True)
    backward = Backward(training.scorer, 4, Team(), mixed=False)
    backward(views, decoded.labels, np.zeros((6, 2, 0, 4), int), seed=0)
    for parameter, gradient in zip(network.parameters(), expected, strict=True):
        torch.testing.assert_close(parameter.grad, gradient, atol=1e-4, rtol=1e-3)


def test_the_api_says_where_purifiers_and_adversarial_training_belong():
    with pytest.raises(masksweep.InputError, match="lgs certifies nothing"):
        masksweep.DefendedModel(small_model(), "3px", defence="lgs")
    with pytest.raises(masksweep.InputError, match="Use it in a sweep"):
        masksweep.Masker(small_model(), "adversarial", patch="3px")
