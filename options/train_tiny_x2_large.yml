# The second stage of tiny-x2, with larger patches, on one or two devices. docs/model-card.md gives the data.
# Needs this package's `basicsr train`; stock BasicSR has no Muon.
name: train_tiny_x2_large
model_type: SRModel
scale: 2
num_gpu: auto
manual_seed: 1

datasets:
  train:
    name: mixed
    type: PairedImageDataset
    dataroot_gt: datasets/mixed/HR.lmdb
    dataroot_lq: datasets/mixed/LR_x2.lmdb
    io_backend: {type: lmdb}
    gt_size: 128
    use_hflip: true
    use_rot: true
    batch_size_per_gpu: 2
    num_worker_per_gpu: 0
  val:
    name: held
    type: PairedImageDataset
    dataroot_gt: datasets/held/HR_x2
    dataroot_lq: datasets/held/LR_x2
    io_backend: {type: disk}

network_g:
  type: HAAT
  upscale: 2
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
  pretrain_network_g: experiments/train_tiny_x2/models/net_g_latest.pth

train:
  batch: 4
  total_iter: 8000
  warmup_iter: 20
  ema_decay: 0.998
  optim_g:
    type: Muon
    lr: !!float 1e-3
    fallback_lr_scale: 0.1  # AdamW's rate, for the outer layers, norms and tables
    momentum: 0.9
    nesterov: true
    weight_decay: 0.02
  scheduler:
    type: CosineAnnealingRestartLR
    periods: [8000]
    restart_weights: [1]
    eta_min: !!float 2e-5
  pixel_opt: {type: LumaRMSELoss}
  bf16: auto

val:
  val_freq: 1000
  metrics:
    psnr_y: {type: calculate_psnr, crop_border: 2, test_y_channel: true}

logger:
  print_freq: 100
  save_checkpoint_freq: 500
  keep_checkpoints: 2
  use_tb_logger: true
