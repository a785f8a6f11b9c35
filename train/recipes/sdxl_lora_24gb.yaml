# LCM-LoRA for SDXL, sized for one 24 GB card. The memory is estimated, not measured.
method: lcm-lora
teacher: stabilityai/stable-diffusion-xl-base-1.0
resolution: 1024
max_steps: 1000
batch_size: 12
device_batch_size: 2
gradient_checkpointing: true
learning_rate: 1.0e-4
lora_rank: 64
guidance: [8.5]
