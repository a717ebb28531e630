# The bundled tiny-x4, on one device. docs/model-card.md gives the data.
# Needs this package's `basicsr train`; stock BasicSR has no Muon.
name: train_tiny_x4
model_type: SRModel
scale: 4
num_gpu: auto
manual_seed: 0

datasets:
  train:
    name: small
    type: PairedImageDataset
    dataroot_gt: datasets/small/HR.lmdb
    dataroot_lq: datasets/small/LR_x4.lmdb
    io_backend: {type: lmdb}
    gt_size: 128
    use_hflip: true
    use_rot: true
    batch_size_per_gpu: 8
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
  embed_dim: 64
  num_groups: 2
  num_heads: 2
  window_size: 8
  growth: 16
  grid_region: 32
  grid_heads: 1
  window_heads: 1
  squeeze_factor: 8
  drop_path_rate: 0
  upsampler: pixelshuffledirect
  bicubic_skip: true

path:
  pretrain_network_g: ~

train:
  total_iter: 11000
  warmup_iter: 50
  ema_decay: 0.99
  optim_g: {type: Muon, lr: !!float 2.5e-3, weight_decay: 0.02, nesterov: true}
  scheduler: {type: CosineAnnealingRestartLR, periods: [11000], eta_min: !!float 2e-5}
  pixel_opt: {type: L1Loss}
  bf16: true  # on a CPU without bf16 instructions, false is much faster

val:
  val_freq: 500
  metrics:
    psnr_y: {type: calculate_psnr, crop_border: 4, test_y_channel: true}

logger:
  print_freq: 100
  save_checkpoint_freq: 500
  keep_checkpoints: 2
  use_tb_logger: true
