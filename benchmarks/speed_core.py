"""The numerical core's rows of speed.py. Peers are imported late, so that they add nothing to our peak memory."""

import time
from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from timing import Timing, held_out, timing

from torchmpam import Surface, Volume
from torchmpam.clustering import expectation_maximisation, spectral_embedding
from torchmpam.geometry import mask_to_surface, remesh, sample_profiles
from torchmpam.geometry.distances import surface_distance
from torchmpam.geometry.pairwise import kernel_sum, spread_order
from torchmpam.geometry.transforms import homogeneous, rotation_matrix, transform_points
from torchmpam.metrics import score
from torchmpam.registration import CurrentsConfig, currents_distance, em_icp, register_currents
from torchmpam.registration.reference import align_surface

VERTICES = 7586
# The dense registration is stopped once it has had this many times our time.
PATIENCE = 25


def liver(vertices: int, device: str, index: int = 0) -> Surface:
    return remesh(mask_to_surface(held_out("liver", index)[1]), vertices).to(device)


def profiles_of(count: int, device: str, index: int = 0) -> torch.Tensor:
    scan, surface = held_out("liver", index)[0].to(device), liver(round(1.1 * count), device, index)
    profiles = sample_profiles(scan, surface.vertices, surface.normals(), torch.arange(-9.0, 7, device=device))
    return profiles[torch.randperm(len(profiles))[:count]]


def embedding(device: str) -> Iterator[Timing]:
    small, large = profiles_of(VERTICES, device), profiles_of(35280, device)
    ours, bigger = (
        timing(f"`spectral_embedding`, {len(each):,} profiles", lambda each=each: spectral_embedding(each, 960), 5)
        for each in (small, large)
    )
    from scipy import sparse
    from scipy.sparse.linalg import eigsh
    from sklearn.neighbors import kneighbors_graph

    def peer() -> np.ndarray:
        graph = kneighbors_graph(small.cpu().numpy(), round(0.14 * len(small)), mode="distance", n_jobs=-1)
        graph.data = np.exp(-(graph.data**2) / (2 * 960**2))
        graph = graph.maximum(graph.T)
        scaling = sparse.diags(np.asarray(graph.sum(1)).ravel() ** -0.5)
        return eigsh(scaling @ graph @ scaling, 20, which="LA")[1][:, -3:]

    exact = ours.beside("scikit-learn and SciPy", peer, 2)
    ours.note = f"cosine {np.linalg.svd(np.linalg.qr(ours.result.eigenvectors[:, :3].cpu())[0].T @ exact)[1].min():.4f}"
    bigger.note = f"{bigger.seconds / ours.seconds:.1f} times the row above"
    yield from (ours, bigger)


def mixtures(device: str) -> Iterator[Timing]:
    """The spectral coordinates of 5 livers' profiles at 7 widths each. Both sides start alike, and stop alike."""
    livers = [profiles_of(VERTICES, device, index) for index in range(5)]
    embeddings = [spectral_embedding(each, sigma).eigenvectors for each in livers for sigma in range(400, 1100, 100)]
    points = F.normalize(torch.stack(embeddings)[..., :4], dim=-1)
    centres = torch.stack([each[spread_order(each, 4)] for each in points])
    ours = timing("EM, 35 meshes as one batch", lambda: expectation_maximisation(points, centres), 5)
    from sklearn.mixture import GaussianMixture

    start = expectation_maximisation(points, centres, iterations=1).modes

    def peer() -> list[float]:
        likelihoods = []
        for own, counts, means, covariances in zip(points.cpu(), *(each.cpu().double() for each in start), strict=True):
            first = {
                "weights_init": counts / counts.sum(),
                "means_init": means,
                "precisions_init": covariances.inverse(),
            }
            first = {name: value.numpy() for name, value in first.items()}
            mixture = GaussianMixture(4, reg_covar=1e-3, tol=3e-3, max_iter=50, init_params="random_from_data", **first)
            likelihoods.append(mixture.fit(own.numpy()).lower_bound_)
        return likelihoods

    theirs = np.mean(ours.beside("scikit-learn", peer, 3))
    ours.note = f"log-likelihood {ours.result.log_likelihood.mean():.3f} against {theirs:.3f}"
    yield ours


