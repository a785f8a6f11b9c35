# A full SD1.5 LCM with a guidance input, at the paper's rate for 4,000 steps. Adam moves a weight
# by about the rate at each step, so the 1,000 steps at 1e-6 of diffusers' example leave that input near zero.
method: lcm
teacher: stable-diffusion-v1-5/stable-diffusion-v1-5
resolution: 512
max_steps: 4000
batch_size: 12
learning_rate: 8.0e-6
ema_decay: 0.95
guidance: [6.0, 16.0]
