"""The default policy of each device: which operators are cast, and how.

The names are aten overloads. One that the running torch does not have is simply never met.
"""

_CPU = {
    "lower_precision": """
        conv1d conv1d.padding conv2d conv2d.padding conv3d conv3d.padding conv_tbc
        conv_transpose1d conv_transpose2d.input conv_transpose3d.input _convolution.deprecated
        linear matmul mm bmm addmm addbmm baddbmm _addmm_activation linalg_vecdot prelu
        scaled_dot_product_attention _native_multi_head_attention _transformer_encoder_layer_fwd
        lstm.input mkldnn_rnn_layer
    """,
    "float32": """
        binary_cross_entropy binary_cross_entropy_with_logits cosine_embedding_loss
        cross_entropy_loss ctc_loss.IntList ctc_loss.Tensor hinge_embedding_loss huber_loss kl_div
        l1_loss margin_ranking_loss mse_loss multi_margin_loss multilabel_margin_loss
        multilabel_margin_loss_forward nll_loss nll_loss2d poisson_nll_loss smooth_l1_loss
        soft_margin_loss triplet_margin_loss

        adaptive_avg_pool3d adaptive_max_pool3d avg_pool3d fractional_max_pool2d
        fractional_max_pool3d max_pool3d max_unpool2d max_unpool3d
        reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d replication_pad3d
        grid_sampler grid_sampler_2d grid_sampler_3d _grid_sampler_2d_cpu_fallback

        fft_fft fft_fft2 fft_fftn fft_hfft fft_ifft fft_ifft2 fft_ifftn fft_ihfft fft_irfft
        fft_irfft2 fft_irfftn fft_rfft fft_rfft2 fft_rfftn stft stft.center polar view_as_complex

        cholesky cholesky_inverse cholesky_solve geqrf inverse lu_solve _lu_with_info orgqr ormqr
        pinverse qr svd trace triangular_solve
        linalg_cholesky linalg_cholesky_ex linalg_cond linalg_cond.p_str linalg_eig linalg_eigh
        linalg_eigvals linalg_eigvalsh linalg_householder_product linalg_inv linalg_inv_ex
        linalg_lstsq linalg_matrix_rank linalg_matrix_rank.atol_rtol_float
        linalg_matrix_rank.atol_rtol_tensor linalg_matrix_rank.tol_tensor linalg_qr linalg_solve
        linalg_svd linalg_svdvals linalg_tensorinv linalg_tensorsolve linalg_matrix_sqrth

        cdist prod prod.dim_int prod.dim_Dimname quantile quantile.scalar nanquantile
        nanquantile.scalar fake_quantize_per_tensor_affine
    """,
    "promote": "cat stack index_copy index_copy.dimname",
}

_CUDA = {
    "lower_precision": """
        conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d.input
        conv_transpose3d.input convolution _convolution _convolution.deprecated
        cudnn_convolution cudnn_convolution_transpose
        linear matmul mm mv bmm addmm addmv addr addbmm baddbmm einsum chain_matmul
        linalg_multi_dot linalg_vecdot prelu
        scaled_dot_product_attention _scaled_dot_product_flash_attention
        lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell _thnn_fused_lstm_cell _thnn_fused_gru_cell
    """,
    "float32": """
        acos asin cosh sinh tan erfinv exp expm1 log log10 log1p log2 logsumexp reciprocal rsqrt
        pow.Scalar pow.Tensor_Scalar pow.Tensor_Tensor softplus

        layer_norm native_layer_norm group_norm rms_norm renorm
        frobenius_norm.dim nuclear_norm nuclear_norm.dim cosine_similarity dist pdist cdist
        linalg_matrix_sqrth

        binary_cross_entropy_with_logits cosine_embedding_loss hinge_embedding_loss huber_loss
        kl_div l1_loss margin_ranking_loss mse_loss multi_margin_loss multilabel_margin_loss
        nll_loss nll_loss2d poisson_nll_loss smooth_l1_loss soft_margin_loss triplet_margin_loss

        upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d
        _upsample_nearest_exact2d _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d
        upsample_bicubic2d upsample_trilinear3d _upsample_bilinear2d_aa _upsample_bicubic2d_aa
    """,
    "float32_dtype_argument": """
        sum sum.dim_IntList sum.dim_DimnameList prod prod.dim_int prod.dim_Dimname
        cumsum cumsum.dimname cumprod cumprod.dimname
        softmax.int softmax.Dimname log_softmax.int log_softmax.Dimname
        linalg_vector_norm linalg_matrix_norm linalg_matrix_norm.str_ord
    """,
    "float32_overload": "norm.Scalar norm.ScalarOpt_dim norm.names_ScalarOpt_dim",
    "promote": """
        addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put scatter_add tensordot
    """,
    "banned": "binary_cross_entropy",
}

# MPS has CUDA's table, without upsampling and these.
_NOT_ON_MPS = """
    cudnn_convolution cudnn_convolution_transpose linalg_vecdot _scaled_dot_product_flash_attention
    gru_cell rnn_tanh_cell rnn_relu_cell _thnn_fused_lstm_cell _thnn_fused_gru_cell
    rms_norm linalg_matrix_sqrth vdot binary_cross_entropy
    norm.Scalar norm.ScalarOpt_dim norm.names_ScalarOpt_dim
"""

# What we cast and `torch.autocast` does not.
NOT_IN_TORCH = {"cpu": ("aten::lstm.input", "aten::_transformer_encoder_layer_fwd")}

BAN_REASONS = {
    "aten::binary_cross_entropy": (
        "is unsafe in low precision, where a probability rounds to 0 or 1. Pass the logits to "
        "torch.nn.functional.binary_cross_entropy_with_logits or torch.nn.BCEWithLogitsLoss, "
        "and leave out the sigmoid."
    ),
}


def _by_operator(table: dict[str, str]) -> dict[str, str]:
    return {f"aten::{name}": cast for cast, names in table.items() for name in names.split()}


def _mps() -> dict[str, str]:
    """Where CUDA sets a `dtype` argument, MPS casts the input."""
    own = _by_operator(
        {"lower_precision": "_mps_convolution", "float32": "batch_norm conv_transpose3d.input"}
    )
    shared = {
        name: cast.removesuffix("_dtype_argument")
        for name, cast in _by_operator(_CUDA).items()
        if name.removeprefix("aten::") not in _NOT_ON_MPS.split() and "upsample" not in name
    }
    return shared | own


DEFAULTS = {
    "cpu": _by_operator(_CPU),
    "cuda": _by_operator(_CUDA),
    "xpu": _by_operator(_CUDA),
    "mps": _mps(),
}
