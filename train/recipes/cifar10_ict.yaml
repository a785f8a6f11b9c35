# Not run to completion. Unconditional CIFAR-10, after arXiv 2310.14189. The paper's optimiser is RAdam.
# The batch size, dropout and average have not been checked against it.
method: ict
model: unet-cifar
resolution: 32
labels: false
max_steps: 400000
batch_size: 1024
learning_rate: 1.0e-4
grid_size: [11, 1281]
dropout: 0.3
export_decay: 0.99993
