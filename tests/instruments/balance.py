"""Counts the live tiles that each device gets in each token order."""

from typing import Any

import numpy as np

from jaxcp import TokenOrder
from jaxcp.attn.balance import sending_order, tile_size
from jaxcp.attn.block_map import block_map
from jaxcp.attn.masks import Labels, Mask
from tests.instruments.masks import labels_of


def imbalance(order: TokenOrder, ids: np.ndarray, tile: int = 128) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each row: the busiest device's live tiles, and the sum over a ring's steps of the busiest device's, both
    over the mean device's; and that mean."""
    ordered, devices = order.reorder(ids, fill=-1), order.devices
    labels = Labels(ordered.array, ordered.order.places)
    tiles = block_map(Mask(right=0), labels, labels, tile, tile)
    live = (tiles.partial | tiles.full).reshape(len(ids), devices, -1, devices, tiles.full.shape[-1] // devices)
    by_block, device = live.sum((2, 4)), np.arange(devices)
    mean = by_block.sum((1, 2)) / devices
    in_a_ring = sum(by_block[:, device, device - step].max(1) for step in range(devices))
    return by_block.sum(2).max(1) / mean, in_a_ring / mean, mean


def busiest_over_mean(mask: dict[str, Any], length: int, devices: int, tile: int = 128) -> dict[str, tuple[float, ...]]:
    """For each order, the busiest device's live tiles over the mean, the same summed over a ring's steps, and the
    number of all live tiles over that in natural order."""
    labels = labels_of(mask)

    def live(query_order: Any, key_order: Any, tile: int) -> np.ndarray:
        queries, keys = labels[0].map(lambda x: x[:, query_order]), labels[1].map(lambda x: x[:, key_order])
        return np.logical_or(*block_map(Mask(), queries, keys, tile, tile))[0]

    def as_devices_deal(work: np.ndarray) -> np.ndarray:
        """Plays the all-to-all of `attn.balance` through, and returns the token in each slot."""
        own = np.arange(length).reshape(devices, len(work) // devices, -1)
        orders = [
            np.asarray(sending_order(x[None], devices, rank))[0] for rank, x in enumerate(np.split(work, devices))
        ]
        sent = np.array([tiles[order] for tiles, order in zip(own, orders, strict=True)])
        return sent.reshape(devices, devices, -1).swapaxes(0, 1).ravel()

    natural = np.arange(length)
    coarse = live(natural, natural, tile_size(length // devices, devices))
    orders = {
        "zigzag": [TokenOrder.zigzag(length, devices).places[0]] * 2,
        "plain arrays": [as_devices_deal(coarse.sum(axis)) for axis in (1, 0)],
        "dealt": [TokenOrder.dealt(devices=devices, **mask).places[0]] * 2,
    }

    def ratios(order: list[np.ndarray]) -> tuple[float, ...]:
        tiles, rank = live(*order, tile), np.arange(devices)
        by_block = tiles.reshape(devices, len(tiles) // devices, devices, -1).sum((1, 3))
        mean, in_a_ring = by_block.sum() / devices, sum(by_block[rank, rank - step].max() for step in rank)
        return by_block.sum(1).max() / mean, in_a_ring / mean, tiles.sum() / live(natural, natural, tile).sum()

    return {name: ratios(order) for name, order in orders.items()}
