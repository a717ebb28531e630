# The second stage of photo-x4, with larger patches, on one or two devices. docs/model-card.md gives the data.
# Needs this package's `basicsr train`; stock BasicSR has no Muon.
name: train_photo_x4_large
model_type: SRModel
scale: 4
num_gpu: auto
manual_seed: 1

datasets:
  train:
    name: photo
    type: HRImageDataset
    dataroot_gt: datasets/photo/HR.lmdb
    damage: {clean: 0.2, other_filter: 0.25, no_antialiasing: 0.35, blur: 0.08, sharpen: 0.08, noise: 0.25, jpeg: 0.5}
    io_backend: {type: lmdb}
    gt_size: 256
    use_hflip: true
    use_rot: true
    batch_size_per_gpu: 2
    num_worker_per_gpu: 0
  val:
    name: held
    type: HRImageDataset
    dataroot_gt: datasets/held/HR_x4
    damage: true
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
  repeat_edges: true
  img_range: 8
  init: local

path:
  pretrain_network_g: experiments/train_photo_x4/models/net_g_latest.pth

train:
  batch: 8
  total_iter: 4000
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
    periods: [4000]
    restart_weights: [1]
    eta_min: !!float 2e-5
  pixel_opt: {type: LumaRMSELoss}
  bf16: auto

val:
  val_freq: 1000
  metrics:
    psnr_y: {type: calculate_psnr, crop_border: 4, test_y_channel: true}

logger:
  print_freq: 100
  save_checkpoint_freq: 500
  keep_checkpoints: 2
  use_tb_logger: true
