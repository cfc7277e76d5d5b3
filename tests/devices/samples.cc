#include "tests/devices/samples.h"

#include "absl/strings/str_join.h"
#include "tests/core/sketch.h"

namespace meshplan {
namespace {

void AddSamples(DType dtype, std::vector<Graph>& calls) {
  Sketch s;
  const auto x = [&](const Shape& shape) { return s.Activation(shape, dtype); };
  const auto add = [&](std::string_view name, std::string_view op, const std::vector<Arg>& args) {
    s.Op(op, args);
    s.last().name = absl::StrCat(name, "/", dtype.name());
    calls.push_back(std::exchange(s, {}).graph);
  };
  const Shape rows = {64, 256}, heads = {2, 4, 128, 64}, groups = {2, 2, 128, 64};
  const Shape images = {4, 16, 16, 16};
  constexpr std::string_view kAttention = "scaled_dot_product_attention";

  add("linear", "linear", {x(rows), x({128, 256}), x({128})});
  add("gelu", "gelu", {x(rows)});
  add("log_sigmoid", "log_sigmoid", {x(rows)});
  add("softmax", "softmax.int", {x(rows), 1});
  add("dropout", "dropout", {x(rows), 0.1, true});
  add("layer_norm", "layer_norm", {x(rows), List({256}), x({256}), x({256})});
  add("rms_norm", "rms_norm", {x(rows), List({256}), x({256})});
  add("group_norm", "group_norm", {x(images), 4, x({16}), x({16})});
  add("batch_norm", "batch_norm",
      {x(images), x({16}), x({16}), kNone, kNone, true, 0.1, 1e-5, true});
  add("conv2d", "conv2d", {x(images), x({32, 16, 3, 3})});
  add("max_pool2d", "max_pool2d", {x(images), List({2, 2})});
  add("embedding", "embedding", {{"weight", x(rows)}, {"indices", s.Data({512}, DType::kInt64)}});
  add("cross_entropy", "cross_entropy_loss", {x(rows), s.Data({64}, DType::kInt64)});
  add("causal_attention", kAttention, {x(heads), x(heads), x(heads), {"is_causal", true}});
  add("dropped_attention", kAttention, {x(heads), x(heads), x(heads), {"dropout_p", 0.1}});
  add("grouped_attention", kAttention, {x(heads), x(groups), x(groups), {"enable_gqa", true}});
  add("masked_attention", kAttention,
      {x(heads), x(heads), x(heads), s.Data({128, 128}, DType::kBool)});
}

}  // namespace

std::vector<Graph> SampleCalls() {
  std::vector<Graph> calls;
  for (const DType dtype : {DType::kFloat32, DType::kBFloat16}) AddSamples(dtype, calls);
  return calls;
}

std::string SavedColumns(const Graph& call, const std::vector<ValueId>& saved,
                         int64_t other_bytes) {
  return absl::StrCat(call.nodes.front().name, "\t", absl::StrJoin(saved, ","), "\t", other_bytes);
}

}  // namespace meshplan
