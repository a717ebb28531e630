# x4 from a trained x2 network, in half the steps at half the rate.
# Needs this package's `basicsr train`; in a fork, first run `haat convert --scale 4` on the weights.
name: train_HAAT_SRx4_from_x2
model_type: SRModel
scale: 4
num_gpu: auto
manual_seed: 0

datasets:
  train:
    name: DF2K
    type: PairedImageDataset
    # Written by `haat prepare train`: see datasets/README.md.
    dataroot_gt: datasets/DF2K/HR.lmdb
    dataroot_lq: datasets/DF2K/LR_x4.lmdb
    io_backend: {type: lmdb}
    # For DIV2K's own folders, which load more slowly, use these lines instead:
    # dataroot_gt: datasets/DIV2K_train_HR
    # dataroot_lq: datasets/DIV2K_train_LR_bicubic/X4
    # filename_tmpl: '{}x4'
    # io_backend: {type: disk}
    gt_size: 256
    use_hflip: true
    use_rot: true
    batch_size_per_gpu: 4
    num_worker_per_gpu: 2
  val_1:
    name: Set5
    type: PairedImageDataset
    dataroot_gt: datasets/Set5/HR_x4
    dataroot_lq: datasets/Set5/LR_x4
    io_backend: {type: disk}
  val_2:
    name: Set14
    type: PairedImageDataset
    dataroot_gt: datasets/Set14/HR_x4
    dataroot_lq: datasets/Set14/LR_x4
    io_backend: {type: disk}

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
  pretrain_network_g: experiments/train_HAAT_SRx2/models/net_g_latest.pth
  resume_state: ~

train:
  total_iter: 250000
  warmup_iter: -1
  batch: 32  # on any number of GPUs. Stock BasicSR ignores it, and needs 8 GPUs for this batch
  ema_decay: 0.999
  optim_g:
    type: Adam
    lr: !!float 1e-4
    weight_decay: 0
    betas: [0.9, 0.99]
  scheduler:
    type: MultiStepLR
    milestones: [125000, 200000, 225000, 237500]
    gamma: 0.5
  pixel_opt:
    type: L1Loss
  # On where the GPU has them. Stock BasicSR ignores these two, and is only slower for it.
  bf16: auto
  compile: auto

val:
  val_freq: 5000
  save_img: false
  metrics:
    # Y channel, border = scale: the protocol of the figures in the paper's Table 1.
    psnr_y: {type: calculate_psnr, crop_border: 4, test_y_channel: true}
    ssim_y: {type: calculate_ssim, crop_border: 4, test_y_channel: true}
    # RGB, border = 2 x scale: the protocol that the paper's text describes.
    psnr_rgb: {type: calculate_psnr, crop_border: 8, test_y_channel: false}
    ssim_rgb: {type: calculate_ssim, crop_border: 8, test_y_channel: false}

logger:
  print_freq: 200
  save_checkpoint_freq: 5000
  use_tb_logger: true

dist_params:
  backend: nccl
  port: 29500
