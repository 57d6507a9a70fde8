format_version: 1
autocast: float16
low_precision_ops:
- BatchMatMul
- Conv2D
- Conv2DBackpropInput
- Conv3D
- DepthwiseConv2dNative
- Einsum
- MatMul
float32_ops:
- Exp
- L2Loss
- Log
- LogSoftmax
- Mean
- Pow
- Rsqrt
- Softmax
- SoftmaxCrossEntropyWithLogits
- SparseSoftmaxCrossEntropyWithLogits
- Sqrt
- Square
- SquaredDifference
- Sum
fused_adam: null
fused_clip_norm: null
dynamic_shapes: false
