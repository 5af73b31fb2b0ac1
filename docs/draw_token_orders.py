"""Draws token_orders.png. It needs matplotlib."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.colors import ListedColormap

from jaxcp import TokenOrder

DEVICES, DOCUMENTS = 4, [6, 38, 8, 12]
ids = np.repeat(np.arange(len(DOCUMENTS)), DOCUMENTS)
visible = np.tril(ids[:, None] == ids)
orders = [getattr(TokenOrder, kind)(len(ids), DEVICES) for kind in ("contiguous", "zigzag", "striped")]
orders.append(TokenOrder.dealt(ids[None], DEVICES, is_causal=True))
colours = ListedColormap(["#0072B2", "#E69F00", "#009E73", "#CC79A7"])

figure, panels = plt.subplots(1, len(orders), figsize=(11, 3.3), layout="constrained")
for panel, order in zip(panels, orders, strict=True):
    device = np.argsort(order.places[0]) // (len(ids) // DEVICES)
    loads = np.bincount(device, visible.sum(1)).astype(int)
    panel.imshow(np.where(visible, device[:, None], np.nan), cmap=colours, interpolation="nearest")
    panel.set(title=order.kind, xticks=[], yticks=[], xlabel=f"pairs per device: {', '.join(map(str, loads))}")
panels[0].set_ylabel("queries, coloured by device")
figure.savefig(Path(__file__).with_name("token_orders.png"), dpi=90)
