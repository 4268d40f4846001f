"""For each fix that needs no data, nodes that call for it. They read `x` and give `y`."""

from dataclasses import dataclass

import numpy as np
from helpers import normal

F, I32 = np.float32, np.int32
MS = "com.microsoft"
WEIGHTS = {
    "v8": normal(8),
    "u8": normal(8, seed=1),
    "v4": normal(4),
    "v24": normal(24),
    "w8": normal(8, 8) / 3,
    "w24": normal(8, 24) / 3,
    "c1": normal(4, 4, 3),
    "c2": normal(4, 4, 3, 3) / 6,
    "c3": normal(4, 4, 2, 2, 2) / 6,
    "cos": np.cos(normal(16, 2)),
    "sin": np.sin(normal(16, 2)),
    "cos8": np.cos(normal(16, 8)),
    "sin8": np.sin(normal(16, 8)),
    "at": [[1, 4, 2], [0, 1, 2]],
    "first": [2],
    "shown": I32([[1, 1, 0], [1, 1, 1]]),
    "flags": np.array([[1, 0, 1], [0, 0, 0], [1, 1, 1]], bool),
    "bias": normal(2, 2, 3, 3),
    "lengths": I32([2, 3]),
    "spans": I32([2, 3, 0, 1]),
    "past": normal(2, 2, 5, 4),
    "pasts": normal(2, 2, 2, 5, 4),
    "cache": normal(1, 1, 2, 16),
    "last": I32([4]),
    "total": I32(5),
    "ids": I32([[1, 4, 2], [0, 1, 2]]),
    "twice": [1.0, 1, 2, 2],
    "odd": [1.0, 1, 1.6, 0.7],
    "deep": [1.0, 1, 2, 1.5, 2],
    "wide": [1.0, 1, 1.6, 1.3],
    "size": [1, 4, 7, 3],
    "one": [1],
    "pair": [1, 2],
    "edges": [0, 0, 1, 2, 0, 0, 2, 1],
    "channels": [0, 1, 1, 0, 0, 2, 0, 0],
    "rows": [[1], [0]],
    "spots": [[0], [1], [0], [-1]],
    "updates": normal(4, 3, 8),
    "three": 3,
    "ten": 10.0,
    "hot": [0.5, 2.0],
    "grid": np.tanh(normal(1, 3, 3, 2)),
    "boxes": [[0.5, 0.5, 4, 4.5]],
    "nought": [0],
    "lw": normal(2, 16, 8) / 3,
    "lr": normal(2, 16, 4) / 3,
    "lb": normal(2, 32) / 3,
    "gw": normal(1, 12, 8) / 3,
    "gr": normal(1, 12, 4) / 3,
    "gb": normal(1, 24) / 3,
    "rw": normal(1, 4, 8) / 3,
    "rr": normal(1, 4, 4) / 3,
}
TOKENS, PICTURE, VOLUME, LINE = (2, 3, 8), (1, 4, 5, 6), (1, 4, 3, 4, 5), (1, 4, 5)
_BACK = " y = Cast<to=1>(t)"
_WHOLE = "m = Mul(x, ten) i = Cast<to=7>(m) "
_MODE = "coordinate_transformation_mode"


@dataclass
class Case:
    """A model that one fix must change, and the chip on which it must."""

    fix: str
    nodes: str
    shape: tuple = TOKENS
    opset: int = 17
    soc: str = "Ascend910B3"

    def __str__(self):
        return f"{self.fix}: {self.nodes[:70]}"

    @property
    def weights(self):
        words = self.nodes.replace("(", " ").replace(")", " ").replace(",", " ").split()
        return {name: value for name, value in WEIGHTS.items() if name in words}


def _joined(*names):
    flat = " ".join(f"flat_{name} = Flatten<axis=0>({name})" for name in names)
    return f" {flat} y = Concat<axis=1>({', '.join(f'flat_{name}' for name in names)})"


