#include <numeric>
#include <utility>

#include "absl/algorithm/container.h"
#include "core/sharding/rules/rules.h"

namespace meshplan {
namespace {

// Walks through a shape from its major end, and deals its dimensions out to factors.
class Cursor {
 public:
  Cursor(const Shape& shape, Rule::Tensor& tensor) : left_(shape), tensor_(tensor) {
    tensor.resize(shape.size());
    SkipFinished();
  }

  bool done() const { return dim_ == left_.size(); }
  int64_t left() const { return left_[dim_]; }

  void Take(const Rule::Dimension& factor, int64_t size) {
    tensor_[dim_].push_back(factor.front());
    left_[dim_] /= size;
    SkipFinished();
  }

 private:
  void SkipFinished() {
    while (!done() && left() == 1) ++dim_;
  }

  Shape left_;
  Rule::Tensor& tensor_;
  size_t dim_ = 0;
};

// Any op that keeps the elements in their order. It runs as `reshape`, since a local tensor may
// have other strides than the global one, and a dimension of size 1 that the global one lacks.
std::optional<Rule> Reshape(const Call& call) {
  if (call.Has("dtype")) return std::nullopt;
  if (absl::c_linear_search(call.operands.front(), 0)) return WholeRule(call);
  Rule rule{.operands = {{}}, .outputs = {{}}};
  Cursor from(call.operands.front(), rule.operands.front());
  Cursor to(call.outputs.front(), rule.outputs.front());
  while (!from.done()) {
    if (const int64_t size = std::gcd(from.left(), to.left()); size > 1) {
      const Rule::Dimension factor = rule.AddFactor(size);
      from.Take(factor, size);
      to.Take(factor, size);
      continue;
    }
    // As in (3, 8) to (4, 6), rows do not line up. Nothing splits until they do again.
    int64_t taken_from = 1, taken_to = 1;
    do {
      const bool from_is_behind = taken_from <= taken_to;
      Cursor& cursor = from_is_behind ? from : to;
      (from_is_behind ? taken_from : taken_to) *= cursor.left();
      cursor.Take(rule.AddFactor(cursor.left(), /*whole=*/true), cursor.left());
    } while (taken_from != taken_to);
  }
  rule.localize = [](Node& node, const Shape& shape) {
    node.op = "aten.reshape";
    node.overload.clear();
    node.args = {node.args.front(), Arg("shape", shape)};
  };
  return rule;
}

std::optional<Rule> Expand(const Call& call) {
  std::optional<Rule> rule = Pointwise(call);
  if (!rule) return std::nullopt;
  rule->localize = SetSize;
  return rule;
}

std::optional<Rule> Permuted(const Call& call, const Shape& dims) {
  Labels output;
  for (int64_t dim : dims) output.push_back(static_cast<int>(dim < 0 ? dim + call.rank() : dim));
  return LabeledRule(call, {Iota(call.rank()), output});
}

std::optional<Rule> Swapped(const Call& call, int a, int b) {
  Labels output = Iota(call.rank());
  if (call.rank() >= 2) std::swap(output[a], output[b]);
  return LabeledRule(call, {Iota(call.rank()), output});
}

std::optional<Rule> Moved(const Call& call) {
  const Shape from = call.Ints("source"), to = call.Ints("destination");
  if (from.empty() || call.rank() == 0) return Pointwise(call);
  Labels output(call.rank(), kWhole), rest = WholeAt(call.rank(), from);
  for (size_t i = 0; i < from.size(); ++i) {
    output[(to[i] + call.rank()) % call.rank()] =
        static_cast<int>((from[i] + call.rank()) % call.rank());
  }
  for (const int dim : rest) {
    if (dim != kWhole) *absl::c_find(output, kWhole) = dim;
  }
  return LabeledRule(call, {Iota(call.rank()), output});
}

// It puts each window into a new last dimension.
std::optional<Rule> Windows(const Call& call) {
  const Labels operand = WholeAt(call.rank(), call.Ints("dimension"));
  Labels output = operand;
  output.push_back(kWhole);
  return LabeledRule(call, {operand, output});
}

// Parts that are made of a few equal blocks, as those of a fused projection are, split with each
// block.
std::optional<Rule> Chunks(const Call& call) {
  constexpr int64_t kMaxBlocksPerPart = 4;
  const int dim = call.Dim("dim");
  std::optional<Rule> rule = WholeAlong(call, dim, dim + 1);
  Shape blocks;
  for (const Shape& part : call.outputs) blocks.push_back(part[dim]);
  if (!rule || blocks.empty() || absl::c_linear_search(blocks, 0)) return rule;
  const int64_t size = absl::c_accumulate(blocks, int64_t{0}, std::gcd<int64_t, int64_t>);
  for (int64_t& count : blocks) count /= size;
  if (std::ranges::max(blocks) > kMaxBlocksPerPart) return rule;

  const Rule::Dimension block = rule->AddFactor(size);
  const auto of_blocks = [&](int64_t count) {
    Rule::Dimension dimension = rule->AddFactor(count, /*whole=*/true);
    dimension.insert(dimension.end(), block.begin(), block.end());
    return dimension;
  };
  rule->operands.front()[dim] = of_blocks(call.operands.front()[dim] / size);
  for (size_t i = 0; i < blocks.size(); ++i) rule->outputs[i][dim] = of_blocks(blocks[i]);
  rule->localize = [=](Node& node, const Shape& first) {
    Shape sizes = blocks;
    for (int64_t& each : sizes) each *= first[dim] / blocks.front();
    node.op = "aten.split_with_sizes";
    node.overload.clear();
    node.args = {node.args.front(), Arg("split_sizes", sizes), Arg("dim", dim)};
  };
  return rule;
}

// Each output lacks dimension `dim` of the operand.
std::optional<Rule> Select(const Call& call) {
  Labels operand = Iota(call.rank()), output = operand;
  operand[call.Dim("dim")] = kWhole;
  output.erase(output.begin() + call.Dim("dim"));
  std::vector<Labels> labels(1 + call.outputs.size(), output);
  labels.front() = operand;
  return LabeledRule(call, labels);
}

std::optional<Rule> Diagonal(const Call& call) {
  const Labels operand = WholeAt(call.rank(), {call.Int("dim1"), call.Int("dim2")});
  Labels output = operand;
  absl::erase_if(output, [](int label) { return label == kWhole; });
  output.push_back(kWhole);
  return LabeledRule(call, {operand, output});
}

std::optional<Rule> Slice(const Call& call) {
  if (call.operands.size() != 1) return std::nullopt;
  if (call.operands.front() == call.outputs.front()) return Reshape(call);
  return WholeAlong(call, call.Dim("dim"), call.Dim("dim") + 1);
}

}  // namespace

RuleTable ViewRules() {
  return {
      {"aten._unsafe_view", Reshape},
      {"aten.flatten", Reshape},
      {"aten.reshape", Reshape},
      {"aten.squeeze", Reshape},
      {"aten.unflatten", Reshape},
      {"aten.unsqueeze", Reshape},
      {"aten.view", Reshape},
      {"aten.broadcast_tensors", Pointwise},
      {"aten.broadcast_to", Expand},
      {"aten.expand", Expand},
      {"aten.permute", [](const Call& c) { return Permuted(c, c.Ints("dims")); }},
      {"aten.transpose", [](const Call& c) { return Swapped(c, c.Dim("dim0"), c.Dim("dim1")); }},
      {"aten.swapaxes", [](const Call& c) { return Swapped(c, c.Dim("axis0"), c.Dim("axis1")); }},
      {"aten.swapdims", [](const Call& c) { return Swapped(c, c.Dim("dim0"), c.Dim("dim1")); }},
      {"aten.moveaxis", Moved},
      {"aten.movedim", Moved},
      {"aten.t", [](const Call& c) { return Swapped(c, 0, 1); }},
      {"aten.mT", Einsum("... a b -> ... b a")},
      {"aten.numpy_T", Einsum("a b -> b a")},
      {"aten.chunk", Chunks},
      {"aten.split", Chunks},
      {"aten.split_with_sizes", Chunks},
      {"aten.select", Select},
      {"aten.unbind", Select},
      {"aten.narrow", Slice},
      {"aten.slice", Slice},
      {"aten.diagonal", Diagonal},
      {"aten.tensor_split", Along("dim")},
      {"aten.unfold", Windows},
      {"aten.view_as_complex", Einsum("... _ -> ...")},
      {"aten.view_as_real", Einsum("... -> ... _")},
      {"aten.meshgrid", WholeRule},
  };
}

}  // namespace meshplan
