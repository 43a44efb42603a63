// Pooling, padding, upsampling and sampling: operators that already take a batch of images.
#include "rules/support.h"

namespace torchext::rules {
namespace {

// Pooling treats all planes alike, so any number that divides them can serve as the channels.
int64_t widest_channels(const Tensor& images) {
  // The copy reads that many planes at once, and large ones evict each other from the cache.
  const bool large = images.size(2) * images.size(3) >= 1024;
  const int64_t dividing = std::gcd(images.size(0) * images.size(1), large ? 16 : 32);
  return dividing >= 16 || images.size(1) < dividing ? dividing : images.size(1);
}

// The CPU's kernel is vectorized only over channels, which repays two changes of layout.
void max_pool_channels_last(Call& call) {
  const Tensor images = call[0].toTensor();
  // On symbolic sizes the thresholds would become guards.
  const bool fits = !images.unsafeGetTensorImpl()->has_symbolic_sizes_strides() &&
                    images.is_cpu() && images.dim() == 4 && images.is_contiguous() &&
                    images.numel() > 0;
  const int64_t channels = fits ? widest_channels(images) : 0;
  if (!fits || !takes(Shortcut::kChannelsLast, channels >= 8 && images.numel() >= 1 << 12)) {
    return call.run();
  }
  // Autograd would keep the copy alive, so it is shown a gather from the original.
  const bool recorded = may_need_gradient(images);
  call[0] = (recorded ? images.detach() : images)
                .view_symint({-1, channels, images.sym_size(2), images.sym_size(3)})
                .contiguous(at::MemoryFormat::ChannelsLast);
  call.run();
  const auto as_given = [&](const Tensor& result) {
    return result.contiguous().view_symint(
        {images.sym_size(0), images.sym_size(1), result.sym_size(2), result.sym_size(3)});
  };
  const Tensor places = as_given(call.result(1));
  call.returns(recorded ? images.flatten(2).gather(2, places.flatten(2)).view_as(places)
                        : as_given(call.result(0)),
               places);
}

// B,N,... -> (B*N),... for every tensor. For an image with no N, the channels serve as well.
void fold_around(Call& call, void (*run)(Call&)) {
  // After a grouped convolution the batch lies inside N, and (N*B) needs no copy.
  const Tensor first = call.batched(0);
  check_rank(call, 0, 2, 5);
  const bool inside = first.sym_stride(0) < first.sym_stride(1) && first.sym_stride(0) > 0;
  const SymInt count = first.sym_size(1);
  for (size_t i = 0; i < call.arity(); ++i) {
    if (call.is_tensor(i)) {
      const Tensor value = call.batched(i);
      call[i] = (inside ? value.transpose(0, 1) : value).flatten(0, 1);
    } else if (call.name_of_argument(i) == "input_size") {
      Shape sizes = call.shape(i);
      TORCH_CHECK(!sizes.empty(), call.op.operator_name().name, ": `input_size` is empty");
      sizes[0] *= call.batch_size;
      call[i] = SymIntArrayRef(sizes);
    }
  }
  run(call);
  edit_tensors(call.results(), [&](Tensor& result) {
    result = inside ? result.unflatten_symint(0, {count, call.batch_size}).transpose(0, 1)
                    : result.unflatten_symint(0, {call.batch_size, count});
  });
}

void fold(Call& call) {
  fold_around(call, unchanged);
}

// For operators that mix channels. An example without N takes the batch as its N.
Rule fold_from(int64_t rank_with_n) {
  return [=](Call& call) {
    check_rank(call, 0, rank_with_n - 1, rank_with_n);
    if (call.operand(0).rank() == rank_with_n) {
      return fold(call);
    }
    for (size_t i = 0; i < call.arity(); ++i) {
      if (call.is_tensor(i)) {
        call[i] = call.batched(i);
      }
    }
    call.run();
  };
}

// For operators that work on the last `count` dimensions, whatever comes before.
Rule trailing(int64_t count) {
  return [=](Call& call) {
    check_rank(call, 0, count, call.operand(0).rank());
    call.run();
  };
}

void constant_pad(Call& call) {
  trailing(call[1].toListRef().size() / 2)(call);
}

const RegisterRules spatial_rules({
    {{"avg_pool2d", "avg_pool2d_backward", "avg_pool3d", "avg_pool3d_backward",
      "_adaptive_avg_pool2d", "_adaptive_avg_pool2d_backward", "_adaptive_avg_pool3d",
      "_adaptive_avg_pool3d_backward", "max_pool2d_with_indices_backward",
      "max_pool3d_with_indices", "max_pool3d_with_indices_backward", "adaptive_max_pool2d",
      "adaptive_max_pool2d_backward", "adaptive_max_pool3d", "adaptive_max_pool3d_backward",
      "fractional_max_pool2d_backward", "fractional_max_pool3d_backward", "max_unpool2d",
      "max_unpool3d"},
     fold},
    {{"reflection_pad1d", "reflection_pad1d_backward", "reflection_pad2d",
      "reflection_pad2d_backward", "reflection_pad3d", "reflection_pad3d_backward",
      "replication_pad1d", "replication_pad1d_backward", "replication_pad2d",
      "replication_pad2d_backward", "replication_pad3d", "replication_pad3d_backward"},
     fold},
    {{"upsample_nearest1d",        "upsample_nearest1d_backward",
      "upsample_nearest2d",        "upsample_nearest2d_backward",
      "upsample_nearest3d",        "upsample_nearest3d_backward",
      "_upsample_nearest_exact1d", "_upsample_nearest_exact1d_backward",
      "_upsample_nearest_exact2d", "_upsample_nearest_exact2d_backward",
      "_upsample_nearest_exact3d", "_upsample_nearest_exact3d_backward",
      "upsample_linear1d",         "upsample_linear1d_backward",
      "upsample_bilinear2d",       "upsample_bilinear2d_backward",
      "upsample_bicubic2d",        "upsample_bicubic2d_backward",
      "upsample_trilinear3d",      "upsample_trilinear3d_backward",
      "_upsample_bilinear2d_aa",   "_upsample_bilinear2d_aa_backward",
      "_upsample_bicubic2d_aa",    "_upsample_bicubic2d_aa_backward",
      "_upsample_lanczos2d_aa",    "_upsample_lanczos2d_aa_backward",
      "_upsample_inter_area2d"},
     fold},
    {{"grid_sampler_2d", "grid_sampler_2d_backward", "grid_sampler_3d", "grid_sampler_3d_backward",
      "_grid_sampler_2d_cpu_fallback", "_grid_sampler_2d_cpu_fallback_backward",
      "cudnn_grid_sampler", "cudnn_grid_sampler_backward", "channel_shuffle",
      "native_channel_shuffle"},
     fold},
    {{"max_pool2d_with_indices"}, [](Call& call) { fold_around(call, max_pool_channels_last); }},
    {{"im2col"}, fold_from(4)},
    {{"col2im"}, fold_from(3)},
    {{"pixel_shuffle", "pixel_unshuffle"}, trailing(3)},
    {{"tril", "tril_", "triu", "triu_"}, trailing(2)},
    {{"constant_pad_nd"}, constant_pad},
});

}  // namespace
}  // namespace torchext::rules
