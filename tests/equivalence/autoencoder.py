"""The cases of the autoencoder script, and its reference loop."""

import torch
from torch.distributions import Normal, kl_divergence
from torch.nn import functional as F

from equivalence import crops, plain
from gan_common.data import load_crops
from gan_common.models import Autoencoder, PatchDiscriminator, ResNetStages
from train_autoencoder import Settings, main

__all__ = ["Settings", "main"]

FLAGS = crops.FLAGS + " --data {pictures} --d-start 1 --latent-channels 3 --codes 7"
CASES = {"vq": "", "kl": "--latent kl --latent-weight 0.1 --perceptual-weight 0 --no-flip"}


def reference(cfg):
    data = load_crops(cfg.data, 16, cfg)
    torch.manual_seed(cfg.seed)
    backbone = ResNetStages() if cfg.perceptual_weight else lambda images: []
    G, D, gradients, rows = Autoencoder(16, 3, 2, cfg.latent, 3, 2, 7), PatchDiscriminator(16, 3, 4), [], []
    g_learner, d_learner = (plain.Learner(each, cfg.lr, (0.5, 0.9), gradients) for each in (G, D))
    codes = G.codebook.vectors.clone() if cfg.latent == "vq" else None

    for step in range(1, cfg.steps + 1):
        (x,), rate, row = crops.crops(data, cfg, "real", step), crops.lr_factor(cfg, step), {}
        if codes is None:
            mean, log_variance = G.encoder(x).chunk(2, 1)
            posterior = Normal(mean, (log_variance / 2).exp())
            latent = mean + posterior.scale * plain.gaussian(cfg.seed, "noise", step, 0, 6, 3, 4, 4)
            latent_loss = cfg.latent_weight * kl_divergence(posterior, Normal(0, 1)).mean()
        else:
            vectors = F.normalize(G.encoder(x)).permute(0, 2, 3, 1).reshape(-1, 3)
            nearest = torch.cdist(vectors, codes).argmin(1)
            latent = (codes[nearest] + vectors - vectors.detach()).view(6, 4, 4, 3).permute(0, 3, 1, 2)
            latent_loss = 0.25 * F.mse_loss(vectors, codes[nearest])
            sums = torch.stack([vectors.detach()[nearest == code].sum(0) for code in range(7)])
            codes = F.normalize(codes + 0.1 * 7 * sums / len(vectors))
        made = G.decoder(latent)
        loss = (made - x).abs().mean()
        for ours, theirs in zip(backbone(made), backbone(x), strict=True):
            loss = loss + (2 - 2 * F.cosine_similarity(ours, theirs)).mean()
        if step > cfg.d_start:
            d_loss = F.relu(1 - D(x)).mean() + F.relu(1 + D(made.detach())).mean()
            row = plain.prefixed("train/d_", d_learner.update(d_loss, rate))
            fooling, last = -D(made).mean(), G.decoder[-2].weight
            norms = [torch.autograd.grad(each, last, retain_graph=True)[0].norm() for each in (loss, fooling)]
            row["train/g_adaptive_weight"] = weight = (norms[0] / (norms[1] + 1e-4)).item()
            loss = loss + cfg.adversarial_weight * weight * fooling
        rows.append(row | plain.prefixed("train/g_", g_learner.update(loss + latent_loss, rate)))
    g_state = plain.weights(G) | ({} if codes is None else {"codebook.vectors": codes})
    return gradients, {"/G/network/": g_state, "/D/network/": plain.weights(D)}, rows
