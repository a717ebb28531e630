"""The paper's equations, literally and slowly, on one image [H, W, C] and a plain state dict.

Every attention is one score matrix over all pixels, with a rule for which may see which. Nothing
here is shared with the network: no windows, chunks or fused kernels.
"""

import math

import torch
import torch.nn.functional as F


class Reference:
    def __init__(self, weights, settings):
        self.w, self.s = weights, settings

    def linear(self, name, x):
        return x @ self.w[f"{name}.weight"].T + self.w.get(f"{name}.bias", 0)

    def norm(self, name, x):
        x = x - x.mean(-1, keepdim=True)
        x = x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt()
        return x * self.w[f"{name}.weight"] + self.w[f"{name}.bias"]

    def conv(self, name, x):
        weight, bias = self.w[f"{name}.weight"], self.w[f"{name}.bias"]
        mode = "replicate" if self.s.get("repeat_edges") else "constant"
        return F.conv2d(F.pad(x.permute(2, 0, 1), (1, 1, 1, 1), mode), weight, bias).permute(
            1, 2, 0
        )

    def mlp(self, name, x):
        h = self.linear(f"{name}.fc1", x)
        return self.linear(f"{name}.fc2", h * (1 + torch.erf(h / math.sqrt(2))) / 2)

    @staticmethod
    def places(x):
        return torch.cartesian_prod(torch.arange(x.shape[0]), torch.arange(x.shape[1]))

    @staticmethod
    def attention(q, k, v, bias, sees):
        heads, outputs = bias.shape[-1], []
        pieces = (x.flatten(0, 1).chunk(heads, -1) for x in (q, k, v))
        for head, (qh, kh, vh) in enumerate(zip(*pieces, strict=True)):
            scores = qh @ kh.T / math.sqrt(qh.shape[1]) + bias[..., head]
            outputs.append(scores.masked_fill(~sees, -math.inf).softmax(-1) @ vh)
        return torch.cat(outputs, -1).view(v.shape)

    def window_msa(self, name, x, shifted):
        size, at = self.s["window_size"], self.places(x)
        window = (at + (size // 2 if shifted else 0)) // size
        sees = (window[:, None] == window[None]).all(-1)
        offset = (at[:, None] - at[None]).clamp(1 - size, size - 1) + size - 1
        bias = self.w[f"{name}.position_table"][offset[..., 0] * (2 * size - 1) + offset[..., 1]]
        q, k, v = self.linear(f"{name}.qkv", x).chunk(3, -1)
        return self.linear(f"{name}.proj", self.attention(q, k, v, bias, sees))

    def grid_msa(self, name, f_g, f):
        interval, at = self.s["grid_interval"], self.places(f)
        group = torch.cat([at % interval, at // self.s["grid_region"]], -1)
        sees = (group[:, None] == group[None]).all(-1)
        steps = ((at[:, None] - at[None]) // interval).double()[sees]

        def bias(mlp):
            h = self.linear(f"{mlp}.0", steps.sign() * (1 + steps.abs()).log()).relu()
            h = self.linear(f"{mlp}.4", self.linear(f"{mlp}.2", h).relu())
            return h.new_zeros(*sees.shape, h.shape[-1]).index_put((sees,), h)

        q, k, v = self.linear(f"{name}.qkv", f_g).chunk(3, -1)
        g = self.linear(f"{name}.g", f)
        v = self.attention(g, k, v, bias(f"{name}.bias1"), sees)
        return self.linear(f"{name}.proj", self.attention(q, g, v, bias(f"{name}.bias2"), sees))

    def sdrcb(self, name, z):
        zs = [z]
        for j in range(1, 6):
            layer, x = f"{name}.layers.{j - 1}", torch.cat(zs, -1)
            x = x + self.window_msa(f"{layer}.attn", self.norm(f"{layer}.norm1", x), j in (2, 4))
            x = x + self.mlp(f"{layer}.mlp", self.norm(f"{layer}.norm2", x))
            x = self.linear(f"{layer}.transition", x)
            zs.append(F.leaky_relu(x, 0.2) if j < 5 else x)  # (1)
        return 0.2 * zs[5] + z  # (2)

    def hgab(self, name, f):
        c = f.shape[-1]
        f_w1, f_w2, f_g = f.split([c // 4, c // 4, c // 2], -1)
        x_w1, x_w2, x_g, x_c = 0 * f_w1, 0 * f_w2, 0 * f_g, 0 * f
        branches = self.s.get("branches", ("window", "shifted", "grid", "channel"))
        if "window" in branches:
            x_w1 = self.window_msa(f"{name}.w_msa", f_w1, False)  # (3)
        if "shifted" in branches:
            x_w2 = self.window_msa(f"{name}.sw_msa", f_w2, True)  # (4)
        if "grid" in branches:
            x_g = self.grid_msa(f"{name}.grid_msa", f_g, f)  # (5)
        if "channel" in branches:
            squeezed = self.linear(f"{name}.ca.squeeze", f.mean((0, 1))).relu()
            x_c = f * self.linear(f"{name}.ca.excite", squeezed).sigmoid()  # (6)
        m = self.norm(f"{name}.norm1", torch.cat([x_w1, x_w2, x_g], -1) + x_c) + f  # (7), (8)
        return self.norm(f"{name}.norm2", self.mlp(f"{name}.mlp", m)) + m  # (9)

    def upsampler(self, x):
        def shuffle(x, factor):
            return F.pixel_shuffle(x.permute(2, 0, 1), factor).permute(1, 2, 0)

        scale, x = self.s["upscale"], self.conv("upsampler.0", x)
        if self.s.get("upsampler") == "pixelshuffledirect":
            return shuffle(x, scale)
        x, factors = F.leaky_relu(x, 0.01), {1: [], 2: [2], 3: [3], 4: [2, 2], 8: [2, 2, 2]}[scale]
        for stage, factor in enumerate(factors):
            x = shuffle(self.conv(f"upsampler.{2 + 2 * stage}", x), factor)
        return self.conv(f"upsampler.{2 + 2 * len(factors)}", x)

    def __call__(self, image):  # [C, H, W]
        (channels, height, width), s = image.shape, self.s
        mean = torch.tensor([0.4488, 0.4371, 0.4040] if channels == 3 else [0.0]).double()
        x = (image - mean[:, None, None]) * s.get("img_range", 1)
        down, right = -height % s["window_size"], -width % s["window_size"]
        mirrored = min(right, width - 1), min(down, height - 1)
        x = F.pad(x, (0, mirrored[0], 0, mirrored[1]), "reflect")
        x = F.pad(x, (0, right - mirrored[0], 0, down - mirrored[1]), "replicate")

        f0 = self.conv("conv_first", x.permute(1, 2, 0))
        f = self.norm("norm_first", f0)
        for g in range(s["num_groups"]):
            f = self.sdrcb(f"groups.{g}.sdrcb", f)
            if s.get("hgab", True):
                f = self.hgab(f"groups.{g}.hgab", f)
        x = self.upsampler(self.conv("conv_body", self.norm("norm_last", f)) + f0)
        x = x[: height * s["upscale"], : width * s["upscale"]] / s.get("img_range", 1)
        if s.get("bicubic_skip"):
            base = F.interpolate(image[None], scale_factor=s["upscale"], mode="bicubic")[0]
            return x.permute(2, 0, 1) + base
        return (x + mean).permute(2, 0, 1)
