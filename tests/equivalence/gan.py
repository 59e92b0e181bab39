"""The reference loop of both GAN scripts."""

import math
from functools import partial

import torch
from torch.nn import functional as F

from equivalence import plain
from gan_common.data import load_images
from gan_common.models import build_networks
from support import TINY

FLAGS = TINY + " --eval-every 0 --sample-every 0 --data {pictures}"
IMAGES_TO_ADAPT = 20  # so that four steps are enough for adaptive augmentation to act


def d_objective(cfg, real, fake):
    target = torch.full_like(real, 1 - cfg.label_smoothing)
    bce = F.binary_cross_entropy_with_logits
    return {
        "non-saturating": bce(real, target) + bce(fake, torch.zeros_like(fake)),
        "hinge": (1 - real).clamp(min=0).mean() + (1 + fake).clamp(min=0).mean(),
        "least-squares": 0.5 * F.mse_loss(real, target) + 0.5 * F.mse_loss(fake, torch.zeros_like(fake)),
        "wasserstein": (fake - real).mean(),
        "relativistic": -F.logsigmoid(real - fake).mean(),
    }[cfg.loss]


def g_objective(cfg, real, fake):
    return {
        "non-saturating": F.binary_cross_entropy_with_logits(fake, torch.ones_like(fake)),
        "hinge": -fake.mean(),
        "least-squares": 0.5 * F.mse_loss(fake, torch.ones_like(fake)),
        "wasserstein": -fake.mean(),
        "relativistic": -F.logsigmoid(fake - real).mean(),
    }[cfg.loss]


def squared_slope(discriminator, images):
    images = images.detach().requires_grad_()
    return torch.autograd.grad(discriminator(images).sum(), images, create_graph=True)[0].pow(2).sum((1, 2, 3))


def penalties(cfg, D, real, fake, step, draw):
    total = 0
    if cfg.loss == "wasserstein":
        mix = plain.unit(cfg.seed, "mix", step, draw, cfg.batch_size, 1, 1, 1)
        total += cfg.gp_weight * (squared_slope(D, mix * real + (1 - mix) * fake).sqrt() - 1).pow(2).mean()
    if step % cfg.penalty_every == 0:
        both = cfg.r1_gamma * squared_slope(D, real) + cfg.r2_gamma * squared_slope(D, fake)
        total += cfg.penalty_every * both.mean() / 2
    return total


def lr_factor(cfg, step):
    progress = (step - 1) / cfg.steps
    decay = {"constant": 1, "linear": 1 - progress, "cosine": math.cos(progress * math.pi / 2) ** 2}[cfg.lr_schedule]
    return decay * min(1, step / max(cfg.warmup_steps, 1))


def augmented(images, noise, policy):
    """DiffAugment at 32 px, one image at a time."""
    result = []
    for image, (brightness, saturation, contrast, down, right, row, column) in zip(images, noise.tolist(), strict=True):
        if "color" in policy:
            image = image + brightness - 0.5
            image = torch.lerp(image.mean(0).expand_as(image), image, 2 * saturation)
            image = torch.lerp(image.mean().expand_as(image), image, contrast + 0.5)
        if "translation" in policy:
            image = F.pad(image, [4] * 4)[:, int(9 * down) :, int(9 * right) :][:, :32, :32]
        if "cutout" in policy:
            image, top, left = image.clone(), int(33 * row) - 8, int(33 * column) - 8
            image[:, max(top, 0) : top + 16, max(left, 0) : left + 16] = 0
        result.append(image)
    return torch.stack(result)


def sometimes_augmented(images, noise, coins, policy, probability):
    kinds = ("color", "translation", "cutout")
    chosen = [
        [kind for kind, coin in zip(kinds, row, strict=True) if kind in policy and coin < probability] for row in coins
    ]
    return torch.cat([augmented(images[[row]], noise[[row]], each) for row, each in enumerate(chosen)])


def reference(cfg):
    column, is_conditional = getattr(cfg, "embedding_column", None), hasattr(cfg, "embedding_column")
    data, size = load_images(cfg.data, cfg.image_size, cfg, embedding_column=column), cfg.batch_size
    conditions = torch.tensor(data.embeddings).double() if column else torch.tensor(data.labels)
    mismatch = is_conditional and (cfg.mismatch_weight or (0.5 if column else 0))
    torch.manual_seed(cfg.seed)
    classes = data.classes if is_conditional and not column else None
    networks = build_networks(cfg, data.channels, classes=classes, embeddings=data.embeddings)
    G, D = (plain.with_reference_layers(each, size // cfg.norm_group) for each in networks)
    for frozen in (D.main[:4], G.condition) if cfg.freeze else ():
        frozen.requires_grad_(False)
    gradients, rows, ema = [], [], plain.weights(G)
    probability = 0.0 if cfg.augment_target else 1.0
    g_learner = plain.Learner(G, cfg.g_lr, cfg.betas, gradients, cfg.max_grad_norm)
    d_learner = plain.Learner(D, cfg.d_lr, cfg.betas, gradients, cfg.max_grad_norm)

    for step in range(1, cfg.steps + 1):
        for draw in range(cfg.d_updates):
            original, indices = plain.real_images(data.images, cfg.seed, "real", step, draw, size, cfg.flip)
            condition = conditions[indices] if is_conditional else None
            critic = partial(D, condition=condition)
            jitter = plain.unit(cfg.seed, "jitter", step, draw, size, 2, 7)
            generated = G(plain.gaussian(cfg.seed, "z", step, draw, size, cfg.latent_dim), condition)
            coins = plain.unit(cfg.seed, "coins", step, draw, size, 2, 3)
            real, fake = (
                sometimes_augmented(images, jitter[:, side], coins[:, side], cfg.augment, probability)
                for side, images in enumerate([original, generated])
            )

            logits = {"real_logit": critic(real).mean().item(), "fake_logit": critic(fake).mean().item()}
            if cfg.augment_target:
                logits |= {"real_sign": critic(real).sign().mean().item(), "augment_p": probability}
            d_loss = d_objective(cfg, critic(real), critic(fake.detach()))
            if mismatch:
                other = conditions[plain.order(cfg.seed, "other", step, draw, len(data), size)]
                pairs = zip(critic(fake.detach()), D(real, other), map(torch.equal, other, condition), strict=True)
                negatives = torch.stack([on_fake if is_right else on_wrong for on_fake, on_wrong, is_right in pairs])
                d_loss += mismatch * (d_objective(cfg, critic(real), negatives) - d_loss)
            d_row = d_learner.update(d_loss + penalties(cfg, critic, real, fake, step, draw), lr_factor(cfg, step))

        g_loss = g_objective(cfg, critic(real), critic(fake))
        if is_conditional:
            means = [critic(each, with_features=True)[1].mean(0) for each in (fake, real)]
            g_loss += cfg.feature_matching_weight * F.mse_loss(*means) + cfg.l1_weight * F.l1_loss(generated, original)
        g_row = g_learner.update(g_loss, lr_factor(cfg, step))
        if cfg.augment_target:
            probability += (logits["real_sign"] - cfg.augment_target) * size / IMAGES_TO_ADAPT
            probability = min(max(probability, 0), 0.8)
        ema = plain.average(ema, G, step, size, cfg.ema_half_life)
        rows.append(plain.prefixed("train/d_", d_row | logits) | plain.prefixed("train/g_", g_row))

    assert not cfg.augment_target or any(0.1 < row["train/d_augment_p"] < 0.8 for row in rows)
    state = {"/G/network/": plain.weights(G), "/D/network/": plain.weights(D), "/ema/": ema}
    return gradients, state, rows
