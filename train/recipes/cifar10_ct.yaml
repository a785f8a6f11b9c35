# Not run to completion. Unconditional CIFAR-10, after arXiv 2303.01469. The paper's optimiser is RAdam.
method: ct
model: unet-cifar
resolution: 32
labels: false
max_steps: 800000
batch_size: 512
learning_rate: 2.0e-4
warmup_steps: 19531
grid_size: [2, 151]
ema_decay: 0.9
export_decay: 0.9999
distance: lpips
time_scale: 1000.0
