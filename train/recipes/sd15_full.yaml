# A full SD1.5 LCM with a guidance input, with the settings of diffusers' example.
method: lcm
teacher: stable-diffusion-v1-5/stable-diffusion-v1-5
resolution: 512
max_steps: 1000
batch_size: 12
learning_rate: 1.0e-6
ema_decay: 0.95
guidance: [6.0, 16.0]