def _affine_pair(count: int, device: str) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Points on a liver, others on its affine image, and where the first truly go."""
    surface = liver(8000, device)
    corners = surface.vertices[surface.faces[torch.randint(len(surface.faces), (2, count))]]
    source, other = (F.normalize(-torch.rand_like(corners[..., :1]).log(), p=1, dim=-2) * corners).sum(-2)
    strain = torch.tensor([[1.1, 0.08, 0], [0, 0.92, 0.05], [0, 0, 1.05]])
    truth = homogeneous(rotation_matrix(torch.tensor([0.15, -0.1, 0.2])) @ strain, torch.tensor([20.0, -10, 30]))
    return source, transform_points(truth.to(device), other), transform_points(truth.to(device), source)


def icp(device: str) -> Iterator[Timing]:
    source, target, true = _affine_pair(3000, device)
    ours = timing("`em_icp`, affine, 3,000 points", lambda: em_icp(source, target, "affine"), 5)
    import pycpd

    fixed, moving, wanted = ((each - target.mean(0)).cpu().double().numpy() for each in (target, source, true))
    moved = ours.beside("pycpd", lambda: pycpd.AffineRegistration(X=fixed, Y=moving).register()[0])
    error = (transform_points(ours.result.matrix, source) - true).norm(dim=1).mean()
    ours.note = f"error {error:.2f} mm against {np.linalg.norm(moved - wanted, axis=1).mean():.2f}"
    yield ours


def large_icp(device: str) -> Iterator[Timing]:
    source, target, true = _affine_pair(100_000, device)
    ours = timing("`em_icp`, affine, 100,000 points", lambda: em_icp(source, target, "affine"), 1)
    ours.note = f"error {(transform_points(ours.result.matrix, source) - true).norm(dim=1).mean():.2f} mm"
    yield ours


def currents(device: str) -> Iterator[Timing]:
    target, config = liver(VERTICES, device, 1), CurrentsConfig()
    source = align_surface(liver(VERTICES, device), target)
    ours = timing(f"Currents, about {VERTICES:,} vertices", lambda: register_currents(source, target), 2)
    fit, width = float(surface_distance(ours.result, target)), config.widths[-1] * float(target.radius())

    def dense() -> float:
        """The finest level alone, with a control at each vertex and every kernel summed exactly."""
        controls, sigma = torch.zeros_like(source.vertices, requires_grad=True), config.stiffness * width
        began, best, scale = time.perf_counter(), torch.inf, float(target.area()) * width**2

        def objective() -> torch.Tensor:
            nonlocal best
            vertices = source.vertices
            for _ in range(config.flow_steps):
                vertices = vertices + kernel_sum(vertices, source.vertices, controls, sigma) / config.flow_steps
            moved = source.with_vertices(vertices)
            best = min(best, float(surface_distance(moved, target).detach()))
            if best <= fit or time.perf_counter() - began > PATIENCE * ours.seconds:
                raise TimeoutError
            stretch = (moved.edge_lengths() / source.edge_lengths()).log().var()
            loss = (currents_distance(moved, target, width) / scale + config.stretch_weight * stretch) * len(controls)
            (controls.grad,) = torch.autograd.grad(loss, controls)
            return loss.detach()

        try:
            torch.optim.LBFGS([controls], max_iter=1000, history_size=8, line_search_fn="strong_wolfe").step(objective)
        except TimeoutError:
            return best
        return best

    theirs = ours.beside("dense kernels, one level", dense)
    ours.note = f"fit {fit:.2f} mm" + f"; the peer was stopped at {theirs:.2f}" * (theirs > fit)
    yield ours


def metrics(device: str) -> Iterator[Timing]:
    mask = held_out("liver", size=(512, 512, 120))[1].to(device)
    other, spacing = mask.data.roll((3, -2, 1), (0, 1, 2)), mask.spacing.tolist()
    ours = timing("All metrics, 512 x 512 x 120", lambda: score(Volume(other, mask.affine), mask))
    from monai import metrics as monai

    def peer() -> None:
        pair = other[None, None], mask.data[None, None]
        monai.compute_dice(*pair)
        monai.compute_surface_dice(*pair, [2.0], spacing=spacing)
        monai.compute_average_surface_distance(*pair, symmetric=True, spacing=spacing)
        monai.compute_hausdorff_distance(*pair, percentile=95, spacing=spacing)
        monai.compute_hausdorff_distance(*pair, spacing=spacing)

    ours.beside("MONAI", peer)
    yield ours


ROWS = (embedding, mixtures, icp, large_icp, currents, metrics)
