"""The oracle."""

import torch

from altopt.kernels.softmax.spec import SoftmaxJob, Summary


def softmax_gradient(job: SoftmaxJob) -> None:
    products, (outer, inner), summary = job.products.float(), job.curve, Summary(*job.summary.unbind(1))
    targets = job.targets.clamp(0, products.shape[1] - 1)[:, None]
    has_target = job.targets == targets[:, 0]
    capped = (inner * products).tanh_() if inner else products
    if not job.is_summarised:
        summary.largest.copy_(capped.amax(1))
    shifted = (capped - summary.largest[:, None]).mul_(outer)
    if not job.is_summarised:
        summary.log_sum.copy_(shifted.logsumexp(1))
        summary.mean_logit.copy_(outer * capped.mean(1))
    log_probabilities = shifted.sub_(summary.log_sum[:, None])
    probabilities = log_probabilities.exp()
    if not job.is_summarised:
        summary.loss.copy_(torch.where(has_target, -log_probabilities.gather(1, targets)[:, 0], 0))
        summary.entropy.copy_(torch.special.entr(probabilities).sum(1))
        summary.log_sum_of_squares.copy_(probabilities.square().sum(1).log())
        summary.is_top.copy_(products.argmax(1) == job.targets)
    gradient = probabilities.scatter_add_(1, targets, -has_target[:, None].float())
    if inner:
        gradient *= 1 - capped.square()
    job.products.copy_(gradient.mul_(job.gain))
