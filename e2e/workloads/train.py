"""A small DDP run with dropout, so that its weights depend on every rank's random state."""

import steering
import torch
import torch.distributed as dist

import drawbar

BATCH = 12

dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
layers = [torch.nn.Linear(16, 64), torch.nn.Tanh(), torch.nn.Dropout(0.1), torch.nn.Linear(64, 1)]
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers), find_unused_parameters=True)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

with drawbar.Run(model=model, optimizer=optimizer) as run:
    for step in run.steps(steering.STEPS):
        steering.before_step(step)
        inputs = torch.randn(BATCH, 16, generator=torch.Generator().manual_seed(step))[rank::ranks]
        loss = (model(inputs).squeeze(1) - inputs[:, 0] * inputs[:, 1]).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        run.report(loss=loss, tokens=len(inputs))
        steering.after_step(step)

steering.publish(model)
dist.destroy_process_group()
