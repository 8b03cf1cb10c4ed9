"""The sum of sparse tensors, which DDP needs for the gradients of embeddings."""

import torch
from torch import Tensor

from ._tensors import AllGather


def all_reduce(tensor: Tensor, size: int, all_gather: AllGather) -> None:
    """Every rank gets all entries and adds them up alike, so all have the same bits."""
    own = tensor.detach().coalesce()
    header = torch.tensor([own._nnz(), own.sparse_dim(), *own.shape], device="cpu")
    headers = [torch.empty_like(header) for _ in range(size)]
    all_gather(headers, header)
    counts, layouts = zip(*((int(it[0]), it[1:].tolist()) for it in headers), strict=True)
    for rank, layout in enumerate(layouts):
        if layout != layouts[0]:
            raise ValueError(
                f"all_reduce: rank {rank} has shape {layout[1:]} with {layout[0]} sparse "
                f"dimensions, where rank 0 has {layouts[0][1:]} with {layouts[0][0]}"
            )

    def of_all_ranks(rows: Tensor) -> Tensor:
        whole = rows.new_empty(sum(counts), *rows.shape[1:])
        all_gather(list(whole.split(counts)), rows)
        return whole

    indices, values = of_all_ranks(own.indices().t()).t(), of_all_ranks(own.values())
    total = torch.sparse_coo_tensor(indices, values, own.shape, check_invariants=False).coalesce()
    with torch.no_grad():
        tensor.copy_(total)
