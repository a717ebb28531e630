# The paper's network for real photographs, first stage: an L1 loss on damaged pictures.
# UNTESTED at this size: the tests run it with a small network for a few steps.
# The damage and the schedule have the values of Real-ESRGAN's recipes, as HAT and DRCT use them.
name: train_Real_HAAT_SRx4
model_type: RealESRNetModel
scale: 4
num_gpu: auto
manual_seed: 0

# The model damages each HR batch in two rounds, and crops the result to gt_size.
gt_usm: true  # sharpen the targets
gt_size: 256
queue_size: 180  # earlier samples to mix in; a multiple of batch_size_per_gpu

resize_prob: [0.2, 0.7, 0.1]  # larger, smaller, unchanged
resize_range: [0.15, 1.5]
gaussian_noise_prob: 0.5  # otherwise Poisson noise
noise_range: [1, 30]
poisson_scale_range: [0.05, 3]
gray_noise_prob: 0.4
jpeg_range: [30, 95]

second_blur_prob: 0.8
resize_prob2: [0.3, 0.4, 0.3]
resize_range2: [0.3, 1.2]
gaussian_noise_prob2: 0.5
noise_range2: [1, 25]
poisson_scale_range2: [0.05, 2.5]
gray_noise_prob2: 0.4
jpeg_range2: [30, 95]

datasets:
  train:
    name: DF2K
    type: RealESRGANDataset
    # Written by `haat prepare train`: see datasets/README.md.
    dataroot_gt: datasets/DF2K/HR.lmdb
    io_backend: {type: lmdb}
    use_hflip: true
    use_rot: false
    batch_size_per_gpu: 4
    num_worker_per_gpu: 4

    # The blur of each round.
    blur_kernel_size: 21
    kernel_list: &kernels [iso, aniso, generalized_iso, generalized_aniso, plateau_iso, plateau_aniso]
    kernel_prob: &shares [0.45, 0.25, 0.12, 0.03, 0.12, 0.03]
    blur_sigma: [0.2, 3]
    betag_range: [0.5, 4]
    betap_range: [1, 2]
    sinc_prob: 0.1

    blur_kernel_size2: 21
    kernel_list2: *kernels
    kernel_prob2: *shares
    blur_sigma2: [0.2, 1.5]
    betag_range2: [0.5, 4]
    betap_range2: [1, 2]
    sinc_prob2: 0.1
    final_sinc_prob: 0.8

network_g:
  type: HAAT
  upscale: 4
  embed_dim: 180
  num_groups: 6
  num_heads: 6
  window_size: 16
  grid_heads: 3
  window_heads: 2
  squeeze_factor: 16
  use_checkpoint: false

path:
  pretrain_network_g: ~
  resume_state: ~

train:
  total_iter: 1000000
  warmup_iter: -1
  batch: 32
  ema_decay: 0.999
  optim_g: {type: Adam, lr: !!float 1e-4, weight_decay: 0, betas: [0.9, 0.99]}
  scheduler: {type: MultiStepLR, milestones: [1000000], gamma: 0.5}
  pixel_opt: {type: L1Loss}
  bf16: auto
  compile: auto

logger:
  print_freq: 200
  save_checkpoint_freq: 5000
  use_tb_logger: true

dist_params:
  backend: nccl
  port: 29500
