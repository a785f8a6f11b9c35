# Not run to completion. Unconditional CIFAR-10, after arXiv 2505.13447.
method: meanflow
model: unet-cifar
resolution: 32
labels: false
max_steps: 800000
batch_size: 1024
learning_rate: 6.0e-4
warmup_steps: 10000
adam_beta2: 0.999
dropout: 0.2
time_mean: -2.0
time_deviation: 2.0
jump_share: 0.75
adaptive_power: 0.75
export_decay: 0.99995
