#include <numeric>
#include <utility>

#include "absl/algorithm/container.h"
#include "core/sharding/rules/rules.h"

namespace meshplan {
namespace {

// Walks through a shape from its major end, and deals its dimensions out to factors.
class Cursor {
 public:
  Cursor(const Sizes& shape, Rule::Tensor& tensor) : left_(shape), tensor_(tensor) {
    tensor.resize(shape.size());
    SkipFinished();
  }

  bool done() const { return dim_ == left_.size(); }
  Size left() const { return left_[dim_]; }

  void Take(const Rule::Dimension& factor, const Size& size) {
    tensor_[dim_].push_back(factor.front());
    left_[dim_] = left_[dim_] / size;
    SkipFinished();
  }

 private:
  void SkipFinished() {
    while (!done() && left() == 1) ++dim_;
  }

  Sizes left_;
  Rule::Tensor& tensor_;
  size_t dim_ = 0;
};

// The two shapes have equally many elements, for any batch.
Rule MatchFactors(const Sizes& operand, const Sizes& output) {
  Rule rule{.operands = {{}}, .outputs = {{}}};
  Cursor from(operand, rule.operands.front()), to(output, rule.outputs.front());
  while (!from.done()) {
    if (const Size size = Gcd(from.left(), to.left()); size != 1) {
      const Rule::Dimension factor = rule.AddFactor(size);
      from.Take(factor, size);
      to.Take(factor, size);
      continue;
    }
    // As in (3, 8) to (4, 6), rows do not line up. Nothing splits until they do again.
    Size taken_from, taken_to;
    do {
      const bool from_is_behind =
          to.done() || (!from.done() && taken_from.bound() <= taken_to.bound());
      Cursor& cursor = from_is_behind ? from : to;
      Size& taken = from_is_behind ? taken_from : taken_to;
      taken = taken * cursor.left();
      cursor.Take(rule.AddFactor(cursor.left(), /*whole=*/true), cursor.left());
    } while (taken_from != taken_to);
  }
  return rule;
}

// Any op that keeps the elements in their order. It runs as `reshape`, since a local tensor may
// have other strides than the global one, and a dimension of size 1 that the global one lacks.
std::optional<Rule> Reshape(const Call& call) {
  if (call.Has("dtype")) return std::nullopt;
  const Size elements = Elements(call.operands.front());
  Rule rule = elements.bound() > 0 && elements == Elements(call.outputs.front())
                  ? MatchFactors(call.operands.front(), call.outputs.front())
                  : WholeRule(call);
  rule.localize = [](Node& node, const Sizes& shape) {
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
  const int dim = call.Dim("dim");
  std::optional<Rule> rule = WholeAlong(call, dim, dim + 1);
  const Size& all = call.operands.front()[dim];
  Size size = all;
  for (const Sizes& part : call.outputs) size = Gcd(size, part[dim]);
  if (!rule || size.bound() == 0 || (all / size).varies()) return rule;
  Shape blocks;
  for (const Sizes& part : call.outputs) {
    const Size count = part[dim] / size;
    if (count.varies() || count == 0 || count.bound() > kMaxBlocks) return rule;
    blocks.push_back(count.bound());
  }
  if (blocks.empty()) return rule;

  const Rule::Dimension block = rule->AddFactor(size);
  rule->operands.front()[dim] = OfBlocks(*rule, (all / size).bound(), block);
  for (size_t i = 0; i < blocks.size(); ++i) {
    rule->outputs[i][dim] = OfBlocks(*rule, blocks[i], block);
  }
  rule->localize = [=](Node& node, const Sizes& first) {
    Sizes sizes;
    for (int64_t count : blocks) sizes.push_back(first[dim] / blocks.front() * count);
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

// Which of a few equal blocks of rows a slice takes, if it takes one.
std::optional<int64_t> BlockOfRows(const Call& call) {
  const Size &all = call.operands.front().front(), &rows = call.outputs.front().front();
  if (call.Dim("dim") != 0 || call.Int("step") > 1 || !rows.Divides(all)) return std::nullopt;
  const Size count = all / rows, start = call.Has("start") ? call.SizesIn("start").front() : 0;
  for (int64_t index = 0; !count.varies() && index < count.bound(); ++index) {
    if (count.bound() > kMaxBlocks) break;
    if (index == 0 ? start == 0 : start == rows * index) return index;
  }
  return std::nullopt;
}

std::optional<Rule> Slice(const Call& call) {
  if (call.operands.size() != 1) return std::nullopt;
  if (call.operands.front() == call.outputs.front()) return Reshape(call);
  std::optional<Rule> rule = WholeAlong(call, call.Dim("dim"), call.Dim("dim") + 1);
  const std::optional<int64_t> index = BlockOfRows(call);
  if (!rule || !index) return rule;
  const Size& rows = call.outputs.front().front();
  const Rule::Dimension block = rule->outputs[0][0] = rule->AddFactor(rows);
  rule->operands[0][0] = OfBlocks(*rule, (call.operands.front().front() / rows).bound(), block);
  rule->localize = [index = *index](Node& node, const Sizes& shape) {
    node.op = "aten.narrow";
    node.overload.clear();
    node.args = {node.args.front(), Arg("dim", 0), Arg("start", index == 0 ? 0 : shape[0] * index),
                 Arg("length", shape[0])};
  };
  return rule;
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
