// Convolutions, pools and resampling. Positions stay whole: a split would need a halo.

#include <string>

#include "absl/strings/str_cat.h"
#include "core/sharding/rules/rules.h"

namespace meshplan {
namespace {

// Channels split as a matrix product's do, or else between the groups.
std::optional<Rule> Convolution(const Call& call) {
  const int spatial = static_cast<int>(call.operands[1].size()) - 2;
  const int64_t groups = call.Int("groups");
  const bool is_transposed =
      call.Bool("transposed") || call.node.op.starts_with("aten.conv_transpose");
  std::string window;
  for (int i = 0; i < spatial; ++i) window += " _";
  const std::string in = groups == 1 ? " c" : " _", out = groups == 1 ? " o" : " _";
  std::optional<Rule> rule = WithAddend(
      Einsum(call, absl::StrCat("...", in, window, ",", is_transposed ? in + out : out + in, window,
                                ",", out, " -> ...", out, window)),
      2);
  if (!rule || groups == 1) return rule;

  const int channel = call.rank() - spatial - 1;
  std::vector dimensions = {&rule->operands[0][channel], &rule->operands[1][0],
                            &rule->outputs[0][channel]};
  if (call.Has("bias")) dimensions.push_back(&rule->operands[2][0]);
  SplitByGroups(*rule, dimensions, groups);
  rule->localize = [channel, width = call.outputs[0][channel].bound() / groups](
                       Node& node, const Sizes& shape) {
    node.Find("groups")->data = shape[channel].bound() / width;
  };
  return rule;
}

// It works on this many last dimensions.
RuleMaker Window(int dims) {
  return [dims](const Call& call) { return WholeAlong(call, call.rank() - dims, call.rank()); };
}

std::optional<Rule> GridSample(const Call& call) {
  return Einsum(
      call, call.rank() == 4 ? "n c _ _, n h w _ -> n c h w" : "n c _ _ _, n d h w _ -> n c d h w");
}

std::optional<Rule> AffineGrid(const Call& call) {
  std::optional<Rule> rule =
      Einsum(call, call.outputs.front().size() == 4 ? "n _ _ -> n _ _ _" : "n _ _ -> n _ _ _ _");
  if (!rule) return rule;
  rule->localize = [size = call.SizesIn("size")](Node& node, const Sizes& shape) {
    Sizes local = size;
    local[0] = shape[0];
    SetSize(node, local);
  };
  return rule;
}

std::optional<Rule> ChannelShuffle(const Call& call) { return WholeAlong(call, 1, 2); }

}  // namespace

RuleTable SpatialRules() {
  return {
      {"aten.conv1d", Convolution},
      {"aten.conv2d", Convolution},
      {"aten.conv3d", Convolution},
      {"aten.conv_transpose1d", Convolution},
      {"aten.conv_transpose2d", Convolution},
      {"aten.conv_transpose3d", Convolution},
      {"aten.convolution", Convolution},

      {"aten.adaptive_avg_pool1d", Window(1)},
      {"aten.adaptive_max_pool1d", Window(1)},
      {"aten.avg_pool1d", Window(1)},
      {"aten.max_pool1d", Window(1)},
      {"aten.max_pool1d_with_indices", Window(1)},
      {"aten._upsample_nearest_exact1d", Window(1)},
      {"aten.upsample_nearest1d", Window(1)},
      {"aten.upsample_linear1d", Window(1)},

      {"aten.adaptive_avg_pool2d", Window(2)},
      {"aten.adaptive_max_pool2d", Window(2)},
      {"aten.avg_pool2d", Window(2)},
      {"aten.max_pool2d", Window(2)},
      {"aten.max_pool2d_with_indices", Window(2)},
      {"aten._upsample_nearest_exact2d", Window(2)},
      {"aten.upsample_nearest2d", Window(2)},
      {"aten.upsample_bilinear2d", Window(2)},
      {"aten.upsample_bicubic2d", Window(2)},
      {"aten._upsample_bilinear2d_aa", Window(2)},
      {"aten._upsample_bicubic2d_aa", Window(2)},
      {"aten.max_unpool2d", Window(2)},

      {"aten.adaptive_avg_pool3d", Window(3)},
      {"aten.adaptive_max_pool3d", Window(3)},
      {"aten.avg_pool3d", Window(3)},
      {"aten.max_pool3d", Window(3)},
      {"aten.max_pool3d_with_indices", Window(3)},
      {"aten._upsample_nearest_exact3d", Window(3)},
      {"aten.upsample_nearest3d", Window(3)},
      {"aten.upsample_trilinear3d", Window(3)},
      {"aten.max_unpool3d", Window(3)},

      {"aten.pixel_shuffle", Window(3)},
      {"aten.pixel_unshuffle", Window(3)},

      {"aten.channel_shuffle", ChannelShuffle},
      {"aten.col2im", Einsum("... _ _ -> ... _ _ _")},
      {"aten.affine_grid_generator", AffineGrid},
      {"aten.fractional_max_pool2d", Einsum("n c _ _, n c _ -> n c _ _, n c _ _")},
      {"aten.fractional_max_pool3d", Einsum("n c _ _ _, n c _ -> n c _ _ _, n c _ _ _")},
      {"aten.grid_sampler", GridSample},
      {"aten.im2col", Einsum("... _ _ _ -> ... _ _")},
  };
}

}  // namespace meshplan
