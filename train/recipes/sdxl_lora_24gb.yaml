# LCM-LoRA for SDXL. It fits one 24 GB card, and chooses its batch layout to suit.
method: lcm-lora
teacher: stabilityai/stable-diffusion-xl-base-1.0
resolution: 1024
max_steps: 1000
batch_size: 12
learning_rate: 1.0e-4
lora_rank: 64
guidance: [8.5]
