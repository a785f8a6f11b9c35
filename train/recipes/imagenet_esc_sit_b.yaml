# Not run to completion. ImageNet-256 in class folders, 240 epochs, after arXiv 2512.11831.
method: esc
model: sit-b/2
vae: stabilityai/sd-vae-ft-mse
resolution: 256
learning_rate: 1.0e-4
adam_beta2: 0.95
export_decay: 0.9999
label_dropout: 0.1
max_steps: 600000
batch_size: 512
guidance: [2.0]
guidance_kappa: 0.5
guided_times: [0.0, 1.0]
plug_in_share: 0.5
class_group_size: 64
gradual_share: 0.033
