# The third stage of tiny-x4, with larger patches, on one or two devices. docs/model-card.md gives the data.
# Needs this package's `basicsr train`; stock BasicSR has no Muon.
name: train_tiny_x4_large
model_type: SRModel
scale: 4
num_gpu: auto
manual_seed: 2

datasets:
  train:
    name: mixed
    type: PairedImageDataset
    dataroot_gt: datasets/mixed/HR.lmdb
    dataroot_lq: datasets/mixed/LR_x4.lmdb
    io_backend: {type: lmdb}
    gt_size: 256
    use_hflip: true
    use_rot: true
    shuffle_channels: 0.5
    batch_size_per_gpu: 4
    num_worker_per_gpu: 0
  val:
    name: held
    type: PairedImageDataset
    dataroot_gt: datasets/held/HR_x4
    dataroot_lq: datasets/held/LR_x4
    io_backend: {type: disk}

network_g:
  type: HAAT
  upscale: 4
  embed_dim: 48
  num_groups: 2
  num_heads: 4
  window_size: 8
  growth: 16
  grid_region: 32
  grid_heads: 1
  window_heads: 1
  squeeze_factor: 8
  drop_path_rate: 0
  upsampler: pixelshuffledirect
  bicubic_skip: true
  img_range: 8
  init: local

path:
  pretrain_network_g: experiments/train_tiny_x4_long/models/net_g_best.pth

train:
  batch: 8
  total_iter: 7000
  warmup_iter: 20
  ema_decay: 0.996
  optim_g:
    type: Muon
    lr: !!float 1e-3
    fallback_lr_scale: 0.1  # AdamW's rate, for the outer layers, norms and tables
    momentum: 0.9
    nesterov: true
    weight_decay: 0.02
  scheduler:
    type: CosineAnnealingRestartLR
    periods: [7000]
    restart_weights: [1]
    eta_min: !!float 2e-5
  pixel_opt: {type: CharbonnierLoss, eps: !!float 1e-3}
  bf16: auto

val:
  val_freq: 500
  metrics:
    psnr_y: {type: calculate_psnr, crop_border: 4, test_y_channel: true}

logger:
  print_freq: 100
  save_checkpoint_freq: 250
  keep_checkpoints: 2
  use_tb_logger: true
