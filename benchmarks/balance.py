"""How evenly each token order loads 8 devices, on packed rows of the standard library's files.

python -m benchmarks.balance
"""

from jaxcp import TokenOrder
from tests.instruments.balance import imbalance
from tests.instruments.corpus import standard_library_rows

LENGTH, DEVICES, ROWS = 65_536, 8, 64


if __name__ == "__main__":
    ids = standard_library_rows(LENGTH, ROWS)
    orders = [getattr(TokenOrder, kind)(LENGTH, DEVICES) for kind in ("contiguous", "zigzag", "striped")]
    orders.append(TokenOrder.dealt(ids, DEVICES, is_causal=True))
    for tile in (128, 512):
        least = imbalance(orders[0], ids, tile)[2]
        print(f"tiles of {tile}, {ROWS} rows, mean (worst):\n| Order | Busiest device | Ring steps | Live tiles |")
        for order in orders:
            busiest, in_a_ring, mean = imbalance(order, ids, tile)
            cells = (f"{x.mean():.3f} ({x.max():.3f})" for x in (busiest, in_a_ring, mean / least))
            print(f"| {order.kind} | {' | '.join(cells)} |")
