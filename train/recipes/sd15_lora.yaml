# LCM-LoRA for SD1.5, with the settings of diffusers' example and one fixed guidance.
method: lcm-lora
teacher: stable-diffusion-v1-5/stable-diffusion-v1-5
resolution: 512
max_steps: 1000
batch_size: 12
learning_rate: 1.0e-4
lora_rank: 64
guidance: [8.5]