CASES = [
    Case("opset", "y = Relu(x)", opset=21),
    Case("opset", "y = Relu(x)", opset=7),
    Case("opset", 'y = GridSample<mode="linear">(x, grid)', PICTURE, 20),
    Case("older-meanings", 'y = Pad<mode="wrap">(x, edges)', PICTURE, 19),
    Case("older-meanings", "y = AveragePool<kernel_shape=[2,2], dilations=[2,1]>(x)", PICTURE, 19),
    Case("new-ops", "y = Gelu(x)", opset=20),
    Case("new-ops", 'y = Gelu<approximate="tanh">(x)', opset=20),
    Case("new-ops", "y = GroupNormalization<num_groups=2>(x, v4, v4)", PICTURE, 21),
    Case("new-ops", "y = RMSNormalization<epsilon=0.1>(x, v8)", opset=23),
    Case("new-ops", "y = ReduceL2<keepdims=0>(x, one)", opset=18),
    Case("new-ops", "y = Swish<alpha=1.5>(x)", opset=24),
    Case("new-ops", "y = RotaryEmbedding<num_heads=2>(x, cos, sin, at)", opset=23),
    Case("new-ops", "y = RotaryEmbedding<num_heads=1, interleaved=1, rotary_embedding_dim=4>(x, cos, sin, at)", opset=23),
    Case("new-ops", "y = Attention<q_num_heads=2, kv_num_heads=2, is_causal=1, softcap=2.0>(x, x, x)", opset=23),
    Case("new-ops", "y = Attention<q_num_heads=2, kv_num_heads=2>(x, x, x, flags)", opset=23),
    Case("new-ops", "a, b, c = Attention<q_num_heads=2, kv_num_heads=2, is_causal=1>(x, x, x, , past, past)" + _joined(*"abc"), opset=23),
    Case("new-ops", "y = CenterCropPad<axes=[1,2]>(x, pair)", opset=18),
    Case("fourier", "y = STFT(x, three, v4)", (2, 21, 1)),
    Case("fourier", "y = DFT<axis=1, inverse=1>(x, three)", (2, 5, 2)),
    Case("contrib-ops", f"y = {MS}.BiasGelu(x, v8)"),
    Case("contrib-ops", f"y = {MS}.FastGelu(x, v8)"),
    Case("contrib-ops", f"y = {MS}.QuickGelu(x)"),
    Case("contrib-ops", f'a, "", "", b = {MS}.SkipLayerNormalization(x, x, v8, u8, v8)' + _joined(*"ab"), opset=13),
    Case("contrib-ops", f"y = {MS}.SkipSimplifiedLayerNormalization<epsilon=0.1>(x, x, v8, u8)"),
    Case("contrib-ops", "y = SimplifiedLayerNormalization<axis=-1, epsilon=0.1>(x, v8)"),
    Case("contrib-ops", f"e, n = {MS}.EmbedLayerNormalization(ids, shown, w8, w8, w8, v8, u8, shown) y = Add(e, x)"),
    Case("contrib-ops", f'y = {MS}.FusedConv<kernel_shape=[3,3], activation="LeakyRelu", activation_params=[0.2]>(x, c2, v4)', PICTURE),
    Case("contrib-ops", f'y = {MS}.FusedGemm<activation="Relu", transB=1>(x, w8, v8)', (3, 8)),
    Case("contrib-ops", f"y = {MS}.FusedMatMul<alpha=0.5, transB=1>(x, x)"),
    Case("contrib-ops", f"y = {MS}.RotaryEmbedding(x, at, cos, sin)"),
    Case("contrib-ops", f"y = {MS}.RotaryEmbedding<interleaved=1>(x, first, cos, sin)"),
    Case("contrib-attention", f"y = {MS}.Attention<num_heads=2>(x, w24, v24, shown, , bias)"),
    Case("contrib-attention", f"y = {MS}.Attention<num_heads=2, scale=0.3>(x, w24, v24, lengths)"),
    Case("contrib-attention", f"y = {MS}.Attention<num_heads=2>(x, w24, v24, spans)"),
    Case("contrib-attention", f"a, b = {MS}.Attention<num_heads=2, unidirectional=1>(x, w24, v24, , pasts)" + _joined(*"ab")),
    Case("contrib-attention", f"y = {MS}.MultiHeadAttention<num_heads=2>(x, x, x, v24, shown)"),
    Case("contrib-attention", f"a, b, c = {MS}.MultiHeadAttention<num_heads=2, unidirectional=1>(x, x, x, , , , past, past)" + _joined(*"abc")),
    Case("group-query-attention", f"a, b, c = {MS}.GroupQueryAttention<num_heads=2, kv_num_heads=1, do_rotary=1>(x, , , cache, cache, last, total, cos8, sin8)" + _joined(*"abc"), (1, 3, 64)),
    Case("transpose-perm", "y = Transpose(x)"),
    Case("spelt-clip", "low = Constant<value=float {20}>() y = Clip(x, low, ten)"),
    Case("no-op", "y = Clip(x)"),
    Case("no-op", "y = DepthToSpace<blocksize=1>(x)", PICTURE),
    Case("constant-value", "k = Constant<value_float=2.0>() y = Mul(x, k)"),
    Case("stated-defaults", "y = GridSample(x, grid)", PICTURE),
    Case("selu", "y = Selu<alpha=1.5, gamma=0.7>(x)"),
    Case("is-inf", "r = Relu(x) l = Log(r) t = IsInf<detect_positive=0>(l)" + _BACK),
    Case("split-sizes", "a, b, c = Split<axis=2, num_outputs=3>(x)" + _joined(*"cba"), opset=18),
    Case("einsum", 'y = Einsum<equation="bij,jk,kl->bil">(x, w8, w8)'),
    Case("einsum", 'y = Einsum<equation="...ii">(x)', (2, 3, 3)),
    Case("pad-axes", "y = Pad(x, pair, ten, one)", opset=18),
    Case("channel-pad", "y = Pad(x, channels)", PICTURE, soc="Ascend310B4"),
    Case("shape-slice", "s = Shape<start=1, end=-1>(x) t = Mul(s, three)" + _BACK),
    Case("mod-sign", _WHOLE + "t = Mod(i, three)" + _BACK),
    Case("gemm-alpha", "y = Gemm<alpha=2.0>(x, w8)", (3, 8)),
    Case("flattened-softmax", "y = LogSoftmax(x)", opset=11),
    Case("even-lrn", "y = LRN<size=2, alpha=0.5>(x)", PICTURE),
    Case("sum-of-squares", "y = ReduceSumSquare(x, one)", opset=18),
    Case("global-max-pool", "y = GlobalMaxPool(x)", VOLUME),
    Case("last-index", _WHOLE + "s = Sign(m) t = ArgMax<axis=2, select_last_index=1>(s)" + _BACK),
    Case("gather-nd-batch", "y = GatherND<batch_dims=1>(x, rows)"),
    Case("one-hot", _WHOLE + "y = OneHot<axis=1>(i, three, hot)"),
    Case("scatter-reduction", 'y = ScatterND<reduction="add">(x, spots, updates)'),
    Case("scatter-reduction", 'y = ScatterND<reduction="mul">(x, spots, updates)'),
    Case("scatter-from-start", "back = Constant<value=int64[2] {0,-1}>() y = ScatterND(x, back, v8)"),
    Case("roi-shift", "y = RoiAlign<output_height=2, output_width=2>(x, boxes, nought)", PICTURE, soc="Ascend310B4"),
    Case("kernel-shape", "y = ConvTranspose<strides=[2,2]>(x, c2)", PICTURE),
    Case("conv-pads", 'y = Conv<kernel_shape=[2,2,2], strides=[2,1,2], auto_pad="SAME_LOWER">(x, c3)', VOLUME),
    Case("conv-transpose-pads", "y = ConvTranspose<kernel_shape=[3], strides=[2], output_shape=[10]>(x, c1)", LINE),
    Case("conv-transpose-pads", 'y = ConvTranspose<kernel_shape=[3], strides=[2], auto_pad="SAME_UPPER">(x, c1)', LINE),
    Case("max-pool-indices", "y, where = MaxPool<kernel_shape=[2,2]>(x)", PICTURE),
    Case("average-as-conv", "y = AveragePool<kernel_shape=[2,2], pads=[0,1,1,0]>(x)", PICTURE, soc="Ascend310P3"),
    Case("pool-pads", 'y = MaxPool<kernel_shape=[2,2], auto_pad="SAME_LOWER">(x)', PICTURE),
    Case("pool-pads", "y = MaxPool<kernel_shape=[2,2], dilations=[2,2], pads=[1,1,1,1]>(x)", PICTURE),
    Case("pool-pads", "y = AveragePool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1, count_include_pad=1>(x)", PICTURE),
    Case("resize", 'y = Resize<mode="linear">(x, , twice)', PICTURE),
    Case("resize", 'y = Resize<mode="linear">(x, , odd)', PICTURE),
    Case("resize", f'y = Resize<mode="linear", {_MODE}="asymmetric">(x, , odd)', PICTURE),
    Case("resize", f'y = Resize<{_MODE}="align_corners">(x, , , size)', PICTURE),
    Case("resize", 'y = Resize<nearest_mode="ceil">(x, , deep)', VOLUME),
    Case("resize", 'y = Resize<mode="linear", antialias=1>(x, , , size)', PICTURE, 18),
    Case("resize", 'y = Upsample<mode="nearest">(x, wide)', PICTURE, 9),
    Case("recurrent", 'a, b, c = LSTM<hidden_size=4, direction="bidirectional", clip=0.5>(x, lw, lr, lb)' + _joined(*"abc")),
    Case("recurrent", "a, b = GRU<hidden_size=4>(x, gw, gr, gb)" + _joined(*"ab")),
    Case("recurrent", 'y = RNN<hidden_size=4, direction="reverse", activations=["Relu"]>(x, rw, rr)'),
    Case("nan-guards", "s = Softmax(x) n = IsNaN(s) y = Where(n, ten, s)", soc="Ascend310P3"),
    Case("nan-tests", "t = IsNaN(x)" + _BACK, soc="Ascend310P3"),
    Case("int32-indices", "i = ArgMax<axis=2>(x) t = Div(i, three)" + _BACK, soc="Ascend310P3"),
    Case("no-float64", "d = Cast<to=11>(x) t = Mul(d, d)" + _BACK, soc="Ascend310P3"),
]  # fmt: skip
