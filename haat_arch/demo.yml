# The recipe of `haat demo`, which fills in the data folders.
name: demo
model_type: SRModel
scale: 2
manual_seed: 0

datasets:
  train:
    name: scikit-image
    type: PairedImageDataset
    gt_size: 64
    use_hflip: true
    use_rot: true
    batch_size_per_gpu: 4

network_g:
  type: HAAT
  embed_dim: 32
  num_groups: 1
  num_heads: 4
  window_size: 8
  growth: 16
  grid_region: 32
  grid_heads: 1
  window_heads: 1
  squeeze_factor: 4
  upsampler: pixelshuffledirect
  bicubic_skip: true
  img_range: 8
  init: local

train:
  total_iter: 400
  warmup_iter: 20
  optim_g: {type: Muon, lr: 1.3e-2, fallback_lr_scale: 0.08, momentum: 0.8, nesterov: true}
  scheduler: {type: CosineAnnealingRestartLR, periods: [400]}
  pixel_opt: {type: CharbonnierLoss, eps: 1e-3}

logger:
  print_freq: 50
