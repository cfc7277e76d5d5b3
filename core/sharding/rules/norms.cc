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
  if (!rule || call.operands[0][1].varies()) return rule;
  std::vector channels = {&rule->operands[0][1], &rule->outputs[0][1]};
  for (size_t i = 1; i < rule->operands.size(); ++i) channels.push_back(&rule->operands[i][0]);
  SplitByGroups(*rule, channels, call.Int("num_groups"));
  rule->localize = [width = call.operands[0][1].bound() / call.Int("num_groups")](
                       Node& node, const Sizes& shape) {
    node.Find("num_groups")->data = shape[1].bound() / width;
  };
  return rule;
}

std::optional<Rule> InstanceNorm(const Call& call) {
  if (!call.Bool("use_input_stats")) return PerChannel(call, Iota(call.rank()));
  if (call.Has("running_mean")) return std::nullopt;
  return PerChannel(call, Images(call, 0, 1));
}

// A batch norm's statistics over all devices, for each channel.
struct Statistics {
  Value mean, variance;
  // What the variance is multiplied by to be unbiased: a number, or a tensor.
  Arg correction;
};

Value GatherRows(Value own, const Parts& parts, Emitter& e) {
  return e.Convert(e.Op("unsqueeze", {own, 0}), parts.Placed(kShard), parts.Placed(kBroadcast),
                   parts.mesh);
}

// Gathers each device's means and variances. Their variance is the mean of the variances and the
// variance of the means, which unlike a sum of squares loses no digits.
Statistics OfEqualParts(const Call& call, const Shape& dims, const Parts& parts, Emitter& e) {
  const auto variance_and_mean = [&](Value x, const Shape& over) {
    const Value variance = e.Op("var_mean.correction", {x, over, {"correction", 0}}, 2);
    return std::pair{variance, Value{variance.id + 1}};
  };
  const auto [own_variance, own_mean] = variance_and_mean(call.Tensor("input"), dims);
  Value own = e.Op("stack", {Argument::List{{own_variance}, {own_mean}}});
  if (call.dtype.bytes() < 4) own = e.Op("to.dtype", {own, DType::kFloat32});
  const Value variances = e.Op("unbind.int", {GatherRows(own, parts, e), 1}, 2);
  const auto [spread, mean] = variance_and_mean({variances.id + 1}, {0});
  const Sizes& shape = call.operands.front();
  const double count = 1.0 * Elements(shape).bound() / shape[1].bound() * parts.count();
  return {mean, e.Op("add.Tensor", {e.Op("mean.dim", {variances, Shape{0}}), spread}),
          count / (count - 1)};
}

// The same, with each device weighted by the elements that it has of this batch.
Statistics OfUnevenParts(const Call& call, const Shape& dims, const Parts& parts, Emitter& e) {
  const Value own = e.Op("meshplan::moments", {call.Tensor("input"), dims});
  const Value variances = e.Op("unbind.int", {GatherRows(own, parts, e), 1}, 3);
  const Value means = {variances.id + 1}, counts = e.Op("detach", {Value{variances.id + 2}});
  const Value count = e.Op("sum.dim_IntList", {counts, Shape{0}});
  const Value weights = e.Op("div.Tensor", {counts, count});
  const auto average = [&](Value x) {
    return e.Op("sum.dim_IntList", {e.Op("mul.Tensor", {x, weights}), Shape{0}});
  };
  const Value mean = average(means), distances = e.Op("sub.Tensor", {means, mean});
  return {mean, average(e.Op("addcmul", {variances, distances, distances})),
          e.Op("div.Tensor", {count, e.Op("sub.Scalar", {count, 1})})};
}

Value NormalizeOverDevices(const Call& call, const Parts& parts, Emitter& e) {
  const Value input = call.Tensor("input");
  const Sizes& shape = call.operands.front();
  Shape dims = {0};
  for (int dim = 2; dim < call.rank(); ++dim) dims.push_back(dim);
  Sizes channels(shape.size() - 1, 1);
  channels.front() = shape[1];
  const auto [mean, variance, correction] =
      (Elements(shape).varies() ? OfUnevenParts : OfEqualParts)(call, dims, parts, e);
  if (call.Has("running_mean")) {
    const auto advance = [&](std::string_view name, Value seen, const Arg& factor) {
      const double momentum = call.Real("momentum");
      const Value kept = e.Op("mul_.Scalar", {call.Tensor(name), 1 - momentum});
      if (const auto* number = std::get_if<double>(&factor.data)) {
        e.Op("add_.Tensor", {kept, seen, {"alpha", momentum * *number}});
      } else {
        e.Op("addcmul_", {kept, seen, factor, {"value", momentum}});
      }
      e.last().no_grad = true;
    };
    advance("running_mean", mean, 1.0);
    advance("running_var", variance, correction);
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
