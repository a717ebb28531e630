# Scores the result of train_HAAT_SRx3.yml on Set5 and Set14, one image at a time:
#   basicsr test -opt options/test_HAAT_SRx3.yml
name: test_HAAT_SRx3
model_type: SRModel
scale: 3
num_gpu: auto
manual_seed: 0

datasets:
  # Written by `haat prepare test`: see datasets/README.md.
  # For LR files named as DIV2K's are (babyx3.png), add filename_tmpl: '{}x3'.
  test_1:
    name: Set5
    type: PairedImageDataset
    dataroot_gt: datasets/Set5/HR_x3
    dataroot_lq: datasets/Set5/LR_x3
    io_backend: {type: disk}
  test_2:
    name: Set14
    type: PairedImageDataset
    dataroot_gt: datasets/Set14/HR_x3
    dataroot_lq: datasets/Set14/LR_x3
    io_backend: {type: disk}

# Scored too if their folders are there. Stock BasicSR ignores this section.
optional_datasets:
  test_3:
    name: BSD100
    type: PairedImageDataset
    dataroot_gt: datasets/BSD100/HR_x3
    dataroot_lq: datasets/BSD100/LR_x3
    io_backend: {type: disk}
  test_4:
    name: Urban100
    type: PairedImageDataset
    dataroot_gt: datasets/Urban100/HR_x3
    dataroot_lq: datasets/Urban100/LR_x3
    io_backend: {type: disk}
  test_5:
    name: Manga109
    type: PairedImageDataset
    dataroot_gt: datasets/Manga109/HR_x3
    dataroot_lq: datasets/Manga109/LR_x3
    io_backend: {type: disk}

network_g:
  type: HAAT
  upscale: 3
  embed_dim: 180
  num_groups: 6
  num_heads: 6
  window_size: 16
  grid_heads: 3
  window_heads: 2
  squeeze_factor: 16
  use_checkpoint: false

path:
  pretrain_network_g: experiments/train_HAAT_SRx3/models/net_g_latest.pth
  param_key_g: params_ema

val:
  save_img: true
  suffix: ~
  metrics:
    # Y channel, border = scale: the protocol of the figures in the paper's Table 1.
    psnr_y: {type: calculate_psnr, crop_border: 3, test_y_channel: true}
    ssim_y: {type: calculate_ssim, crop_border: 3, test_y_channel: true}
    # RGB, border = 2 x scale: the protocol that the paper's text describes.
    psnr_rgb: {type: calculate_psnr, crop_border: 6, test_y_channel: false}
    ssim_rgb: {type: calculate_ssim, crop_border: 6, test_y_channel: false}
