"""The rates that estimates rest on."""

from typing import NamedTuple

from jaxcp._errors import InputError


class Hardware(NamedTuple):
    """Of one device. Links are in GB/s and one way; the network is the share of one card in the usual machine."""

    peak_tflops: float  # dense bfloat16
    link: float
    network: float
    linear_share: float = 0.5  # of the peak
    attention_share: float = 0.4


# From the makers' data sheets. The first name that a device's kind holds counts.
CARDS = {
    "H100 PCIe": Hardware(756, 50, 25),
    "H100 NVL": Hardware(835, 50, 25),
    "H100": Hardware(989, 450, 50),
    "H200": Hardware(989, 450, 50),
    "B200": Hardware(2250, 900, 50),
    "A100": Hardware(312, 300, 25),
    "L40S": Hardware(362, 25, 12),
    "L4": Hardware(121, 25, 3),
}
# One core in float32, with the shares that `benchmarks.dynamic_cpu` measures. Its links are a round guess.
CPU = Hardware(0.1, 1, 1, linear_share=0.25, attention_share=0.38)


def card_of(device_kind: str) -> Hardware | None:
    words = " {} ".format(device_kind.replace("-", " ").lower())
    return next((card for name, card in CARDS.items() if f" {name.lower()} " in words), None)


def hardware_of(device_kind: str) -> Hardware:
    """Only the ratios matter to a plan, so an unknown accelerator is taken for an H100."""
    return CPU if device_kind == "cpu" else card_of(device_kind) or CARDS["H100"]


def named_hardware(name: str) -> Hardware:
    known = {card.lower().replace(" ", "-"): hardware for card, hardware in CARDS.items()} | {"cpu": CPU}
    if name.lower() not in known:
        raise InputError(f"--gpu={name!r} is not a known card; use one of {', '.join(known)}.")
    return known[name.lower()]
