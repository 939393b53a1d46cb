"""A trainer keeps an FP8 copy of its model up to date. Needs no vLLM and no download."""

import torch
from torch import nn

import ckptsync


class Fp8Linear(nn.Module):
    """Checkpoint form: e4m3 weights beside a scale for each 128x128 block."""

    def __init__(self, size):
        super().__init__()
        self.register_buffer("weight", torch.zeros(size, size, dtype=torch.float8_e4m3fn))
        self.register_buffer("weight_scale_inv", torch.ones(size // 128, size // 128))

    def forward(self, x):
        return x @ (self.weight.float() * self.weight_scale_inv.kron(torch.ones(128, 128))).T


trainer, served = nn.Linear(1024, 1024, bias=False), Fp8Linear(1024)
optimizer = torch.optim.Adam(trainer.parameters(), lr=1e-6)

with ckptsync.Publisher("tcp://127.0.0.1:0") as pub, ckptsync.attach(served, pub.address) as replica:
    for step in range(5):
        x = torch.randn(8, 1024)
        optimizer.zero_grad()
        trainer(x).square().mean().backward()
        optimizer.step()

        report = pub.publish(trainer, version=step)

        assert torch.equal(served.weight.float(), ckptsync.quantize(trainer.weight)[0].float())
        error = (served(x) - trainer(x)).norm() / trainer(x).norm()
        print(f"serving {replica.version}: {report.wire_bytes:>9,} bytes as {report.encoding}, FP8 error {error:.1%}")
