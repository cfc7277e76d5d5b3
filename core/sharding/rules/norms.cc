#include <utility>

#include "core/sharding/rules/rules.h"

namespace meshplan {
namespace {

using enum AxisPlacement::Kind;

std::optional<Rule> LayerNorm(const Call& call) {
  const auto normalized = static_cast<int>(call.Ints("normalized_shape").size());
  return WholeAlong(call, call.rank() - normalized, call.rank());
}

// Input and result have these labels. The other operands have an element for each channel.
std::optional<Rule> PerChannel(const Call& call, const Labels& input) {
  std::vector<Labels> labels(call.operands.size() + 1, {input[1]});
  labels.front() = labels.back() = input;
  return LabeledRule(call, labels);
}

// Only the batch and the channels have labels.
Labels Images(const Call& call, int batch, int channels) {
  Labels labels(call.rank(), kWhole);
  labels[0] = batch;
  labels[1] = channels;
  return labels;
}

std::optional<Rule> GroupNorm(const Call& call) {
  std::optional<Rule> rule = PerChannel(call, Images(call, 0, kWhole));
  if (!rule) return rule;
  std::vector channels = {&rule->operands[0][1], &rule->outputs[0][1]};
  for (size_t i = 1; i < rule->operands.size(); ++i) channels.push_back(&rule->operands[i][0]);
  SplitByGroups(*rule, channels, call.Int("num_groups"));
  rule->localize = [width = call.operands[0][1] / call.Int("num_groups")](Node& node,
                                                                          const Shape& shape) {
    node.Find("num_groups")->data = shape[1] / width;
  };
  return rule;
}

std::optional<Rule> InstanceNorm(const Call& call) {
  if (!call.Bool("use_input_stats")) return PerChannel(call, Iota(call.rank()));
  if (call.Has("running_mean")) return std::nullopt;
  return PerChannel(call, Images(call, 0, 1));
}

// Gathers each device's means and variances. Their variance is the mean of the variances and the
// variance of the means, which unlike a sum of squares loses no digits.
Value NormalizeOverDevices(const Call& call, const Parts& parts, Emitter& e) {
  const Value input = call.Tensor("input");
  const Shape& shape = call.operands.front();
  Shape dims = {0}, channels(shape.size() - 1, 1);
  for (int dim = 2; dim < call.rank(); ++dim) dims.push_back(dim);
  channels.front() = shape[1];
  const auto variance_and_mean = [&](Value x, const Shape& over) {
    const Value variance = e.Op("var_mean.correction", {x, over, {"correction", 0}}, 2);
    return std::pair{variance, Value{variance.id + 1}};
  };

  const auto [own_variance, own_mean] = variance_and_mean(input, dims);
  Value all = e.Op("stack", {Argument::List{{own_variance}, {own_mean}}});
  if (call.dtype.bytes() < 4) all = e.Op("to.dtype", {all, DType::kFloat32});
  all = e.Convert(e.Op("unsqueeze", {all, 0}), parts.Placed(kShard), parts.Placed(kBroadcast),
                  parts.mesh);
  const Value variances = e.Op("unbind.int", {all, 1}, 2);
  const auto [spread, mean] = variance_and_mean({variances.id + 1}, {0});
  const Value variance = e.Op("add.Tensor", {e.Op("mean.dim", {variances, Shape{0}}), spread});

  if (call.Has("running_mean")) {
    const double count =
        static_cast<double>(TensorType{.shape = shape}.elements()) / shape[1] * parts.count();
    const auto advance = [&](std::string_view name, Value seen, double factor) {
      const double momentum = call.Real("momentum");
      const Value kept = e.Op("mul_.Scalar", {call.Tensor(name), 1 - momentum});
      e.Op("add_.Tensor", {kept, seen, {"alpha", momentum * factor}});
      e.last().no_grad = true;
    };
    advance("running_mean", mean, 1);
    advance("running_var", variance, count / (count - 1));
  }

  Value scale = e.Op("rsqrt", {e.Op("add.Scalar", {variance, call.Real("eps")})});
  if (call.Has("weight")) scale = e.Op("mul.Tensor", {scale, call.Tensor("weight")});
  Value shift = e.Op("mul.Tensor", {mean, scale});
  shift =
      call.Has("bias") ? e.Op("sub.Tensor", {call.Tensor("bias"), shift}) : e.Op("neg", {shift});
  for (Value* each : {&scale, &shift})
    *each = e.Op("view", {e.Op("to.dtype", {*each, call.dtype}), channels});
  return e.Op("addcmul", {shift, input, scale});
}

// Running statistics are whole on every device, so their channels cannot be split.
std::optional<Rule> BatchNorm(const Call& call) {
  if (!call.Bool("training")) return PerChannel(call, Iota(call.rank()));
  Labels labels = Iota(call.rank());
  if (call.Has("running_mean")) labels[1] = kWhole;
  std::optional<Rule> rule = PerChannel(call, labels);
  for (int dim = 0; rule && dim < call.rank(); ++dim) {
    if (dim != 1) rule->Lower(rule->operands[0][dim], NormalizeOverDevices);
  }
  return rule;
}

// It takes a norm for each index of `dim`, or with -1 a single one.
std::optional<Rule> WeightNorm(const Call& call) {
  if (call.Int("dim") < 0) return WholeRule(call);
  Labels labels(call.rank(), kWhole);
  labels[call.Int("dim")] = 0;
  return LabeledRule(call, {labels, labels, labels});
}

// It limits the norm of each slice along `dim`.
std::optional<Rule> Renorm(const Call& call) {
  Labels labels(call.rank(), kWhole);
  labels[call.Dim("dim")] = 0;
  return LabeledRule(call, {labels, labels});
}

}  // namespace

RuleTable NormRules() {
  return {
      {"aten._weight_norm", WeightNorm}, {"aten.batch_norm", BatchNorm},
      {"aten.group_norm", GroupNorm},    {"aten.instance_norm", InstanceNorm},
      {"aten.layer_norm", LayerNorm},    {"aten.renorm", Renorm},
      {"aten.rms_norm", LayerNorm},
  };
}

}  // namespace meshplan
