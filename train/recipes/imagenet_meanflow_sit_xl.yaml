# Not run to completion. ImageNet-256 in class folders, 240 epochs, after arXiv 2505.13447.
method: meanflow
model: sit-xl/2
vae: stabilityai/sd-vae-ft-mse
resolution: 256
learning_rate: 1.0e-4
adam_beta2: 0.95
export_decay: 0.9999
label_dropout: 0.1
max_steps: 1200000
batch_size: 256
guidance: [2.5]
guidance_kappa: 0.92
guided_times: [0.0, 0.75]
